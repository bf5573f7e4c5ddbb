"""Drives a job to its output, with progress, resuming, and each warning said once."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from cpsbs_jax.cli import output, terminal
from cpsbs_jax.cli.run import Run
from cpsbs_jax.cli.table import Table
from cpsbs_jax.records.notices import Notices
from cpsbs_jax.tasks.data import with_ids
from cpsbs_jax.tasks.job import Job

Record = TypeVar("Record")


def write(
    run: Run,
    job: Job[Record],
    kind: type[Record],
    lines: Sequence[int],
    watch: Callable[[Record], None] = lambda record: None,
    results: Callable[[], dict[str, Any]] = dict,
    table: bool = True,
) -> None:
    """Writes the records of `lines`. `watch` sees each; `results` then sums the run up."""
    job = with_ids(job, run.ids)
    if jax.process_index():
        for _ in job(_agreed(0)):
            pass
        return
    notices, name, per_input = Notices(), run.out.output, job.records_per_input
    with contextlib.ExitStack() as stack:
        sink = Table(kind, sums_up=run.shows_summary) if table and not name else output.Sink()
        if name:
            opened = output.open_records(name, run.settings, run.notes, run.out.resume)
            sink = stack.enter_context(opened)
        written = 0
        for record in sink.kept(kind, lines, per_input):
            watch(record)
            notices.add(record)
            written += 1
        done = written // per_input
        known = [*run.warnings, *job.warnings, *sink.corrected(run.corrections, lines[done:])]
        for message in known:
            terminal.warn_at_start(message)
        with terminal.progress(len(lines), done, "line") as bar:
            for records in map(list, job(_agreed(done))):
                for record in records:
                    watch(record)
                    notices.add(record)
                sink.add(records)
                written += len(records)
                bar.update(written // per_input - done)
                done = written // per_input
        summary = results()
        sink.finish(summary | {"warnings": known + notices.messages()})
    if name and not output.is_stream(name) and run.shows_summary:
        Table(kind, header=False).finish(summary)
    for message in notices.messages() if lines else ["the input is empty"]:
        terminal.say(f"warning: {message}")


def numbered(sources: Sequence[object]) -> range:
    return range(1, len(sources) + 1)


def _agreed(done: int) -> int:
    """Process 0's count, as only it reads the output."""
    if jax.process_count() == 1:
        return done
    return int(multihost_utils.broadcast_one_to_all(np.int32(done)))
