"""One self-contained page for the output of any command."""

import dataclasses
from pathlib import Path

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import output
from cpsbs_jax.pages.page import page
from cpsbs_jax.records.reading import read_records


@dataclasses.dataclass(frozen=True)
class ReportFlags(Checked):
    input: str | None = option(None, str, "A command's output; - is standard input.")
    encoding: str = option("utf-8", str, "Its encoding.")
    output: str | None = option(None, str, "The HTML file, or -.")


FLAGS = (ReportFlags,)


def run(own: ReportFlags) -> None:
    if not (own.input and own.output):
        raise ValueError("--input and --output are required")
    output.check_outputs([own.output], output.with_notes([own.input]))
    records, notes = read_records(own.input, own.encoding), output.notes_of(own.input)
    output.write_text(own.output, page(records, Path(own.input).name, notes))
