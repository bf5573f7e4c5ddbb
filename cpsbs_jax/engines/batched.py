"""What the engines that hold their model share: requests in batches of few shapes."""

from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax.engines.memory import Batch
from cpsbs_jax.engines.options import Resources
from cpsbs_jax.engines.protocol import Capacity, Request, Workload
from cpsbs_jax.search.chunks import take
from cpsbs_jax.strategies import Trunks
from cpsbs_jax.types import PyTree, Strategy

# A line's runs are fetched in pieces of about this many tokens, so that memory does not grow.
_TOKENS_IN_PIECE = 1 << 19


class Units(NamedTuple):
    """One batch. A unit is an input, and up to `Batch.runs` of its runs."""

    line: np.ndarray  # [units]
    first: np.ndarray  # [units]: the number of its first run
    active: np.ndarray  # [units, runs]; False in the padding
    given: PyTree  # [units, runs, ...]


def refuse_server_settings(resources: Resources, strategy: Strategy | None = None) -> None:
    if resources.concurrency is not None:
        raise ValueError("concurrency goes with a server")
    if isinstance(strategy, Trunks):
        raise ValueError("the method trunks is for a server")


def capacity_of(workload: Workload, batch: Batch, teams: int, batches_in_window: int) -> Capacity:
    """Each of the `teams` of devices has a batch of its own."""
    runs_at_once = batch.units * teams * batch.runs
    examples = max(runs_at_once // workload.runs, 1)
    examples *= batches_in_window if examples > 2 else 1
    tokens_at_once = runs_at_once * workload.strategy.k * workload.distribution.max_new_tokens
    return Capacity(examples, runs_at_once * max(_TOKENS_IN_PIECE // tokens_at_once, 1), batch.runs)


def pack(group: list[Request], units: int, runs: int) -> Units:
    """Pads with inactive copies of the last request, and of each request's last run."""
    padded = group + group[-1:] * (units - len(group))
    counts = np.array([request.runs for request in group] + [0] * (units - len(group)))
    given = [take(r.given, np.minimum(np.arange(runs), r.runs - 1)) for r in padded]
    return Units(
        line=np.array([request.example.line for request in padded], np.int32),
        first=np.array([request.first for request in padded], np.int32),
        active=np.arange(runs) < counts[:, None],
        given=jax.tree.map(lambda *parts: np.stack(parts), *given),
    )
