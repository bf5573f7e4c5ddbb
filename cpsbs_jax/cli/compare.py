"""Outputs of estimate, answers or mbr against a first one, with intervals and a verdict."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.cli import terminal
from cpsbs_jax.cli.display import show_comparisons
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.records import paths
from cpsbs_jax.records.notices import warning_text
from cpsbs_jax.tasks.compare import MOST_RUNS, CompareOptions, compare
from cpsbs_jax.tasks.verdicts import exit_status


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(Checked):
    title = "The input"
    a: str | None = option(
        None,
        str,
        "A file from `cpsbs estimate`, `answers` or `mbr`, or a log of lm-eval or Inspect.",
    )
    b: Sequence[str] = option(
        (),
        tuple,
        f"Another, on the same inputs. Give it up to {MOST_RUNS - 1} times. A difference is a − b.",
    )


EXAMPLE = "cpsbs compare --a=one.jsonl --b=other.jsonl --margin=0.02"
COMMON = "a", "b", "margin", "metric", "output"
FLAGS = RunFlags, CompareOptions


def run(runs: RunFlags, options: CompareOptions) -> int:
    if not (runs.a and runs.b and all(runs.b)):
        raise ValueError("--a and --b are required")
    records, notes = compare([runs.a, *runs.b], options)
    if options.output.output not in paths.STANDARD_OUTPUT:
        show_comparisons(records, has_table=not options.output.output)
    codes = dict.fromkeys(code for record in records for code in record.warnings)
    for note in [*notes, *map(warning_text, codes)]:
        terminal.say(f"warning: {note}")
    return exit_status(records)
