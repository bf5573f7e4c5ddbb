"""What the engines that hold their model share: requests of any size, in batches of few shapes."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from cpsbs_jax.common import programs
from cpsbs_jax.data.example import Example, Form
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.memory import Batch
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request, windows_of
from cpsbs_jax.engines.target import context_size, contexts
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.steps import PerToken, Rules, WithContext
from cpsbs_jax.text.thoughts import Thought
from cpsbs_jax.types import Beams, PyTree, Strategy

# A line's runs are fetched in pieces of about this many tokens, so that memory does not grow.
_TOKENS_IN_PIECE = 1 << 19


class Units(NamedTuple):
    """One batch. A unit is an input, and up to `Batch.runs` of its runs."""

    line: np.ndarray  # [units]
    first: np.ndarray  # [units]: the number of its first run
    active: np.ndarray  # [units, runs]; False in the padding
    given: PyTree  # [units, runs, ...]


class BatchedSampler(abc.ABC):
    """A `Sampler`."""

    teams = 1  # of devices, each with a batch of its own
    batches_in_window = 4  # inputs run in any order within a window, and come out in order

    def __init__(self, inputs: Inputs, strategy: Strategy, runs: int, per_token: PerToken | None):
        self.inputs, self.options, self.encoded = inputs, inputs.options, inputs.encoded
        self.strategy, self._runs, self._per_token = strategy, runs, per_token
        self.batch = self._plan(strategy.k, runs, [len(ids) for ids in self.encoded if ids] or [1])

    @abc.abstractmethod
    def _plan(self, k: int, runs: int, lengths: list[int]) -> Batch:
        """The batch for requests of about `runs` runs. Raises if not even one run fits."""

    @abc.abstractmethod
    def _decode(
        self, rules: Rules, requests: Sequence[Request], stream: int
    ) -> Iterator[tuple[Request, Beams]]:
        """Requests of up to `batch.runs` runs, in any order, each with its results in NumPy.

        The keys are those of `keys_from`. The tokens may be narrower than the limit.
        """

    @property
    def _runs_at_once(self) -> int:
        return self.batch.units * self.teams * self.batch.runs

    def windows(self, skip: int) -> Iterator[Sequence[Example]]:
        size = max(self._runs_at_once // self._runs, 1)
        size *= self.batches_in_window if size > 2 else 1
        return windows_of(self.inputs.examples, size, skip)

    def pieces(self, runs: int) -> list[range]:
        tokens_at_once = self._runs_at_once * self.strategy.k * self.options.max_new_tokens
        size = self._runs_at_once * max(_TOKENS_IN_PIECE // tokens_at_once, 1)
        return [range(first, min(first + size, runs)) for first in range(0, runs, size)]

    def draw(self, requests: Sequence[Request], stream: int = 0) -> dict[int, Outputs]:
        programs.make_room()
        requests = [request for request in requests if self.encoded[request.line - 1]]
        if self.inputs.common_target.reads_context:
            requests = list(map(self._with_context, requests))
        by_line: dict[int, dict[int, Beams]] = {request.line: {} for request in requests}
        width = 0
        for part, beams in self._under_each_target(requests, stream):
            if beams.failed.any():
                other = ", or the potential gave NaN or +inf" if self.options.potential else ""
                raise FloatingPointError(
                    f"line {part.line}: the model gave NaN or infinite logits{other}"
                )
            by_line[part.line][part.first] = beams
            self.inputs.model_rows[part.line] += int(beams.report["model_rows"].sum())
            width = max(width, beams.tokens.shape[-1])
        return {line: self._outputs(line, _joined(parts, width)) for line, parts in by_line.items()}

    def _outputs(self, line: int, beams: Beams) -> Outputs:
        thought = self.inputs.thought(self.inputs.examples[line - 1])
        return Outputs(self.inputs.model, self.options, beams, self.strategy, thought)

    @functools.cached_property
    def _context_size(self) -> int:
        return context_size(self.inputs.model, self.encoded)

    def _with_context(self, request: Request) -> Request:
        one = contexts(self.inputs.model, [self.encoded[request.line - 1]], self._context_size)
        context = cast(jax.Array, np.repeat(one, request.runs, axis=0))
        return request._replace(given=WithContext(context, request.given))

    def _under_each_target(
        self, requests: Sequence[Request], stream: int
    ) -> Iterator[tuple[Request, Beams]]:
        groups: dict[tuple[Form | None, Thought], list[Request]] = {}
        for request in requests:
            example = self.inputs.examples[request.line - 1]
            rules_key = example.form, self.inputs.thought(example)
            groups.setdefault(rules_key, []).extend(_split(request, self.batch.runs))
        for parts in groups.values():
            target = self.inputs.target(self.inputs.examples[parts[0].line - 1])
            ends, limit = self.inputs.model.eos_ids, self.options.max_new_tokens
            rules = Rules(self.strategy, target, ends, limit, self._per_token)
            yield from self._decode(rules, parts, stream)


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
