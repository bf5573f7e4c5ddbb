"""Drives a job to its output, with progress, resuming, and each warning said once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from cpsbs_jax.cli import output, terminal
from cpsbs_jax.cli.common import OutputFlags
from cpsbs_jax.cli.table import Table
from cpsbs_jax.pipeline.records import Notices


class Job(Protocol):
    @property
    def records_per_input(self) -> int: ...

    def __call__(self, skip: int) -> Iterable[list[Any]]:
        """Each input's records, in order, after the first `skip` inputs."""


def write(
    job: Job,
    kind: type,
    lines: Sequence[int],
    flags: OutputFlags,
    settings: dict[str, Any],
    watch: Callable[[list[Any]], None] = lambda records: None,
    results: Callable[[], dict[str, Any]] = dict,
    table: bool = True,
) -> None:
    """Writes the records of `lines`. `watch` sees them all; `results` then sums the run up."""
    if flags.resume and not flags.output:
        raise ValueError("--resume needs --output")
    if jax.process_index():
        for _ in job(_agreed(0)):
            pass
        return
    sink: Any = Table(kind) if table else None
    if flags.output:
        sink = output.open_records(flags.output, settings, flags.resume)
    notices, done = Notices(), 0

    def note(records: list[Any]) -> None:
        watch(records)
        for record in records:
            notices.add(record)

    for records in sink.kept(kind, job.records_per_input) if flags.resume else ():
        if done == len(lines) or records[0].line != lines[done]:
            raise ValueError(f"cannot go on with {flags.output}: its records are out of order")
        note(records)
        done += 1
    with terminal.progress(len(lines), done, "line") as bar:
        for records in job(_agreed(done)):
            if sink:
                sink.add(records)
            note(records)
            bar.update()
    if sink:
        sink.finish(results() | {"warnings": notices.messages()})
    for message in notices.messages() if lines else ["the input is empty"]:
        terminal.say(f"warning: {message}")


def numbered(sources: Sequence[str]) -> range:
    return range(1, len(sources) + 1)


def _agreed(done: int) -> int:
    """Process 0's count, as only it reads the output."""
    if jax.process_count() == 1:
        return done
    return int(multihost_utils.broadcast_one_to_all(np.int32(done)))
