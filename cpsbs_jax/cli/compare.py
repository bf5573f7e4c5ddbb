"""The paired difference between two outputs of estimate or answers, with two intervals."""

import dataclasses

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import output, terminal
from cpsbs_jax.cli.table import Table
from cpsbs_jax.records.jsonl import to_line
from cpsbs_jax.records.kinds import Comparison
from cpsbs_jax.records.notices import WARNINGS
from cpsbs_jax.records.reading import read_records
from cpsbs_jax.tasks.compare import comparisons


@dataclasses.dataclass(frozen=True)
class CompareFlags(Checked):
    a: str | None = option(None, str, "A file from `cpsbs estimate` or `cpsbs answers`.")
    b: str | None = option(None, str, "Another, on the same inputs. The difference is a − b.")
    encoding: str = option("utf-8", str, "Their encoding.")
    output: str | None = option(None, str, "A JSON Lines file, or -; without it, a table is shown.")


FLAGS = (CompareFlags,)


def run(own: CompareFlags) -> None:
    if not (own.a and own.b):
        raise ValueError("--a and --b are required")
    output.check_outputs([own.output], output.with_notes([own.a, own.b]))
    sides = [read_records(name, own.encoding) for name in (own.a, own.b)]
    found, notes = comparisons(*sides)
    stored = [output.notes_of(name) for name in (own.a, own.b)]
    digests = {each.get("settings", {}).get("references_sha256") for each in stored}
    has_ids = all(record.id is not None for records in sides for record in records)
    if len(digests - {None}) > 1 and not has_ids:
        notes.append("a and b were scored against different references")
    if any(each.get("complete") is False for each in stored):
        notes.append("a run did not finish, so lines are missing")
    if own.output:
        output.write_text(own.output, "".join(map(to_line, found)))
    else:
        Table(Comparison).add(found)
    codes = dict.fromkeys(code for record in found for code in record.warnings)
    for note in [*notes, *(WARNINGS.get(code, code) for code in codes)]:
        terminal.say(f"warning: {note}")
