"""What an engine promises: weighted sequences for examples, and the scores of given ones.

Nothing here asks for logits, batches or devices, so an engine need not hold the model itself.
"""

from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple, Protocol

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams, PyTree, Strategy

# A source as the model reads it: ids, or an audio clip. A blank source has the length 0.
Encoded = Sized
Pair = tuple[Encoded, list[int]]  # a source, and the ids of a target


class Request(NamedTuple):
    """Some runs on one example, which has its `ids`."""

    example: Example
    runs: int
    given: PyTree = None  # NumPy arrays [runs, ...], for a strategy that takes them
    first: int = 0  # the number of the first run, which fixes its key


class Workload(NamedTuple):
    """What an engine is made ready for. It refuses then what it cannot do, or cannot fit."""

    distribution: Distribution
    resources: Resources
    strategy: Strategy
    examples: Sequence[Example]  # none that it is asked for later is longer than the longest
    runs: int  # about so many of each


class Capacity(NamedTuple):
    """How much an engine is asked for at a time."""

    examples: int = 64  # in one call. Their records are written together
    runs: int = 1024  # of one example, in one call
    runs_in_request: int = 1024


class Engine(Protocol):
    capacity: Capacity

    def decode(
        self, rules: Rules, requests: Sequence[Request], seeds: Seeds
    ) -> Iterable[tuple[Request, Beams]]:
        """Each request with its results [runs, K] in NumPy, in any order.

        The keys are those of `keys_from`. The tokens may be narrower than the limit.
        """


class PairScorer(Protocol):
    def expect(self, pairs: Sequence[Pair]) -> None:
        """Sizes the batches for these pairs, and refuses any that cannot fit."""

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        """log p [n, 2] of each target: under the distribution, and under the model."""


class OutputScorer(PairScorer, Protocol):
    """The scorer of an engine that has full logits."""

    def log_probs(self, pairs: Sequence[Pair]) -> np.ndarray:
        """log p [n] under the distribution alone. Made for many targets of each source."""
