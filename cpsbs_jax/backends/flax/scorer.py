"""Scores pairs in batches of a few fixed shapes, on all devices."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from jax import Array

from cpsbs_jax.backends import memory, programs
from cpsbs_jax.backends.flax.padding import pad, padded_length
from cpsbs_jax.backends.model import Pair
from cpsbs_jax.backends.target import plain_target
from cpsbs_jax.options import ScoreOptions
from cpsbs_jax.search import sharding
from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.search.sharding import BY_INPUT, EVERYWHERE
from cpsbs_jax.types import Decoder

if TYPE_CHECKING:
    from cpsbs_jax.backends.flax.model import FlaxModel

_MOST_PAIRS = 128
_TOKENS_PER_DEVICE = 256


class FlaxScorer:
    def __init__(self, model: "FlaxModel", pairs: Sequence[Pair], options: ScoreOptions):
        self._model, self._pairs, self._options = model, pairs, options
        length = max(map(self._length, range(len(pairs))), default=1)
        # A target attends to the prompt and to itself.
        one_pair = 2 * model.attention_bytes(length) + 16 * length * model.vocabulary
        needed = model.resident_bytes + one_pair * self._batch(length) / jax.device_count()
        allowed = memory.limit(options.memory_gb)
        memory.require(needed, allowed, f"scoring {length} tokens", "lower batch_size")
        self._common = sharding.place((model.params, plain_target(options)), EVERYWHERE)

    def score(self, members: Sequence[int]) -> dict[int, tuple[float, float]]:
        programs.make_room()
        scores: dict[int, tuple[float, float]] = {}
        for length in sorted(set(map(self._length, members))):
            alike, size = [i for i in members if self._length(i) == length], self._batch(length)
            for at in range(0, len(alike), size):
                group = alike[at : at + size]
                pairs = [self._pairs[i] for i in group + group[-1:] * (size - len(group))]
                batch = sharding.place(
                    [pad(side, length) for side in zip(*pairs, strict=True)], BY_INPUT
                )
                own, model = sharding.collect(_log_probs(self._model.decoder, self._common, batch))
                scores |= {i: (float(own[n, 0]), float(model[n, 0])) for n, i in enumerate(group)}
        return scores

    def _length(self, i: int) -> int:
        return padded_length(max(map(len, self._pairs[i])))

    def _batch(self, length: int) -> int:
        devices = jax.device_count()
        wanted = self._options.batch_size or devices * max(_TOKENS_PER_DEVICE // length, 1)
        return devices * math.ceil(min(wanted, _MOST_PAIRS, max(len(self._pairs), 1)) / devices)


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(decoder: Decoder, common: tuple, batch: list) -> tuple[Array, Array]:
    def on_device(common: tuple, batch: list) -> tuple[Array, Array]:
        (params, target), (prompts, (tokens, length)) = common, batch
        return sequence_log_probs(
            decoder, params, prompts, tokens[:, None], length[:, None], target
        )

    return sharding.on_each_device(on_device, (EVERYWHERE, BY_INPUT), BY_INPUT)(common, batch)
