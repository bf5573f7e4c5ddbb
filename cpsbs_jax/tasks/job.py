"""What every task is: checked when it is made, and then run to its output."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import jax

from cpsbs_jax.common.hardware import agreed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import paths, store
from cpsbs_jax.records.corpus import Corpus
from cpsbs_jax.records.kinds import Answers, Estimate
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.notices import Notices
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.tasks.spending.spender import Spender

Record = TypeVar("Record")
_NO_WORK = "holds these results already, so nothing was run; give --overwrite to run them afresh"


class Job(abc.ABC, Generic[Record]):
    command: ClassVar[str]
    kind: type[Record]
    options: OutputOptions
    examples: Sequence[Example]
    records_per_input = 1
    warnings: Sequence[str] = ()  # what is known before the run, from its inputs
    inputs: Inputs | None = None  # if it decodes
    saved: Saved | None = None  # if it reads samples
    spender: Spender | None = None  # under `corpus_error`

    @property
    def model_rows(self) -> int:
        """The tokens that have been decoded so far, in pilot runs too."""
        return self.inputs.model_rows.total() if self.inputs else 0

    @abc.abstractmethod
    def records(self, skip: int = 0) -> Iterator[list[Record]]:
        """The records in order, some at a time, after those of the first `skip` examples."""

    @abc.abstractmethod
    def describe(self, notes: Notes) -> None:
        """Notes all that decides the records, so that only the same job can go on with them."""

    def close(self) -> None:
        """Ends any processes that it started."""


class Listener(Protocol):
    """A terminal, or a list."""

    def kept(self, record: object) -> None:
        """A record of an earlier try."""

    def start(self, lines: int, done: int, warnings: Sequence[str]) -> None: ...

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
    notes, outputs = Notes(job.command, job.options.output), [job.options.output, text_output]
    if any(outputs):
        job.describe(notes)
        paths.check_outputs(outputs, notes.files)
    else:
        notes.has_brief(job.options, job.inputs)
    notes.has_origin(files, job.saved)
    try:
        return _run(job, notes, listener)
    finally:
        job.close()
        job.spender = None  # it refers back to the job, and that circle would keep the caches alive


def _run(job: Job, notes: Notes, listener: Listener) -> Outcome:
    if jax.process_index():  # only process 0 reads and writes
        for _ in job.records(int(agreed(0))):
            pass
        return Outcome([], [], {})
    notices, corpus, per_input = Notices(), Corpus(), job.records_per_input
    lines = [example.line for example in job.examples]
    with store.opened(job.options, notes) as sink:
        written = 0
        for record in sink.kept(job.kind, lines, per_input):
            corpus.add(record)
            notices.add(record)
            listener.kept(record)
            if job.spender:
                job.spender.note(record)
            written += 1
        done = written // per_input
        known = [*job.warnings, *sink.corrected(lines[done:])]
        is_done = [f"{job.options.output} {_NO_WORK}"] if lines and done == len(lines) else []
        listener.start(len(lines), done, known + is_done)
        for records in job.records(int(agreed(done))):
            for record in records:
                corpus.add(record)
                notices.add(record)
            sink.add(records, job.model_rows)
            written += len(records)
            listener.add(records, written // per_input)
        means = corpus.means()
        warnings = notices.messages() + (job.spender.verdict(means) if job.spender else [])
        results: dict[str, object] = {"warnings": known + warnings}
        if job.kind in (Estimate, Answers) or means:
            results["corpus_means"] = means
        sink.finish(results)
    return Outcome(means, warnings, notes.in_brief() | results | {"model_rows": job.model_rows})


def as_begun(
    model: Model | None, examples: Sequence[Example] | None, options: OutputOptions
) -> tuple[Model, Sequence[Example]]:
    """A job's model and examples. The model has the date on which a resumed run began."""
    checked = check_model(model)
    if examples is None or any(example.prompt is None for example in examples):
        raise ValueError("the sources are missing")
    return store.dated(checked, store.stored_notes(options)), examples
