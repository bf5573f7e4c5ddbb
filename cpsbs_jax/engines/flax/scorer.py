"""Scores pairs in batches of a few fixed shapes, on all devices."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from cpsbs_jax.engines.batched import refuse_server_settings
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices, collect
from cpsbs_jax.engines.flax.forcing import Forcing, Lengths
from cpsbs_jax.engines.flax.group_scorer import GroupScorer
from cpsbs_jax.engines.flax.network import Network
from cpsbs_jax.engines.flax.padding import CHEAP, pad, padded_length
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Pair
from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.types import Decoder

_MOST_PAIRS = 128
_TOKENS_PER_TEAM = 256
_MANY_PAIRS = 256  # with so many, padding costs more than compiling for several lengths


class FlaxScorer:
    def __init__(
        self, model: Model, network: Network, distribution: Distribution, resources: Resources
    ):
        refuse_server_settings(resources)
        self._decoder, self._devices = network.decoder, network.devices
        self._batch_size, self._most_pairs = resources.batch_size, 1
        self._forcing = Forcing(model, network, distribution, resources)
        self._in_groups = GroupScorer(network, self._forcing, resources.batch_size)

    def expect(self, pairs: Sequence[Pair]) -> None:
        # It never shrinks, so a call like an earlier one compiles nothing.
        self._most_pairs = max(self._most_pairs, len(pairs))
        for lengths in set(map(self._lengths, pairs)):
            in_team = self._batch(lengths) / self._devices.teams
            self._forcing.require(in_team, lengths, "lower batch_size")

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        self.expect(pairs)
        scores, padded_to = np.zeros((len(pairs), 2)), list(map(self._lengths, pairs))
        for lengths in sorted(set(padded_to)):
            alike = [place for place, each in enumerate(padded_to) if each == lengths]
            size = self._batch(lengths)
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                batch = [pairs[place] for place in group + group[-1:] * (size - len(group))]
                scores[group] = self._score_batch(batch, lengths)[: len(group)]
        return scores

    def _score_batch(self, pairs: list[Pair], lengths: Lengths) -> np.ndarray:
        sources, targets = zip(*pairs, strict=True)
        context = self._forcing.contexts(sources, lengths.source)
        sides = pad(sources, lengths.source), pad(targets, lengths.target)
        batch = self._devices.place([*sides, context], BY_TEAM)
        return np.hstack(
            collect(_log_probs(self._decoder, self._devices, self._forcing.common, batch))
        )

    def log_probs(self, pairs: Sequence[Pair]) -> np.ndarray:
        return self._in_groups.log_probs(pairs)

    def _lengths(self, pair: Pair) -> Lengths:
        """Short sides share a length, which saves compiling. A long one keeps its own."""
        if self._most_pairs >= _MANY_PAIRS:
            source, target = map(len, pair)
            return Lengths(padded_length(source, 16), padded_length(target, 8))
        source, target = (padded_length(len(side)) for side in pair)
        least = min(max(source, target), CHEAP)
        return Lengths(max(source, least), max(target, least))

    def _batch(self, lengths: Lengths) -> int:
        teams = self._devices.teams
        wanted = self._batch_size or teams * max(_TOKENS_PER_TEAM // max(lengths), 1)
        return teams * math.ceil(min(wanted, _MOST_PAIRS, self._most_pairs) / teams)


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
