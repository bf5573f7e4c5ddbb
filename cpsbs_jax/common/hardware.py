"""The one choice between a CPU's way of working and an accelerator's. No result depends on it."""

import os
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils


class Tuning(NamedTuple):
    # Whether to work in small pieces, whose number depends on the data, so as to skip idle ones.
    piecewise: bool
    first_room: int  # the tokens that a cache has room for, until an output outgrows it
    tokens_read: int  # of prompts, in one pass over the weights
    rows: int  # in a batch; more are no faster
    least_rows_for_a_core: int  # with fewer, a batch of its own would wait for the weights
    # Once outputs outgrow the first room, a batch has this many lanes for each that its rows fill.
    lanes_for_long_outputs: float
    batches_in_window: int  # the inputs of this many batches all finish before any is written
    scan_unroll: int
    trials: int  # of rejection sampling, in one trip of its loop


# A CPU is fastest on what fits its cache, and room that it does not fill costs it no time.
CPU = Tuning(
    piecewise=True,
    first_room=256,
    tokens_read=256,
    rows=512,
    least_rows_for_a_core=64,
    lanes_for_long_outputs=1,
    batches_in_window=4,
    scan_unroll=1,
    trials=1,
)
# An accelerator waits for the host at each trip of a loop whose length depends on data, so it gets
# a few large kernels. They read all of a cache's room, filled or not.
ACCELERATOR = Tuning(
    piecewise=False,
    first_room=64,
    tokens_read=2048,
    rows=1024,
    least_rows_for_a_core=1024,
    lanes_for_long_outputs=1.5,
    batches_in_window=8,
    scan_unroll=16,
    trials=16,
)
_BY_NAME = {"cpu": CPU, "accelerator": ACCELERATOR}

# Overrides the environment and the device. It is read while tracing, so set it before that.
chosen: Tuning | None = None


def tuning() -> Tuning:
    """The tuning that CPSBS_TUNING names, or else the device's."""
    name = os.environ.get("CPSBS_TUNING")
    if name and name not in _BY_NAME:
        raise ValueError(f"CPSBS_TUNING must be {' or '.join(_BY_NAME)}; got {name!r}")
    of_device = CPU if jax.default_backend() == "cpu" else ACCELERATOR
    return chosen or (_BY_NAME[name] if name else of_device)


def agreed(number: float) -> float:
    """Process 0's number, where several hosts must do the same. Only it has read the output."""
    if jax.process_count() == 1:
        return number
    return float(multihost_utils.broadcast_one_to_all(np.float32(number)))


def rooms(limit: int) -> list[int]:
    """The sizes in tokens that a cache grows through. Each is one more compiled loop."""
    sizes = [min(tuning().first_room, limit)]
    while sizes[-1] < limit:
        sizes.append(min(2 * sizes[-1], limit))
    return sizes
