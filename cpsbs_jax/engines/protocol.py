"""What an engine promises: weighted sequences for examples, and the scores of given ones.

Nothing here asks for logits, batches or devices, so an engine need not hold the model itself.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.types import PyTree


class Request(NamedTuple):
    """Some runs on one example."""

    line: int
    runs: int
    given: PyTree = None  # NumPy arrays [runs, ...], for a strategy that takes them
    first: int = 0  # the number of the first run, which fixes its key


class Sampler(Protocol):
    """One method, on a job's examples. Each example is sampled under its own target."""

    def windows(self, skip: int) -> Iterator[Sequence[Example]]:
        """The examples in groups to draw together, from the group that holds line skip + 1.

        The groups do not depend on `skip`, so a resumed run rounds exactly as an unbroken one.
        """

    def pieces(self, runs: int) -> list[range]:
        """The numbers of one example's runs, in pieces whose results the memory holds."""

    def draw(self, requests: Sequence[Request], stream: int = 0) -> dict[int, Outputs]:
        """The results by line, for the lines that are not blank. Streams are independent."""


class PairScorer(Protocol):
    def score(self, members: Sequence[int]) -> dict[int, tuple[float, float]]:
        """log p of the pairs with these indices: under the target, and under the model."""


def windows_of(examples: Sequence[Example], size: int, skip: int) -> Iterator[Sequence[Example]]:
    """Those with work left after `skip` examples. They begin where an unbroken run's did."""
    if skip < len(examples):
        for start in range(skip - skip % size, len(examples), size):
            yield examples[start : start + size]
