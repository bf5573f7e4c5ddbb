"""Plans batches for a PyTorch model, and drives them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import jax
import numpy as np

from cpsbs_jax.common.hardware import ACCELERATOR
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.batched import BatchedSampler, pack
from cpsbs_jax.engines.keys import keys_from
from cpsbs_jax.engines.memory import Batch, Costs
from cpsbs_jax.engines.model import Encoded
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.torch.driver import drive
from cpsbs_jax.engines.torch.model import TorchModel
from cpsbs_jax.engines.torch.prefixes import Prefixes, evaluating, prepare
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams

# On a CPU, more rows than this are no faster.
_CPU_BATCH_ROWS = 160
# A cache is copied a layer at a time as it grows, and the allocator keeps some of what is freed.
_CACHE_SLACK = 1.5

_keys = jax.jit(keys_from, static_argnums=4)


class TorchSampler(BatchedSampler):
    @property
    def model(self) -> TorchModel:
        return cast(TorchModel, self.inputs.model)

    def _plan(self, k: int, runs: int, lengths: list[int]) -> Batch:
        model = self.model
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
        longest, unread = max(self.encoded, key=len, default=[]), 0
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

    def _start(self, inputs: list[Encoded], steps: int) -> Prefixes:
        module = self.model.module
        return Prefixes(module, *prepare(module, self.model.batch_inputs(inputs), steps))

    def _decode(
        self, rules: Rules, requests: Sequence[Request], stream: int
    ) -> Iterator[tuple[Request, Beams]]:
        def kind(request: Request) -> object:
            """Only inputs of one kind can share a batch."""
            own = self.encoded[request.line - 1]
            return None if self.model.pads_safely else getattr(own, "seconds", len(own))

        by_length = sorted(requests, key=lambda request: len(self.encoded[request.line - 1]))
        for _, alike in itertools.groupby(by_length, kind):
            while group := list(itertools.islice(alike, self.batch.units)):
                beams = self._decode_together(rules, group, stream)
                for unit, request in enumerate(group):
                    yield request, take(beams, (unit, slice(request.runs)))

    def _decode_together(self, rules: Rules, group: list[Request], stream: int) -> Beams:
        units = pack(group, *self.batch)
        keys = _keys(np.uint32(self.options.seed), stream, units.line, units.first, self.batch.runs)
        inputs = [self.encoded[request.line - 1] for request in group]
        with evaluating(self.model.module):
            rows = self._start(inputs, rules.max_steps)
            return drive(rows, rules, keys, units.given, units.active)
