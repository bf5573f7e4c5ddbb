"""Runs a job in front of a terminal: a table or a progress bar, warnings, and the best texts."""

import dataclasses
import re
from collections.abc import Sequence

import jax

from cpsbs_jax.cli import terminal
from cpsbs_jax.cli.display import Display
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.records import paths
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.records.store import OutputOptions, stored_notes
from cpsbs_jax.tasks.job import Job, Outcome, run


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextFlags(Checked):
    title = OutputOptions.title
    text_output: str | None = option(
        None, str, "Also write each input's best text as one plain line, to this file or -."
    )


def watch(
    job: Job, text_output: str | None = None, sums_up: bool = False, **files: object
) -> Outcome:
    """With `sums_up`, the terminal gets the corpus means. `files` are the data's, by their role."""
    output = job.output.output
    if {text_output, output} <= set(paths.STANDARD_OUTPUT):
        raise ValueError("only one of --output and --text_output can be standard output")
    if text_output and not paths.is_stream(text_output) and not job.output.overwrite:
        # Only a finished run, given again, can be about to write the same text.
        is_again = stored_notes(job.output).get("complete")
        if paths.has_content(paths.resolved(text_output)) and not is_again:
            raise paths.occupied(text_output)
    has_table = not output and text_output not in paths.STANDARD_OUTPUT
    display = Display(job.kind, has_rows=has_table)
    watcher = _Watcher(job, display, collects_texts=bool(text_output))
    try:
        outcome = run(job, watcher, text_output, files)
    finally:
        watcher.bar.close()
    if jax.process_index():
        return outcome
    if not {output, text_output} & set(paths.STANDARD_OUTPUT):
        display.finish(outcome.corpus_means, sums_up)
    for message in outcome.warnings if job.examples else ["the input is empty"]:
        terminal.say(f"warning: {message}")
    if text_output:
        _write_texts(text_output, watcher.texts, job.output.overwrite)
    return outcome


class _Watcher:
    def __init__(self, job: Job, display: Display, collects_texts: bool):
        self._job, self._display, self._collects_texts = job, display, collects_texts
        self.texts: dict[int, str] = {}
        self.bar = terminal.NO_PROGRESS

    def kept(self, record: object) -> None:
        if self._collects_texts:
            text = record.best if isinstance(record, Sample) else vars(record)["text"]
            self.texts.setdefault(vars(record)["line"], text)

    def start(self, lines: int, done: int, warnings: Sequence[str]) -> None:
        for message in warnings:
            terminal.warn_at_start(message)
        self.bar = terminal.progress(lines, done, "line")

    def add(self, records: list, done: int) -> None:
        for record in records:
            self.kept(record)
        self._display.add(records)
        self.bar.set_postfix_str(self._job.progress, refresh=False)
        self.bar.update(done - self.bar.n)


def _write_texts(name: str, texts: dict[int, str], overwrite: bool) -> None:
    """One plain line for each input, which sacrebleu can score. One with no record is blank."""
    in_order = (texts.get(line, "") for line in range(1, max(texts, default=0) + 1))
    lines = (re.sub("[\t\n-\r\x1c-\x1e\x85\u2028\u2029]", " ", text) for text in in_order)
    shown = map(terminal.printable, lines) if paths.is_stream(name) else lines
    paths.write_text(name, "".join(f"{line}\n" for line in shown), overwrite)
