"""The one choice between a CPU's way of working and an accelerator's. No result depends on it."""

from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    # Rows in one decoder call. Wide calls do the bulk, and narrow ones what is left.
    calls: tuple[int, int]
    candidates: int  # in one call of `select`
    scan_unroll: int
    trials: int  # of rejection sampling, in one trip of its loop
    # Whether to work in small pieces, whose number depends on the data, so as to skip idle ones.
    piecewise: bool


# A CPU is fastest on what fits its cache. An accelerator waits for the host at each trip of a loop
# whose length depends on data, so it gets a few large kernels.
CPU = Tuning(calls=(64, 16), candidates=1 << 20, scan_unroll=1, trials=1, piecewise=True)
ACCELERATOR = Tuning(
    calls=(2048, 256), candidates=1 << 25, scan_unroll=16, trials=16, piecewise=False
)
# Overrides the device's own tuning. It is read while tracing, so set it before that.
chosen: Tuning | None = None


def tuning() -> Tuning:
    return chosen or (CPU if jax.default_backend() == "cpu" else ACCELERATOR)
