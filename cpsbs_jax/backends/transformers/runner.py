"""Plans batches for a PyTorch model, and drives them."""

import functools
import itertools
import math
from typing import TYPE_CHECKING

import jax
import numpy as np

from cpsbs_jax.backends import memory
from cpsbs_jax.backends.keys import keys_from
from cpsbs_jax.backends.memory import Batch, Costs
from cpsbs_jax.backends.model import Encoded
from cpsbs_jax.backends.runner import Runner, Units
from cpsbs_jax.backends.transformers.driver import drive
from cpsbs_jax.backends.transformers.rows import Rows, evaluating, prepare
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams

if TYPE_CHECKING:
    from cpsbs_jax.backends.transformers.model import TransformersModel

# On a CPU, more rows than this are no faster.
_CPU_BATCH_ROWS = 160
# A cache is copied a layer at a time as it grows, and the allocator keeps some of what is freed.
_CACHE_SLACK = 1.5

_keys = jax.jit(keys_from, static_argnums=4)


class TransformersRunner(Runner):
    model: "TransformersModel"

    def _plan(self, k: int, runs: int) -> Batch:
        model, lengths = self.model, [len(each) for each in self.inputs if each] or [1]
        allowed = model.allowed_bytes(self.options.memory_gb)
        unit = model.reading_bytes(max(lengths))
        fixed = model.resident_bytes + memory.selection_bytes(k, model.vocabulary)
        what = f"k = {k} on a source of {max(lengths)} tokens"
        memory.require(fixed + unit, allowed, what, "lower k, or shorten the source")
        # Logits stand four times: the model's, their float32 copy, the table and a run's share.
        row = _CACHE_SLACK * self._cache_bytes + 16 * model.vocabulary
        on_cpu = model.module.device.type == "cpu"
        enough = unit + _CPU_BATCH_ROWS * (row + unit / (k * runs)) if on_cpu else math.inf
        costs = Costs(fixed, unit, row, enough)
        return memory.plan_batch(costs, allowed, self.options, k, runs, lengths, devices=1)

    @functools.cached_property
    def _cache_bytes(self) -> int:
        """One row's cache at full length. Caches differ widely, so a short one is measured."""
        longest = max(self.inputs, key=len, default=[])
        if not longest:
            return 0
        steps = self.options.max_new_tokens
        if self.model.continues_prompt:
            longest, steps = [0], steps + len(longest)
        with evaluating(self.model.module):
            rows = self._start([longest], 2)
            first = rows.cache_bytes()
            rows.extend(np.zeros(1, int), np.zeros(1, int))
        return first + steps * (rows.cache_bytes() - first)

    def _start(self, inputs: list[Encoded], steps: int) -> Rows:
        module = self.model.module
        return Rows(module, *prepare(module, self.model.batch_inputs(inputs), steps))

    def _decode(self, rules: Rules, units: Units, stream: int) -> Beams:
        def kind(unit: int) -> object:
            own = self.inputs[units.line[unit] - 1]
            return None if self.model.pads_safely else getattr(own, "seconds", len(own))

        used = np.flatnonzero(units.active.any(axis=1)).tolist()
        groups = [list(alike) for _, alike in itertools.groupby(used, kind)]
        parts = [self._decode_alike(rules, units, group, stream) for group in groups]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def _decode_alike(self, rules: Rules, units: Units, group: list[int], stream: int) -> Beams:
        """The units in `group`, moved to the front of a batch of the same shape."""
        size = len(units.line)
        units = jax.tree.map(lambda leaf: leaf[np.resize(group, size)], units)
        active = units.active & (np.arange(size) < len(group))[:, None]
        seed = np.uint32(self.options.seed)
        keys = _keys(seed, stream, units.line, units.first, active.shape[1])
        inputs = [self.inputs[line - 1] for line in units.line[: len(group)]]
        with evaluating(self.model.module):
            beams = drive(self._start(inputs, rules.max_steps), rules, keys, units.given, active)
        return jax.tree.map(lambda leaf: leaf[: len(group)], beams)
