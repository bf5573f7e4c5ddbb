"""The best text of each input as plain lines, which sacrebleu can score."""

import dataclasses
import re

import jax

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import output
from cpsbs_jax.cli.terminal import printable
from cpsbs_jax.records.kinds import Decision, Rescored, Sample


@dataclasses.dataclass(frozen=True)
class TextFlags(Checked):
    text_output: str | None = option(
        None, str, "Also write each input's best text as one plain line, to this file or -."
    )


class BestText:
    """Collects the texts and writes them at the end. A line with no record stays blank."""

    def __init__(self, flags: TextFlags, records_go_to: str | None):
        if {flags.text_output, records_go_to} <= set(output.STANDARD_OUTPUT):
            raise ValueError("only one of --output and --text_output can be standard output")
        self._name = flags.text_output
        self._texts: dict[int, str] = {}
        self.leaves_room_for_table = self._name not in output.STANDARD_OUTPUT

    def add(self, record: Sample | Decision | Rescored) -> None:
        if self._name and record.line not in self._texts:
            self._texts[record.line] = record.best if isinstance(record, Sample) else record.text

    def write(self) -> None:
        if self._name and jax.process_index() == 0:
            texts = (self._texts.get(n + 1, "") for n in range(max(self._texts, default=0)))
            lines = (re.sub("[\t\n-\r\x1c-\x1e\x85\u2028\u2029]", " ", text) for text in texts)
            shown = map(printable, lines) if output.is_stream(self._name) else lines
            output.write_text(self._name, "".join(f"{line}\n" for line in shown))
