"""The protocol of a back end: run this strategy on these inputs; score these tokens."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from cpsbs_jax.backends import programs
from cpsbs_jax.backends.memory import Batch
from cpsbs_jax.backends.model import Encoded, Model
from cpsbs_jax.backends.target import decoding_target
from cpsbs_jax.options import Options
from cpsbs_jax.search.steps import PerToken, Rules
from cpsbs_jax.types import Beams, PyTree, Strategy

# Inputs are sorted by length within a window of this many batches, and come out in order.
_BATCHES_IN_WINDOW = 4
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

    devices = 1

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
    def _decode(self, rules: Rules, units: Units, stream: int) -> Beams:
        """The results [units, runs, ...] as NumPy arrays, with the keys of `keys_from`."""

    def windows(self, k: int, runs: int, skip: int) -> Iterator[range]:
        """Line numbers in groups, from the one that holds line skip + 1.

        The groups do not depend on `skip`, so a resumed run rounds exactly as an unbroken one.
        """
        batch, lines = self.batch(k, runs), len(self.inputs)
        size = max(batch.units * self.devices * batch.runs // runs, 1)
        size *= _BATCHES_IN_WINDOW if size > 2 else 1
        for start in range(skip - skip % size, lines, size) if skip < lines else ():
            yield range(start + 1, min(start + size, lines) + 1)

    def pieces(self, k: int, runs: int, batch: Batch) -> list[range]:
        """The numbers of a line's runs, in pieces of whole batches."""
        at_once = batch.units * self.devices * batch.runs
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
        """Each non-blank line's runs, as NumPy arrays [runs, ...]. Streams are independent."""
        programs.make_room()
        steps = self.options.max_new_tokens
        rules = Rules(strategy, self.target, self.model.eos_ids, steps, per_token)
        requests = [request for request in requests if self.inputs[request.line - 1]]
        requests.sort(key=lambda request: len(self.inputs[request.line - 1]))
        queue = (part for request in requests for part in _split(request, batch.runs))
        found: dict[int, list[Beams]] = {request.line: [] for request in requests}
        while group := list(itertools.islice(queue, batch.units * self.devices)):
            results = self._decode(
                rules, _pack(group, batch.units * self.devices, batch.runs), stream
            )
            for unit, part in enumerate(group):
                beams = _take(results, (unit, slice(part.runs)))
                if beams.failed.any():
                    other = ", or the potential gave NaN or +inf" * bool(self.options.potential)
                    raise FloatingPointError(
                        f"line {part.line}: the model gave NaN or infinite logits{other}"
                    )
                found[part.line].append(beams)
        return {line: jax.tree.map(lambda *x: np.concatenate(x), *p) for line, p in found.items()}


def _take(tree: PyTree, index: object) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _split(request: Request, most: int) -> Iterator[Request]:
    for start in range(0, request.runs, most):
        given = _take(request.given, slice(start, start + most))
        yield Request(request.line, min(request.runs - start, most), given, request.first + start)


def _pack(group: list[Request], units: int, runs: int) -> Units:
    """Pads with inactive copies of the last request, and of each request's last run."""
    padded = group + group[-1:] * (units - len(group))
    counts = np.array([request.runs for request in group] + [0] * (units - len(group)))
    given = [_take(r.given, np.minimum(np.arange(runs), r.runs - 1)) for r in padded]
    return Units(
        line=np.array([request.line for request in padded], np.int32),
        first=np.array([request.first for request in padded], np.int32),
        active=np.arange(runs) < counts[:, None],
        given=jax.tree.map(lambda *parts: np.stack(parts), *given),
    )
