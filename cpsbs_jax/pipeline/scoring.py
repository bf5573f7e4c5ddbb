"""From sources and targets to their log-probabilities."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from cpsbs_jax.pipeline import memory
from cpsbs_jax.pipeline.model import Model, pad, padded_length
from cpsbs_jax.pipeline.options import ScoreOptions
from cpsbs_jax.pipeline.records import Score
from cpsbs_jax.search import sharding
from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.search.sharding import BY_INPUT, EVERYWHERE
from cpsbs_jax.text.lines import check_segment
from cpsbs_jax.types import Decoder

_WINDOW = 128
_TOKENS_PER_DEVICE = 256


class Scoring:
    """A checked job over pairs of ids. A pair with no source ids is blank."""

    records_per_input = 1

    def __init__(
        self, model: Model, pairs: Sequence[tuple[list[int], list[int]]], options: ScoreOptions
    ):
        self._model, self._pairs, self._options = model, pairs, options
        for line, (source, target) in enumerate(pairs, 1):
            model.check_room(line, len(source), len(target))
        length = max(map(self._length, range(len(pairs))), default=1)
        needed = memory.reading_bytes(model, length)
        needed += 16 * self._batch(length) / jax.device_count() * length * model.decoder.vocabulary
        memory.require(needed, options, f"scoring {length} tokens", "lower batch_size")
        self._common = sharding.place((model.params, model.target(options)), EVERYWHERE)

    @classmethod
    def of_text(
        cls,
        model: Model,
        sources: Sequence[str],
        targets: Sequence[str],
        options: ScoreOptions,
        end_token: bool = True,
    ) -> "Scoring":
        if isinstance(targets, str) or len(sources) != len(targets):
            raise ValueError(f"expected a list of {len(sources)} targets, one for each source")
        for line, target in enumerate(targets, 1):
            check_segment(target, f"target {line}")
        encoded = (model.encode_target(target, end_token) for target in targets)
        return cls(model, list(zip(model.encode_sources(sources), encoded, strict=True)), options)

    def __call__(self, skip: int = 0) -> Iterator[list[Score]]:
        for start in range(skip - skip % _WINDOW, len(self._pairs), _WINDOW):
            window = range(start, min(start + _WINDOW, len(self._pairs)))
            filled = [i for i in window if self._pairs[i][0]]
            scores: dict[int, Score] = {}
            for length in sorted(set(map(self._length, filled))):
                alike, size = [i for i in filled if self._length(i) == length], self._batch(length)
                for at in range(0, len(alike), size):
                    scores |= self._score(alike[at : at + size], size, length)
            for i in range(max(start, skip), window.stop):
                yield [scores.get(i) or Score(i + 1, [], None, None)]

    def _length(self, i: int) -> int:
        return padded_length(max(map(len, self._pairs[i])))

    def _batch(self, length: int) -> int:
        devices = jax.device_count()
        wanted = self._options.batch_size or devices * max(_TOKENS_PER_DEVICE // length, 1)
        return devices * math.ceil(min(wanted, _WINDOW, max(len(self._pairs), 1)) / devices)

    def _score(self, members: list[int], size: int, length: int) -> dict[int, Score]:
        pairs = [self._pairs[i] for i in members + members[-1:] * (size - len(members))]
        batch = tuple(pad(side, length) for side in zip(*pairs, strict=True))
        found = _log_probs(self._model.decoder, self._common, sharding.place(batch, BY_INPUT))
        scores = {}
        for i, (own,), (model,) in zip(members, *sharding.collect(found), strict=False):
            if np.isnan(model):
                raise FloatingPointError(f"line {i + 1}: the model gave NaN or infinite logits")
            scores[i] = Score(i + 1, self._pairs[i][1], float(own), float(model))
        return scores


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(decoder: Decoder, common: Any, batch: Any) -> Any:
    def on_device(common: Any, batch: Any) -> Any:
        (params, target), (prompts, (tokens, length)) = common, batch
        return sequence_log_probs(
            decoder, params, prompts, tokens[:, None], length[:, None], target
        )

    return sharding.on_each_device(on_device, (EVERYWHERE, BY_INPUT), BY_INPUT)(common, batch)
