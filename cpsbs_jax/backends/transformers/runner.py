"""Plans batches for a PyTorch model, and drives them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from cpsbs_jax.backends import memory
from cpsbs_jax.backends.keys import keys_from
from cpsbs_jax.backends.memory import Batch, Costs
from cpsbs_jax.backends.model import Encoded
from cpsbs_jax.backends.runner import Request, Runner, pack
from cpsbs_jax.backends.transformers.driver import drive
from cpsbs_jax.backends.transformers.rows import Rows, evaluating, prepare
from cpsbs_jax.hardware import ACCELERATOR
from cpsbs_jax.search.chunks import take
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
        start, token = (_CACHE_SLACK * size for size in self._cache_bytes)
        # Logits stand four times: the model's, their float32 copy, the table and a run's share.
        row = start + 16 * model.vocabulary
        rows = _CPU_BATCH_ROWS if model.module.device.type == "cpu" else ACCELERATOR.rows
        # These batches cannot shrink, so each has room for the limit.
        costs = Costs(fixed, unit, row, token, self.options.max_new_tokens, rows)
        return memory.plan_batch(costs, allowed, self.options, k, runs, lengths, teams=1)

    @functools.cached_property
    def _cache_bytes(self) -> tuple[int, int]:
        """One row's cache at the start, and what a token adds. Caches differ, so we measure."""
        longest, unread = max(self.inputs, key=len, default=[]), 0
        if not longest:
            return 0, 1
        if self.model.continues_prompt:
            longest, unread = [0], len(longest)
        with evaluating(self.model.module):
            rows = self._start([longest], 2)
            first = rows.cache_bytes()
            rows.extend(np.zeros(1, int), np.zeros(1, int))
        token = rows.cache_bytes() - first
        return first + unread * token, max(token, 1)

    def _start(self, inputs: list[Encoded], steps: int) -> Rows:
        module = self.model.module
        return Rows(module, *prepare(module, self.model.batch_inputs(inputs), steps))

    def _decode(
        self, rules: Rules, requests: Sequence[Request], batch: Batch, stream: int
    ) -> Iterator[tuple[Request, Beams]]:
        def kind(request: Request) -> object:
            """Only inputs of one kind can share a batch."""
            own = self.inputs[request.line - 1]
            return None if self.model.pads_safely else getattr(own, "seconds", len(own))

        by_length = sorted(requests, key=lambda request: len(self.inputs[request.line - 1]))
        for _, alike in itertools.groupby(by_length, kind):
            while group := list(itertools.islice(alike, batch.units)):
                beams = self._decode_together(rules, group, batch, stream)
                for unit, request in enumerate(group):
                    yield request, take(beams, (unit, slice(request.runs)))

    def _decode_together(
        self, rules: Rules, group: list[Request], batch: Batch, stream: int
    ) -> Beams:
        units = pack(group, *batch)
        keys = _keys(np.uint32(self.options.seed), stream, units.line, units.first, batch.runs)
        inputs = [self.inputs[request.line - 1] for request in group]
        with evaluating(self.model.module):
            rows = self._start(inputs, rules.max_steps)
            return drive(rows, rules, keys, units.given, units.active)
