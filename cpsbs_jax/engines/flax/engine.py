"""Plans a Flax model's batches, and sends each unit to the scheduler for its prompt's length."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from cpsbs_jax.common.hardware import rooms, tuning
from cpsbs_jax.common.history import split_histories
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.batched import capacity_of, refuse_server_settings
from cpsbs_jax.engines.flax import cores, prefilling
from cpsbs_jax.engines.flax.devices import EVERYWHERE
from cpsbs_jax.engines.flax.network import Network
from cpsbs_jax.engines.flax.padding import few_lengths
from cpsbs_jax.engines.flax.prefilling import Ids, PieceReader, Reader
from cpsbs_jax.engines.flax.scheduler import Scheduler, Size, Unit
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.memory import Costs
from cpsbs_jax.engines.protocol import Request, Workload
from cpsbs_jax.search.cache import packed
from cpsbs_jax.search.cache.base import Stepper
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams


class FlaxEngine:
    def __init__(self, network: Network, workload: Workload):
        refuse_server_settings(workload.resources, workload.strategy)
        self._network, self._devices, self._workload = network, network.devices, workload
        self._limit, self._readers = workload.distribution.max_new_tokens, dict[int, Reader]()
        self._lengths = few_lengths(memory.prompt_lengths(workload))
        self._allowed = memory.limit(workload.resources.memory_gb)
        costs, teams = self._costs(workload.strategy.k, max(self._lengths)), self._devices.teams
        self.batch = memory.plan_batch(costs, self._allowed, workload, teams)
        self.capacity = capacity_of(workload, self.batch, teams, tuning().batches_in_window)

    def _costs(self, k: int, length: int) -> Costs:
        """What one device needs, for runs of k on prompts that are padded to `length`."""
        network, shards, limit = self._network, self._devices.shards, self._limit
        shared, cache, logits = network.shapes(length, limit)
        histories, state = split_histories(cache)
        prompt = size_in_bytes(shared) / shards
        # One layer stands twice while the room grows. A token also has its id and its path.
        largest = max(map(size_in_bytes, histories), default=0)
        token = (size_in_bytes(histories) + largest) / limit / shards + 16
        row = 2 * size_in_bytes((state, logits)) + token
        # Prompts that are being read stand twice, beside the two starts that are kept.
        fixed = network.resident_bytes + network.attention_bytes(length) + 3 * prompt
        selection = memory.selection_bytes(k, logits.size)
        if tuning().piecewise:
            fixed += selection
        else:  # All rows select at once, and all attend at once.
            row += selection / k + network.score_bytes * length
            token += network.score_bytes
        weights = size_in_bytes(network.params) / shards
        first_room, most_rows = rooms(limit)[0], tuning().rows
        return Costs(fixed, 1.5 * prompt, row, token, first_room, most_rows, weights, shards)

    def decode(
        self, rules: Rules, requests: Sequence[Request], seeds: Seeds
    ) -> Iterator[tuple[Request, Beams]]:
        rules.check()
        rules = rules.replace(target=self._devices.place(rules.target, EVERYWHERE))
        stepper = Stepper(self._network.decoder, self._network.placed_params, rules)
        numbers = np.uint32(seeds.seed), np.int32(seeds.stream)
        for length, units in self._by_length(requests).items():
            count, size_by_room = self._batches(rules, length)
            common = size_by_room, self.batch.runs, numbers
            schedulers = [
                Scheduler(stepper, self._devices, copy.copy(self._reader(length)), *common)
                for _ in range(min(count, len(units)))
            ]
            # Dealt out in advance, so that no rounding depends on which core was quicker.
            batches = [each.run(units[n::count]) for n, each in enumerate(schedulers)]
            yield from cores.side_by_side(batches)

    def _batches(self, rules: Rules, length: int) -> tuple[int, dict[int, Size]]:
        """How many batches share the planned lanes and the memory, and each one's size by room."""
        costs, rows = self._costs(rules.strategy.k, length), self.batch.runs * rules.strategy.k
        units, working = self.batch.units, costs.fixed - self._network.resident_bytes

        def lanes_that_fit(count: int, room: int) -> int:
            allowed = self._allowed - (count - 1) * working
            return costs.units_that_fit(allowed, rows, room) // count

        count = min(cores.usable(), units) if self._devices.is_one_cpu else 1
        count = max(min(count, units * rows // tuning().least_rows_for_a_core), 1)
        while count > 1 and lanes_that_fit(count, rules.max_steps) < 1:
            count -= 1
        most = math.ceil(units / count)
        sizes = {}
        for room in rooms(rules.max_steps):
            whole = min(max(lanes_that_fit(count, room), 1), most)
            shared = self._with_spare_lanes(costs, rows, room, length) if count == 1 else None
            sizes[room] = shared or Size(whole, whole)
        return count, sizes

    def _with_spare_lanes(self, costs: Costs, rows: int, room: int, length: int) -> Size | None:
        """A batch in which finished slots give their rows to other inputs, if that should pay."""
        factor, workload = tuning().lanes_for_long_outputs, self._workload
        if factor == 1 or room == costs.first_room or rows == 1:
            return None
        shared, cache, _ = self._network.shapes(length, self._limit)
        if not split_histories(cache)[0] or packed.copies_much(shared):
            return None
        with_spares = costs._replace(unit=factor * costs.unit, row=factor * costs.row)
        whole = min(with_spares.units_that_fit(self._allowed, rows, room), self.batch.units)
        # Without inputs that wait there is nobody to give a row to.
        inputs = len(workload.examples) * math.ceil(workload.runs / self.batch.runs)
        inputs = min(inputs, workload.resources.batch_size or inputs)
        count = min(int(factor * whole), math.ceil(inputs / self._devices.teams))
        return Size(count, whole) if count > whole > 0 else None

    def _by_length(self, requests: Sequence[Request]) -> dict[int, list[Unit]]:
        """The units for each padded length, in the order in which they are to start."""
        units = [Unit(request, cast(Ids, request.example.ids)) for request in requests]
        if prefilling.reads_in_pieces(self._network.decoder):
            units.sort(key=lambda unit: list(unit.prompt))  # those that begin alike come together
        else:
            units.sort(key=lambda unit: -len(unit.prompt))  # a long source has a long output
        groups: dict[int, list[Unit]] = {}
        for unit in units:
            length = min(size for size in self._lengths if size >= len(unit.prompt))
            groups.setdefault(length, []).append(unit)
        return groups

    def _reader(self, length: int) -> Reader:
        """It has read no prompt, so no rounding depends on where a job was resumed. Use a copy."""
        if length not in self._readers:
            common = self._network.decoder, self._network.placed_params, self._devices, length
            if prefilling.reads_in_pieces(self._network.decoder):
                self._readers[length] = PieceReader(*common, self._job_start)
            else:
                self._readers[length] = Reader(*common, self._limit)
        return self._readers[length]

    @functools.cached_property
    def _job_start(self) -> Ids:
        prompts = [cast(Ids, example.ids) for example in self._workload.examples if example.ids]
        return prefilling.common_start(prompts) if len(prompts) > 1 else []
