"""What every task is: checked when it is made, and then run to its output."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import paths, store
from cpsbs_jax.records.corpus import Corpus
from cpsbs_jax.records.kinds import Answers, Estimate
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.notices import Notices
from cpsbs_jax.records.store import OutputOptions

Record = TypeVar("Record")


class Job(abc.ABC, Generic[Record]):
    command: ClassVar[str]
    kind: type[Record]
    options: OutputOptions
    examples: Sequence[Example]
    records_per_input = 1
    warnings: Sequence[str] = ()  # what is known before the run, from its inputs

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


def run(job: Job, listener: Listener, text_output: str | None = None) -> Outcome:
    """Runs what the job's output still lacks. Nothing that the job reads is written over."""
    notes, outputs = Notes(job.command, job.options.output), [job.options.output, text_output]
    if any(outputs):
        job.describe(notes)
        paths.check_outputs(outputs, notes.files)
    with contextlib.closing(job):
        return _run(job, notes, listener)


def _run(job: Job, notes: Notes, listener: Listener) -> Outcome:
    if jax.process_index():  # only process 0 reads and writes
        for _ in job.records(_agreed(0)):
            pass
        return Outcome([], [])
    notices, corpus, per_input = Notices(), Corpus(), job.records_per_input
    lines = [example.line for example in job.examples]
    with store.opened(job.options, notes) as sink:
        written = 0
        for record in sink.kept(job.kind, lines, per_input):
            corpus.add(record)
            notices.add(record)
            listener.kept(record)
            written += 1
        done = written // per_input
        known = [*job.warnings, *sink.corrected(lines[done:])]
        listener.start(len(lines), done, known)
        for records in job.records(_agreed(done)):
            for record in records:
                corpus.add(record)
                notices.add(record)
            sink.add(records)
            written += len(records)
            listener.add(records, written // per_input)
        outcome = Outcome(corpus.means(), notices.messages())
        means = (
            {"corpus_means": outcome.corpus_means}
            if job.kind in (Estimate, Answers) or outcome.corpus_means
            else {}
        )
        sink.finish(means | {"warnings": known + outcome.warnings})
    return outcome


def _agreed(done: int) -> int:
    """Process 0's count."""
    if jax.process_count() == 1:
        return done
    return int(multihost_utils.broadcast_one_to_all(np.int32(done)))


def as_begun(
    model: Model | None, examples: Sequence[Example] | None, options: OutputOptions
) -> tuple[Model, Sequence[Example]]:
    """A job's model and examples. The model has the date on which a resumed run began."""
    checked = check_model(model)
    if examples is None or any(example.prompt is None for example in examples):
        raise ValueError("the sources are missing")
    return store.dated(checked, store.stored_notes(options)), examples
