"""Scores pairs in batches of a few fixed shapes, on all devices."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax.devices import BY_TEAM, EVERYWHERE, Devices, collect
from cpsbs_jax.engines.flax.model import FlaxModel
from cpsbs_jax.engines.flax.padding import CHEAP, pad, padded_length
from cpsbs_jax.engines.model import Pair
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.target import contexts, plain_target
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.types import Decoder

_MOST_PAIRS = 128
_TOKENS_PER_TEAM = 256
_MANY_PAIRS = 256  # with so many, padding costs more than compiling for several lengths


class _Lengths(NamedTuple):
    """What a pair is padded to."""

    source: int
    target: int


class FlaxScorer:
    def __init__(self, model: FlaxModel, pairs: Sequence[Pair], options: TargetOptions):
        self._model, self._pairs, self._options = model, pairs, options
        self._devices, allowed = model.devices, memory.limit(options.memory_gb)
        for lengths in set(map(self._lengths, range(len(pairs)))):
            in_team = self._batch(lengths) / self._devices.teams
            needed = model.resident_bytes + in_team * self._pair_bytes(lengths)
            memory.require(needed, allowed, f"scoring {max(lengths)} tokens", "lower batch_size")
        target = plain_target(options, model.eos_ids, model.vocabulary)
        self._reads_context = target.reads_context
        self._common = model.placed_params, self._devices.place(target, EVERYWHERE)

    def score(self, members: Sequence[int]) -> dict[int, tuple[float, float]]:
        scores: dict[int, tuple[float, float]] = {}
        for lengths in sorted(set(map(self._lengths, members))):
            alike, size = [i for i in members if self._lengths(i) == lengths], self._batch(lengths)
            for at in range(0, len(alike), size):
                group = alike[at : at + size]
                pairs = [self._pairs[i] for i in group + group[-1:] * (size - len(group))]
                sides = list(map(pad, zip(*pairs, strict=True), lengths))
                context = None
                if self._reads_context:
                    context = contexts(self._model, [pair[0] for pair in pairs], lengths.source)
                batch = self._devices.place([*sides, context], BY_TEAM)
                found = _log_probs(self._model.decoder, self._devices, self._common, batch)
                own, model = collect(found)
                scores |= {i: (float(own[n, 0]), float(model[n, 0])) for n, i in enumerate(group)}
        return scores

    def _lengths(self, i: int) -> _Lengths:
        """Short sides share a length, which saves compiling. A long one keeps its own."""
        if len(self._pairs) >= _MANY_PAIRS:
            source, target = map(len, self._pairs[i])
            return _Lengths(padded_length(source, 16), padded_length(target, 8))
        source, target = (padded_length(len(side)) for side in self._pairs[i])
        least = min(max(source, target), CHEAP)
        return _Lengths(max(source, least), max(target, least))

    def _pair_bytes(self, lengths: _Lengths) -> float:
        model = self._model
        keys = size_in_bytes(model.shapes(lengths.source, 1).shared) / model.shards
        # A target attends to the prompt and to itself.
        scores = 2 * model.attention_bytes(max(lengths))
        return keys + scores + 16 * lengths.target * model.vocabulary

    def _batch(self, lengths: _Lengths) -> int:
        teams = self._devices.teams
        wanted = self._options.batch_size or teams * max(_TOKENS_PER_TEAM // max(lengths), 1)
        return teams * math.ceil(min(wanted, _MOST_PAIRS, max(len(self._pairs), 1)) / teams)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probs(
    decoder: Decoder, devices: Devices, common: tuple, batch: list
) -> tuple[Array, Array]:
    def in_team(common: tuple, batch: list) -> tuple[Array, Array]:
        (params, target), (prompts, (tokens, length), context) = common, batch
        return sequence_log_probs(
            decoder, params, prompts, tokens[:, None], length[:, None], target, context
        )

    return devices.in_each_team(in_team, common, batch)
