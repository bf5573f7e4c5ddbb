"""The paired difference between two outputs of estimate, answers or mbr, with two intervals."""

import dataclasses

from cpsbs_jax.cli import terminal
from cpsbs_jax.cli.display import Display, show_sentence
from cpsbs_jax.common.checked import option
from cpsbs_jax.data.options import FileOptions
from cpsbs_jax.records import paths, summary
from cpsbs_jax.records.kinds import Comparison
from cpsbs_jax.records.notices import WARNINGS
from cpsbs_jax.tasks.compare import compare


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareFlags(FileOptions):
    title = "Other flags"
    a: str | None = option(None, str, "A file from `cpsbs estimate`, `answers` or `mbr`.")
    b: str | None = option(None, str, "Another, on the same inputs. The difference is a − b.")
    output: str | None = option(None, str, "A JSON Lines file, or -; without it, a table is shown.")
    overwrite: bool = option(False, bool, "Replace an output that holds something else.")


EXAMPLE = "cpsbs compare --a=one.jsonl --b=other.jsonl"
COMMON = "a", "b", "output"
FLAGS = (CompareFlags,)


def run(own: CompareFlags) -> None:
    if not (own.a and own.b):
        raise ValueError("--a and --b are required")
    found, notes = compare(own.a, own.b, own.output, own.encoding, own.overwrite)
    Display(Comparison, has_rows=not own.output).add(found)
    if own.output not in paths.STANDARD_OUTPUT:
        show_sentence(summary.verdict(found[0]))
    codes = dict.fromkeys(code for record in found for code in record.warnings)
    for note in [*notes, *(WARNINGS.get(code, code) for code in codes)]:
        terminal.say(f"warning: {note}")
