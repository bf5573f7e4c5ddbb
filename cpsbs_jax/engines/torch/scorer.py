"""Scores pairs with a PyTorch model, in one teacher-forced pass."""

import functools
from collections.abc import Iterator, Sequence
from typing import cast

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax.padding import padded_length
from cpsbs_jax.engines.model import Encoded, Pair
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.target import context_size, contexts, plain_target
from cpsbs_jax.engines.torch.driver import to_jax
from cpsbs_jax.engines.torch.model import TorchModel
from cpsbs_jax.engines.torch.prefixes import evaluating
from cpsbs_jax.search.scoring import token_log_probs
from cpsbs_jax.targets.target import Target

_TOKENS_IN_BATCH = 1024
# Logits go to JAX in pieces of this many rows, so that one program serves every length.
_ROWS = 16


class TorchScorer:
    def __init__(self, model: TorchModel, pairs: Sequence[Pair], options: TargetOptions):
        self._model, self._pairs, self._options = model, pairs, options
        self._target = plain_target(options, model.eos_ids, model.vocabulary)
        allowed = model.allowed_bytes(options.memory_gb)
        self._room = allowed - model.resident_bytes
        length = max(map(self._length, range(len(pairs))), default=1)
        size = min(options.batch_size or 1, len(pairs))
        needed = model.resident_bytes + size * self._bytes(length)
        memory.require(needed, allowed, f"scoring {length} tokens", "lower batch_size")

    def score(self, members: Sequence[int]) -> dict[int, tuple[float, float]]:
        scores = {i: (0.0, 0.0) for i in members if not self._pairs[i][1]}
        with evaluating(self._model.module):
            for group in self._batches([i for i in members if i not in scores]):
                pairs = [self._pairs[i] for i in group]
                for i, logits in zip(group, self._logits(pairs), strict=True):
                    scores[i] = self._total(logits, *self._pairs[i])
        return scores

    def _length(self, i: int) -> int:
        return sum(map(len, self._pairs[i]))

    def _bytes(self, length: int) -> float:
        return self._model.reading_bytes(length) + 8 * length * self._model.vocabulary

    def _batches(self, members: list[int]) -> Iterator[list[int]]:
        """Longest first, so that a batch's first pair sets its size."""
        queue = sorted(members, key=self._length, reverse=True)
        while queue:
            length = self._length(queue[0])
            fits = min(_TOKENS_IN_BATCH // length, int(self._room // self._bytes(length)))
            size = 1 if self._model.reads_audio else self._options.batch_size or max(fits, 1)
            yield queue[:size]
            queue = queue[size:]

    def _logits(self, pairs: list[Pair]) -> list[Tensor]:
        """The logits [T, V] before each pair's target. Padding on the right changes none."""
        model = self._model
        if model.continues_prompt:
            prompts = [cast(list[int], source) for source, _ in pairs]
        else:
            arguments = model.batch_inputs([source for source, _ in pairs])
            prompts = arguments["decoder_input_ids"].tolist()
        ids, mask = model.pad([p + pair[1][:-1] for p, pair in zip(prompts, pairs, strict=True)])
        if model.continues_prompt:
            arguments = {"input_ids": ids}
            optional = {"attention_mask": mask}
            arguments |= {name: value for name, value in optional.items() if model.takes(name)}
        else:
            arguments["decoder_input_ids"] = ids
        if model.takes("logits_to_keep"):
            arguments["logits_to_keep"] = ids.shape[1] - min(map(len, prompts)) + 1
        logits = model.module(**arguments, use_cache=False, return_dict=True).logits
        skipped = ids.shape[1] - logits.shape[1]
        return [
            own[len(prompt) - 1 - skipped :][: len(pair[1])]
            for own, prompt, pair in zip(logits, prompts, pairs, strict=True)
        ]

    def _total(self, logits: Tensor, source: Encoded, tokens: list[int]) -> tuple[float, float]:
        terms, context = [], None
        if self._target.reads_context:
            context = contexts(self._model, [source], context_size(self._model, [source]))[0]
        padded = np.pad(np.array(tokens, np.int32), (0, padded_length(len(tokens)) - len(tokens)))
        for start in range(0, len(tokens), _ROWS):
            rows = np.minimum(start + np.arange(_ROWS), len(tokens) - 1)
            piece = to_jax(logits[torch.as_tensor(rows)].float())
            terms.append(np.asarray(_log_probs(self._target, piece, padded, rows, context)))
        own, model = np.concatenate(terms)[: len(tokens)].sum(axis=0, dtype=np.float64)
        return float(own), float(model)


@jax.jit
def _log_probs(
    target: Target, logits: Array, tokens: Array, places: Array, context: Array | None
) -> Array:
    of_token = functools.partial(token_log_probs, target)
    return jax.vmap(of_token, (0, None, 0, None))(logits, tokens, places, context)
