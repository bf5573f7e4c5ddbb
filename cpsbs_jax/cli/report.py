"""One self-contained page for the output of any command."""

import dataclasses

from cpsbs_jax.common.checked import option
from cpsbs_jax.data.options import FileOptions
from cpsbs_jax.records.page.html import report


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportFlags(FileOptions):
    title = "Other flags"
    input: str | None = option(
        None, str, "A command's output, or train's folder; - is standard input."
    )
    output: str | None = option(None, str, "The HTML file, or -.")
    overwrite: bool = option(False, bool, "Replace an output that holds something else.")


EXAMPLE = "cpsbs report --input=answers.jsonl --output=answers.html"
COMMON = "input", "output"
FLAGS = (ReportFlags,)


def run(flags: ReportFlags) -> None:
    if not (flags.input and flags.output):
        raise ValueError("--input and --output are required")
    report(flags.input, flags.output, flags.encoding, flags.overwrite)
