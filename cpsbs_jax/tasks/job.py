"""What every task is: checked when it is made, and then run to its output."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax

from cpsbs_jax.common.composed import Composed
from cpsbs_jax.common.hardware import agreed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.system import System
from cpsbs_jax.records import paths, store
from cpsbs_jax.records.corpus import Corpus
from cpsbs_jax.records.kinds import Answers, Estimate
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.notices import Notices
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import OutputOptions

Record = TypeVar("Record")
Options = TypeVar("Options", bound=Composed)
_NO_WORK = "holds these results already, so nothing was run; give --overwrite to run them afresh"


class Job(abc.ABC, Generic[Record]):
    command: str
    kind: type[Record]
    options: Composed
    output: OutputOptions
    examples: Sequence[Example]
    records_per_input = 1
    warnings: Sequence[str] = ()  # what is known beforehand, from its inputs
    system: System | None = None  # if it decodes
    saved: Saved | None = None  # if it reads samples

    @abc.abstractmethod
    def records(self, skip: int = 0) -> Iterator[list[Record]]:
        """The records in order, some at a time, after those of the first `skip` examples."""

    @abc.abstractmethod
    def describe(self, notes: Notes) -> None:
        """Notes all that decides the records, so that only the same job can go on with them."""

    @property
    def model_rows(self) -> int:
        """The tokens that have been decoded so far, in pilot runs too."""
        return self.system.model_rows.total() if self.system else 0

    @property
    def progress(self) -> str:
        """A few words to stand beside the progress bar."""
        return ""

    @property
    def recorded_lines(self) -> list[int] | None:
        """The lines that get records, in their order. None if only the work will tell."""
        return [example.line for example in self.examples]

    def inputs_done(self, recorded: int) -> int:
        """For the progress bar, once so many inputs have their records."""
        return recorded

    def findings(self) -> dict[str, object]:
        """More for the notes, once every record is made."""
        return {}

    def take_up(self, record: Record) -> None:
        """Learns of a record from an earlier try."""

    def doubts_about(self, means: Sequence[Estimate]) -> list[str]:
        """Warnings about the corpus means."""
        return []

    def close(self) -> None:
        """Ends any processes that it started."""


class Listener(Protocol):
    """A terminal, or a list."""

    def kept(self, record: object) -> None:
        """A record of an earlier try."""

    def start(self, lines: int, done: int, warnings: Sequence[str], /) -> None: ...

    def add(self, records: list, done: int) -> None: ...


class Outcome(NamedTuple):
    corpus_means: list[Estimate]
    warnings: list[str]  # about the records
    notes: dict[str, object]  # those that need no digest


def run(
    job: Job, listener: Listener, text_output: str | None = None, files: Mapping[str, object] = {}
) -> Outcome:
    """Runs what the job's output still lacks. Nothing that the job reads is written over.

    `files` has the names of the data, for the notes.
    """
    notes, outputs = Notes(job.command, job.output.output), [job.output.output, text_output]
    if any(outputs):
        job.describe(notes)
        paths.check_outputs(outputs, notes.files)
    else:
        notes.has_brief(job.options, job.system.model if job.system else None)
    notes.has_origin(files, job.saved)
    try:
        return _run(job, notes, listener)
    finally:
        job.close()


def _run(job: Job, notes: Notes, listener: Listener) -> Outcome:
    if jax.process_index():  # only process 0 reads and writes
        for _ in job.records(int(agreed(0))):
            pass
        return Outcome([], [], {})
    is_table = any(example.row for example in job.examples)
    notices, corpus, per_input = Notices(is_table=is_table), Corpus(), job.records_per_input
    lines = job.recorded_lines or []
    with store.opened(job.output, notes) as sink:
        written = 0
        for record in () if job.recorded_lines is None else sink.kept(job.kind, lines, per_input):
            corpus.add(record)
            notices.add(record)
            listener.kept(record)
            job.take_up(record)
            written += 1
        done = written // per_input
        known = [*job.warnings, *sink.corrected(lines[done:])]
        is_done = [f"{job.output.output} {_NO_WORK}"] if lines and done == len(lines) else []
        listener.start(len(lines or job.examples), done, known + is_done)
        for records in job.records(int(agreed(done))):
            for record in records:
                corpus.add(record)
                notices.add(record)
            sink.add(records, job.model_rows)
            written += len(records)
            listener.add(records, job.inputs_done(written // per_input))
        means = corpus.means()
        warnings = notices.messages() + job.doubts_about(means)
        results: dict[str, object] = {"warnings": known + warnings, **job.findings()}
        if job.kind in (Estimate, Answers) or means:
            results["corpus_means"] = means
        sink.finish(results)
    return Outcome(means, warnings, notes.in_brief() | {"model_rows": job.model_rows} | results)


def with_defaults_as_begun(options: Options, output: OutputOptions) -> Options:
    """A default that has changed since a stored job began keeps the value that it had."""
    kept = {} if output.overwrite else store.stored_notes(output).get("kept_defaults", {})
    kept = {name: value for name, value in kept.items() if name in options.options()}
    return options.of(kept | dict(options.given)) if kept else options


def model_as_begun(
    model: Model | None, examples: Sequence[Example] | None, output: OutputOptions
) -> Model:
    """The model for these examples, with the date on which a resumed job began."""
    checked = check_model(model)
    if examples is None or any(example.prompt is None for example in examples):
        raise ValueError("the sources are missing")
    return store.dated(checked, store.stored_notes(output)).for_examples(examples)
