"""Runs requests of any number and length through a few fixed-shape programs, on all devices."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cpsbs_jax.pipeline.memory import Batch, plan_batch
from cpsbs_jax.pipeline.model import Model, pad, padded_length
from cpsbs_jax.pipeline.options import Options
from cpsbs_jax.pipeline.records import Hypothesis
from cpsbs_jax.search import sharding
from cpsbs_jax.search.loop import plan, run_loop
from cpsbs_jax.search.prefixes import PerToken, Prefixes
from cpsbs_jax.search.sharding import BY_INPUT, BY_ROW, EVERYWHERE
from cpsbs_jax.types import Beams, Decoder, Strategy

# Inputs are sorted by length within a window of this many batches, and come out in order.
_BATCHES_IN_WINDOW = 4
# For up to this many inputs, padding them to this length costs less than a second compilation.
_SHARED_LENGTHS = {32: 128, 256: 64}


def run_keys(seed: ArrayLike, lines: ArrayLike, repeats: int) -> Array:
    """The keys [lines, repeats] that the text-level calls use for these lines, counted from 1."""
    return _keys(seed, jnp.asarray(lines), jnp.zeros_like(jnp.asarray(lines)), 0, repeats)


def _keys(seed: ArrayLike, lines: Array, first: Array, stream: ArrayLike, runs: int) -> Array:
    def for_line(line: Array, first: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), line)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(runs))

    return jax.vmap(for_line)(lines, first)


class Request(NamedTuple):
    line: int
    runs: int
    given: Array | np.ndarray | None = None  # [runs, ...]
    first: int = 0  # the number of the first run, which fixes its key


class Engine:
    """A model, its options and the sources of one job."""

    def __init__(self, model: Model, sources: Sequence[str], options: Options):
        self.model, self.options = model, options
        self.sources = model.encode_sources(sources, options.max_new_tokens)
        self._common = sharding.place(
            (model.params, model.target(options, options.stop)), EVERYWHERE
        )
        longest = max(map(len, self.sources), default=0)
        shared = (length for most, length in _SHARED_LENGTHS.items() if len(sources) <= most)
        self._least_length = min(longest, max(shared, default=0))
        self._pool: Any = None
        self._pool_for: Any = None
        self._batches: dict[tuple[int, int], Batch] = {}

    def use_params(self, params: Any) -> None:
        self._common = sharding.place(params, EVERYWHERE), self._common[1]

    def batch(self, k: int, runs: int) -> Batch:
        """The batch for requests of about `runs` runs. Raises if not even one run fits."""
        if (k, runs) not in self._batches:
            lengths = [len(ids) for ids in self.sources if ids] or [1]
            batch = plan_batch(self.model, self.options, k, runs, len(lengths), max(lengths))
            self._batches[k, runs] = batch
        return self._batches[k, runs]

    def windows(self, k: int, runs: int, skip: int) -> Iterator[range]:
        """Line numbers in groups, from the one that holds line skip + 1.

        The groups do not depend on `skip`, so a resumed run rounds exactly as an unbroken one.
        """
        batch = self.batch(k, runs)
        size = max(batch.units * jax.device_count() * batch.runs // runs, 1)
        size *= _BATCHES_IN_WINDOW if size > 2 else 1
        starts = range(skip - skip % size, len(self.sources) * (skip < len(self.sources)), size)
        return (range(start + 1, min(start + size, len(self.sources)) + 1) for start in starts)

    def run(
        self,
        strategy: Strategy,
        requests: Sequence[Request],
        batch: Batch,
        stream: int = 0,
        per_token: PerToken | None = None,
    ) -> dict[int, Beams]:
        """Each non-blank line's runs, as NumPy arrays [runs, ...]. Streams are independent."""
        requests = [request for request in requests if self.sources[request.line - 1]]
        requests.sort(key=lambda request: len(self.sources[request.line - 1]))
        units = ((r, first) for r in requests for first in range(0, r.runs, batch.runs))
        parts: dict[int, list[Beams]] = {request.line: [] for request in requests}
        while group := list(itertools.islice(units, batch.units * jax.device_count())):
            results = self._run_batch(strategy, group, batch, stream, per_token)
            for (request, _), beams in zip(group, results, strict=True):
                if beams.failed.any():
                    raise FloatingPointError(
                        f"line {request.line}: the model gave NaN or infinite logits"
                    )
                parts[request.line].append(beams)
        return {line: jax.tree.map(lambda *x: np.concatenate(x), *p) for line, p in parts.items()}

    def hypotheses(self, beams: Beams, scored: bool = False) -> list[list[Hypothesis]]:
        """Each run's hypotheses, from one line's result."""

        @functools.cache
        def text(tokens: tuple[int, ...]) -> str:
            whole = self.model.text(tokens)
            return whole if self.options.stop is None else whole.partition(self.options.stop)[0]

        def hypothesis(at: tuple[int, int]) -> Hypothesis:
            tokens = beams.tokens[at][: beams.length[at]].tolist()
            return Hypothesis(
                text=text(tuple(tokens)),
                tokens=tokens,
                log_prob=float(beams.log_prob[at]),
                model_log_prob=float(beams.model_log_prob[at]),
                log_weight=None if beams.log_weight is None else float(beams.log_weight[at]),
                finished=bool(beams.finished[at]),
                score=float(beams.score[at]) if scored else None,
            )

        return [
            [hypothesis((run, slot)) for slot in np.flatnonzero(valid).tolist()]
            for run, valid in enumerate(beams.valid)
        ]

    def _run_batch(
        self,
        strategy: Strategy,
        group: list[tuple[Request, int]],
        batch: Batch,
        stream: int,
        per_token: PerToken | None,
    ) -> list[Beams]:
        devices, steps = jax.device_count(), self.options.max_new_tokens
        # Dealing the units out in turn gives every device its share of the long ones.
        order = np.arange(batch.units * devices).reshape(batch.units, devices).T.ravel()
        dealt = [group[min(i, len(group) - 1)] for i in order.tolist()]
        counts = np.array([min(request.runs - first, batch.runs) for request, first in dealt])
        counts[order >= len(group)] = 0
        ids = [self.sources[request.line - 1] for request, _ in dealt]
        prompts = pad(ids, padded_length(max(self._least_length, *map(len, ids))))
        given = [
            request.given[np.minimum(first + np.arange(batch.runs), request.runs - 1)]
            for request, first in dealt
            if request.given is not None
        ]
        units = (
            prompts,
            np.array([(request.line, request.first + first) for request, first in dealt], np.int32),
            np.arange(batch.runs) < counts[:, None],
            np.stack(given) if given else None,
        )
        # The pool is handed from call to call: fresh memory costs more than a short decode.
        pool, self._pool = self._pool, None
        if pool is None or self._pool_for != (batch, strategy.k):
            del pool
            runs = batch.units, batch.runs
            shapes = plan(self.model.decoder, self.model.params, prompts, runs, strategy.k, steps)
            pool = _blank_pool(*jax.tree.flatten(shapes.pool)[::-1])
        seeds = np.uint32(self.options.seed), np.int32(stream)
        beams, self._pool = _decode(
            self.model.decoder,
            steps,
            per_token,
            (*self._common, strategy, seeds),
            sharding.place(units, BY_INPUT),
            pool,
        )
        self._pool_for = batch, strategy.k
        beams = sharding.collect(beams)
        places = np.argsort(order)[: len(group)]
        return [jax.tree.map(lambda x, at=at: x[at, : counts[at]], beams) for at in places]


def _blank_pool(structure: Any, shapes: list[Any]) -> Any:
    sizes = [(len(s), s.shape[1] * jax.device_count(), *s.shape[2:]) for s in shapes]
    zeros = (np.zeros(size, s.dtype) for size, s in zip(sizes, shapes, strict=True))
    return structure.unflatten(sharding.place(leaf, BY_ROW) for leaf in zeros)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=5)
def _decode(
    decoder: Decoder, steps: int, per_token: PerToken | None, common: Any, units: Any, pool: Any
) -> tuple[Beams, Any]:
    def on_device(common: Any, units: Any, pool: Any) -> tuple[Beams, Any]:
        params, target, strategy, (seed, stream) = common
        prompts, starts, active, given = units
        keys = _keys(seed, starts[:, 0], starts[:, 1], stream, active.shape[1])
        layout = plan(decoder, params, prompts, active.shape, strategy.k, steps)
        model = Prefixes(decoder, params, target, per_token, layout, steps)
        return run_loop(model, strategy, prompts, keys, given, active, pool)

    spread = sharding.on_each_device(on_device, (EVERYWHERE, BY_INPUT, BY_ROW), (BY_INPUT, BY_ROW))
    return spread(common, units, pool)
