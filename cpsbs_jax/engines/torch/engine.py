"""Plans batches for a PyTorch model, and drives them."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cpsbs_jax.common.hardware import ACCELERATOR
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.batched import capacity_of, pack, refuse_server_settings
from cpsbs_jax.engines.keys import Seeds, keys_from
from cpsbs_jax.engines.memory import Batch, Costs
from cpsbs_jax.engines.protocol import Encoded, Request, Workload
from cpsbs_jax.engines.torch.driver import drive
from cpsbs_jax.engines.torch.network import Network
from cpsbs_jax.engines.torch.prefixes import Prefixes, evaluating, prepare
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams

# On a CPU, more rows than this are no faster.
_CPU_BATCH_ROWS = 160
# A cache is copied a layer at a time as it grows, and the allocator keeps some of what is freed.
_CACHE_SLACK = 1.5
_BATCHES_IN_WINDOW = 4

_keys = jax.jit(keys_from, static_argnums=4)


class TorchEngine:
    def __init__(self, network: Network, workload: Workload):
        refuse_server_settings(workload.resources, workload.strategy)
        self._network, self._workload = network, workload
        self.batch = self._plan(workload.strategy.k, memory.prompt_lengths(workload))
        self.capacity = capacity_of(workload, self.batch, 1, _BATCHES_IN_WINDOW)

    def _plan(self, k: int, lengths: list[int]) -> Batch:
        network = self._network
        allowed = network.allowed_bytes(self._workload.resources.memory_gb)
        unit = network.reading_bytes(max(lengths))
        fixed = network.resident_bytes + memory.selection_bytes(k, network.vocabulary)
        what = f"k = {k} on a source of {max(lengths)} tokens"
        memory.require(fixed + unit, allowed, what, "lower k, or shorten the source")
        start, token = (_CACHE_SLACK * size for size in self._cache_bytes())
        # Logits stand four times: the model's, their float32 copy, the table and a run's share.
        row = start + 16 * network.vocabulary
        rows = _CPU_BATCH_ROWS if network.module.device.type == "cpu" else ACCELERATOR.rows
        # These batches cannot shrink, so each has room for the limit.
        costs = Costs(fixed, unit, row, token, self._workload.distribution.max_new_tokens, rows)
        return memory.plan_batch(costs, allowed, self._workload, teams=1)

    def _cache_bytes(self) -> tuple[int, int]:
        """One row's cache at the start, and what a token adds. Caches differ, so we measure."""
        longest, unread = max((e.ids for e in self._workload.examples), key=len, default=()), 0
        if not longest:
            return 0, 1
        if self._network.continues_prompt:
            longest, unread = [0], len(longest)
        with evaluating(self._network.module):
            rows = self._start([longest], 2)
            first = rows.cache_bytes()
            rows.extend(np.zeros(1, int), np.zeros(1, int))
        token = rows.cache_bytes() - first
        return first + unread * token, max(token, 1)

    def _start(self, inputs: list[Encoded], steps: int) -> Prefixes:
        module = self._network.module
        return Prefixes(module, *prepare(module, self._network.batch_inputs(inputs), steps))

    def decode(
        self, rules: Rules, requests: Sequence[Request], seeds: Seeds
    ) -> Iterator[tuple[Request, Beams]]:
        def kind(request: Request) -> object:
            """Only inputs of one kind can share a batch."""
            ids = request.example.ids
            return None if self._network.pads_safely else getattr(ids, "seconds", len(ids))

        by_length = sorted(requests, key=lambda request: len(request.example.ids))
        for _, alike in itertools.groupby(by_length, kind):
            while group := list(itertools.islice(alike, self.batch.units)):
                beams = self._decode_together(rules, group, seeds)
                for unit, request in enumerate(group):
                    yield request, take(beams, (unit, slice(request.runs)))

    def _decode_together(self, rules: Rules, group: list[Request], seeds: Seeds) -> Beams:
        units = pack(group, *self.batch)
        keys = _keys(
            np.uint32(seeds.seed), int(seeds.stream), units.line, units.first, self.batch.runs
        )
        inputs = [request.example.ids for request in group]
        with evaluating(self._network.module):
            rows = self._start(inputs, rules.max_steps)
            return drive(rows, rules, keys, units.given, units.active)
