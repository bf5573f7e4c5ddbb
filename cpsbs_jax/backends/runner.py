"""The protocol of a back end: run this strategy on these inputs; score these tokens."""

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from cpsbs_jax.backends import programs
from cpsbs_jax.backends.memory import Batch
from cpsbs_jax.backends.model import Encoded, Model
from cpsbs_jax.backends.target import decoding_target
from cpsbs_jax.options import Options
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.steps import PerToken, Rules
from cpsbs_jax.types import Beams, PyTree, Strategy

# A line's runs are fetched in pieces of about this many tokens, so that memory does not grow.
_TOKENS_IN_PIECE = 1 << 19


class PairScorer(Protocol):
    def score(self, members: Sequence[int]) -> dict[int, tuple[float, float]]:
        """log p of the pairs with these indices: under the target, and under the model."""


class Request(NamedTuple):
    line: int
    runs: int
    given: PyTree = None  # NumPy arrays [runs, ...]
    first: int = 0  # the number of the first run, which fixes its key


class Units(NamedTuple):
    """One batch. A unit is an input, and up to `Batch.runs` of its runs."""

    line: np.ndarray  # [units]
    first: np.ndarray  # [units]: the number of its first run
    active: np.ndarray  # [units, runs]; False in the padding
    given: PyTree  # [units, runs, ...]


class Runner(abc.ABC):
    """Runs requests of any number and length through batches of a few fixed shapes."""

    teams = 1  # of devices, each with a batch of its own
    batches_in_window = 4  # inputs run in any order within a window, and come out in order

    def __init__(self, model: Model, inputs: Sequence[Encoded], options: Options):
        self.model, self.inputs, self.options = model, inputs, options
        self.target = decoding_target(model, options)
        # A cache around the bound method would be a cycle, and keep the attention cache's
        # gigabytes alive after a call, until the garbage collector next came by.
        self._batches: dict[tuple[int, int], Batch] = {}

    def batch(self, k: int, runs: int) -> Batch:
        """`_plan`, worked out once for each size."""
        if (k, runs) not in self._batches:
            self._batches[k, runs] = self._plan(k, runs)
        return self._batches[k, runs]

    @abc.abstractmethod
    def _plan(self, k: int, runs: int) -> Batch:
        """The batch for requests of about `runs` runs. Raises if not even one run fits."""

    @abc.abstractmethod
    def _decode(
        self, rules: Rules, requests: Sequence[Request], batch: Batch, stream: int
    ) -> Iterator[tuple[Request, Beams]]:
        """Requests of up to `batch.runs` runs, in any order, each with its results in NumPy.

        The keys are those of `keys_from`. The tokens may be narrower than the limit.
        """

    def windows(self, k: int, runs: int, skip: int) -> Iterator[range]:
        """Line numbers in groups, from the one that holds line skip + 1.

        The groups do not depend on `skip`, so a resumed run rounds exactly as an unbroken one.
        """
        batch, lines = self.batch(k, runs), len(self.inputs)
        size = max(batch.units * self.teams * batch.runs // runs, 1)
        size *= self.batches_in_window if size > 2 else 1
        for start in range(skip - skip % size, lines, size) if skip < lines else ():
            yield range(start + 1, min(start + size, lines) + 1)

    def pieces(self, k: int, runs: int, batch: Batch) -> list[range]:
        """The numbers of a line's runs, in pieces of whole batches."""
        at_once = batch.units * self.teams * batch.runs
        size = at_once * max(_TOKENS_IN_PIECE // (at_once * k * self.options.max_new_tokens), 1)
        return [range(first, min(first + size, runs)) for first in range(0, runs, size)]

    def run(
        self,
        strategy: Strategy,
        requests: Sequence[Request],
        batch: Batch,
        stream: int = 0,
        per_token: PerToken | None = None,
    ) -> dict[int, Beams]:
        """Each non-blank line's runs, as NumPy arrays [runs, ...]. Streams are independent.

        All have tokens of one width, which may be less than `max_new_tokens`.
        """
        programs.make_room()
        steps = self.options.max_new_tokens
        rules = Rules(strategy, self.target, self.model.eos_ids, steps, per_token)
        requests = [request for request in requests if self.inputs[request.line - 1]]
        parts = [part for request in requests for part in _split(request, batch.runs)]
        found: dict[int, dict[int, Beams]] = {request.line: {} for request in requests}
        width = 0
        for part, beams in self._decode(rules, parts, batch, stream):
            if beams.failed.any():
                other = ", or the potential gave NaN or +inf" if self.options.potential else ""
                raise FloatingPointError(
                    f"line {part.line}: the model gave NaN or infinite logits{other}"
                )
            found[part.line][part.first] = beams
            width = max(width, beams.tokens.shape[-1])
        return {line: _joined(by_first, width) for line, by_first in found.items()}


def _joined(by_first_run: dict[int, Beams], width: int) -> Beams:
    parts = [by_first_run[first].with_width(width) for first in sorted(by_first_run)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _split(request: Request, most: int) -> Iterator[Request]:
    for start in range(0, request.runs, most):
        given = take(request.given, slice(start, start + most))
        yield Request(request.line, min(request.runs - start, most), given, request.first + start)


def pack(group: list[Request], units: int, runs: int) -> Units:
    """Pads with inactive copies of the last request, and of each request's last run."""
    padded = group + group[-1:] * (units - len(group))
    counts = np.array([request.runs for request in group] + [0] * (units - len(group)))
    given = [take(r.given, np.minimum(np.arange(runs), r.runs - 1)) for r in padded]
    return Units(
        line=np.array([request.line for request in padded], np.int32),
        first=np.array([request.first for request in padded], np.int32),
        active=np.arange(runs) < counts[:, None],
        given=jax.tree.map(lambda *parts: np.stack(parts), *given),
    )
