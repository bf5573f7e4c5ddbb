"""Plans a Flax model's batches, and sends each unit to the flight for its prompt's length."""

import functools
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from cpsbs_jax.common.hardware import rooms, tuning
from cpsbs_jax.common.history import split_histories
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.batched import BatchedSampler
from cpsbs_jax.engines.flax import prefilling
from cpsbs_jax.engines.flax.devices import EVERYWHERE
from cpsbs_jax.engines.flax.flight import Flight, Unit
from cpsbs_jax.engines.flax.model import FlaxModel
from cpsbs_jax.engines.flax.padding import few_lengths
from cpsbs_jax.engines.flax.prefilling import Ids, PieceReader, Reader
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.memory import Batch, Costs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.search.cache.base import Stepper
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.search.steps import PerToken, Rules
from cpsbs_jax.types import Beams, Strategy


class FlaxSampler(BatchedSampler):
    def __init__(
        self, inputs: Inputs, strategy: Strategy, runs: int, per_token: PerToken | None = None
    ):
        self._readers: dict[int, Reader] = {}
        self.use_model(cast(FlaxModel, inputs.model))
        self._devices, self._prompts = self.model.devices, cast(Sequence[Ids], inputs.encoded)
        self.teams, self.batches_in_window = self._devices.teams, tuning().batches_in_window
        self._lengths = few_lengths([len(ids) for ids in inputs.encoded])
        self._allowed = memory.limit(inputs.options.memory_gb)
        super().__init__(inputs, strategy, runs, per_token)

    def use_model(self, model: FlaxModel) -> None:
        """For training, where only the parameters change."""
        self.model = model
        self._readers.clear()

    def _plan(self, k: int, runs: int, lengths: list[int]) -> Batch:
        costs = self._costs(k, max(self._lengths))
        return memory.plan_batch(costs, self._allowed, self.options, k, runs, lengths, self.teams)

    def _costs(self, k: int, length: int) -> Costs:
        """What one device needs, for runs of k on prompts that are padded to `length`."""
        model, shards, limit = self.model, self._devices.shards, self.options.max_new_tokens
        shared, cache, logits = model.shapes(length, limit)
        histories, state = split_histories(cache)
        prompt = size_in_bytes(shared) / shards
        # One layer stands twice while the room grows. A token also has its id and its path.
        largest = max(map(size_in_bytes, histories), default=0)
        token = (size_in_bytes(histories) + largest) / limit / shards + 16
        row = 2 * size_in_bytes((state, logits)) + token
        # Prompts that are being read stand twice, beside the two starts that are kept.
        fixed = model.resident_bytes + model.attention_bytes(length) + 3 * prompt
        selection = memory.selection_bytes(k, logits.size)
        if tuning().piecewise:
            fixed += selection
        else:  # All rows select at once, and all attend at once.
            row += selection / k + model.score_bytes * length
            token += model.score_bytes
        weights = size_in_bytes(model.params) / shards
        first_room, most_rows = rooms(limit)[0], tuning().rows
        return Costs(fixed, 1.5 * prompt, row, token, first_room, most_rows, weights, shards)

    def _decode(
        self, rules: Rules, requests: Sequence[Request], stream: int
    ) -> Iterator[tuple[Request, Beams]]:
        rules.check()
        rules = rules.replace(target=self._devices.place(rules.target, EVERYWHERE))
        stepper, batch = Stepper(self.model.decoder, self.model.placed_params, rules), self.batch
        seeds = np.uint32(self.options.seed), np.int32(stream)
        for length, units in self._by_length(requests).items():
            costs, rows = self._costs(rules.strategy.k, length), batch.runs * rules.strategy.k
            lanes_by_room = {
                room: min(max(costs.units_that_fit(self._allowed, rows, room), 1), batch.units)
                for room in rooms(rules.max_steps)
            }
            reader = self._reader(length)
            flight = Flight(stepper, self._devices, reader, lanes_by_room, batch.runs, seeds)
            yield from flight.run(units)

    def _by_length(self, requests: Sequence[Request]) -> dict[int, list[Unit]]:
        """The units for each padded length, in the order in which they are to start."""
        units = [Unit(request, self._prompts[request.line - 1]) for request in requests]
        if prefilling.reads_in_pieces(self.model.decoder):
            units.sort(key=lambda unit: list(unit.prompt))  # those that begin alike come together
        else:
            units.sort(key=lambda unit: -len(unit.prompt))  # a long source has a long output
        groups: dict[int, list[Unit]] = {}
        for unit in units:
            length = min(size for size in self._lengths if size >= len(unit.prompt))
            groups.setdefault(length, []).append(unit)
        return groups

    def _reader(self, length: int) -> Reader:
        if length not in self._readers:
            common = self.model.decoder, self.model.placed_params, self._devices, length
            if prefilling.reads_in_pieces(self.model.decoder):
                self._readers[length] = PieceReader(*common, self._job_start)
            else:
                self._readers[length] = Reader(*common, self.options.max_new_tokens)
        self._readers[length].restart()
        return self._readers[length]

    @functools.cached_property
    def _job_start(self) -> Ids:
        prompts = [ids for ids in self._prompts if ids]
        return prefilling.common_start(prompts) if len(prompts) > 1 else []
