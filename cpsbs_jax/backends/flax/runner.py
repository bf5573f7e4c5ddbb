"""Runs batches through `decode`, with a loop of its own on each device."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from cpsbs_jax.backends import memory
from cpsbs_jax.backends.flax import traced
from cpsbs_jax.backends.flax.padding import pad, padded_length
from cpsbs_jax.backends.keys import keys_from
from cpsbs_jax.backends.memory import GB, Batch, Costs
from cpsbs_jax.backends.model import Encoded
from cpsbs_jax.backends.runner import Runner, Units
from cpsbs_jax.hardware import tuning
from cpsbs_jax.history import split_histories
from cpsbs_jax.models.transformer import Prompt
from cpsbs_jax.options import Options
from cpsbs_jax.search import sharding
from cpsbs_jax.search.cache.layout import Layout, size_in_bytes
from cpsbs_jax.search.loop import decode_in_pool
from cpsbs_jax.search.sharding import BY_INPUT, BY_ROW, EVERYWHERE
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams, Decoder, PyTree

if TYPE_CHECKING:
    from cpsbs_jax.backends.flax.model import FlaxModel

# For up to this many inputs, padding them to this length costs less than a second compilation.
_SHARED_LENGTHS = {32: 128, 256: 64}
# On a CPU, a batch larger than this is no faster.
_CPU_BATCH_BYTES = 1.4 * GB
_CPU_BATCH_ROWS = 512


class FlaxRunner(Runner):
    model: "FlaxModel"

    def __init__(self, model: "FlaxModel", inputs: Sequence[Encoded], options: Options):
        super().__init__(model, inputs, options)
        self.devices = jax.device_count()
        self.target = sharding.place(self.target, EVERYWHERE)
        self.use_params(model.params)
        longest = max(map(len, inputs), default=0)
        shared = (length for most, length in _SHARED_LENGTHS.items() if len(inputs) <= most)
        self._least_length = min(longest, max(shared, default=0))
        self._pools: dict[tuple, PyTree] = {}

    def use_params(self, params: PyTree) -> None:
        self._params = sharding.place(params, EVERYWHERE)

    def release(self) -> None:
        """Frees the cache that is kept between batches."""
        self._pools.clear()

    def _plan(self, k: int, runs: int) -> Batch:
        lengths, steps = (
            [len(ids) for ids in self.inputs if ids] or [1],
            self.options.max_new_tokens,
        )
        shared, cache, logits = self.model.shapes(max(lengths), steps)
        histories, state = split_histories(cache)
        row = size_in_bytes(histories) * (1 + 1 / steps) + 2 * size_in_bytes((state, logits))
        row += 16 * steps  # its tokens and its path
        if not tuning().piecewise:  # a layer's whole history is gathered, and then turned
            row += 2 * max(map(size_in_bytes, histories), default=0)
        reading = self.model.attention_bytes(padded_length(max(lengths)))
        # Rows come in calls of 16, so up to that many are spare.
        fixed = (
            self.model.resident_bytes + reading + memory.selection_bytes(k, logits.size) + 16 * row
        )
        unit = 4 * size_in_bytes(shared)
        enough = min(_CPU_BATCH_BYTES, unit + _CPU_BATCH_ROWS * (row + unit / k))
        costs = Costs(fixed, unit, row, enough if tuning().piecewise else math.inf)
        allowed = memory.limit(self.options.memory_gb)
        return memory.plan_batch(costs, allowed, self.options, k, runs, lengths, self.devices)

    def _decode(self, rules: Rules, units: Units, stream: int) -> Beams:
        # Dealing the units out in turn gives every device its share of the long ones.
        dealt = np.arange(len(units.line)).reshape(-1, self.devices).T.ravel()
        units = jax.tree.map(lambda leaf: leaf[dealt], units)
        ids = [self.inputs[line - 1] for line in units.line]
        prompts = pad(ids, padded_length(max(self._least_length, *map(len, ids))))
        # The pool is handed from call to call: fresh memory costs more than a short decode.
        shape = units.active.shape, rules.strategy.k
        pool = self._pools.pop(shape, None)
        if pool is None:
            self.release()
            pool = self._blank_pool(rules, prompts, units)
        common = self._params, rules, np.uint32(self.options.seed), np.int32(stream)
        own = sharding.place((prompts, units), BY_INPUT)
        kept = traced.can_keep(self.model.decoder, rules)
        loop = functools.partial(traced.call, _decode) if kept else _decode
        beams, self._pools[shape] = loop(self.model.decoder, common, own, pool)
        return jax.tree.map(lambda leaf: leaf[np.argsort(dealt)], sharding.collect(beams))

    def _blank_pool(self, rules: Rules, prompts: Prompt, units: Units) -> PyTree:
        def blank(shape: jax.ShapeDtypeStruct) -> jax.Array:
            steps, rows, *rest = shape.shape
            return sharding.place(
                np.zeros((steps, rows * self.devices, *rest), shape.dtype), BY_ROW
            )

        model, runs = self.model, (len(units.line) // self.devices, units.active.shape[1])
        k, steps = rules.strategy.k, rules.max_steps
        return jax.tree.map(
            blank, Layout.plan(model.decoder, model.params, prompts, runs, k, steps).pool
        )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _decode(decoder: Decoder, common: tuple, own: tuple, pool: PyTree) -> tuple[Beams, PyTree]:
    def on_device(common: tuple, own: tuple[Prompt, Units], pool: PyTree) -> tuple[Beams, PyTree]:
        params, rules, seed, stream = common
        prompts, units = own
        line, first, active = map(jax.numpy.asarray, units[:3])
        keys = keys_from(seed, stream, line, first, active.shape[1])
        return decode_in_pool(decoder, params, prompts, keys, rules, units.given, active, pool)

    spread = sharding.on_each_device(on_device, (EVERYWHERE, BY_INPUT, BY_ROW), (BY_INPUT, BY_ROW))
    return spread(common, own, pool)
