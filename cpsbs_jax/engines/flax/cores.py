"""Gives each core of a CPU a batch of its own.

XLA spreads a large product over all the cores, but runs the many small operations between two
products on one. With several batches in flight, the other cores have work meanwhile.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

Result = TypeVar("Result")


def usable() -> int:
    """The cores that XLA takes for this process, or 1 if other threads could not stand in."""
    # A setting made by a `with` block of JAX's holds in the caller's thread alone.
    with ThreadPoolExecutor(1) as other:
        if other.submit(lambda: jax.config.values).result() != jax.config.values:
            return 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("PJRT_NPROC") or allowed or 1)


def side_by_side(batches: Sequence[Iterator[Result]]) -> list[Result]:
    """All that the batches give, each run in a thread. An error or Ctrl-C ends them all."""
    stop = threading.Event()

    def run(batch: Iterator[Result]) -> list[Result]:
        results = []
        try:
            for result in batch:
                results.append(result)
                if stop.is_set():
                    break
        except BaseException:
            stop.set()
            raise
        return results

    with ThreadPoolExecutor(max(len(batches) - 1, 1)) as threads:
        others = [threads.submit(run, batch) for batch in batches[1:]]
        try:
            return run(batches[0]) + [result for other in others for result in other.result()]
        finally:
            stop.set()
