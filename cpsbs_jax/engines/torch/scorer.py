"""Scores pairs with a PyTorch model, in one teacher-forced pass."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from cpsbs_jax.engines import memory
from cpsbs_jax.engines.batched import refuse_server_settings
from cpsbs_jax.engines.flax.padding import padded_length
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Encoded, Pair
from cpsbs_jax.engines.target import context_size, contexts, plain_target
from cpsbs_jax.engines.torch.driver import to_jax
from cpsbs_jax.engines.torch.network import Network
from cpsbs_jax.engines.torch.prefixes import evaluating
from cpsbs_jax.search.scoring import target_log_prob, token_log_probs
from cpsbs_jax.targets.target import Target

_TOKENS_IN_BATCH = 1024
# Logits go to JAX in pieces of this many rows, so that one program serves every length.
_ROWS = 16
PerToken = Callable[[Target, Array, Array, Array, Array | None], Array]


class TorchScorer:
    def __init__(
        self, model: Model, network: Network, distribution: Distribution, resources: Resources
    ):
        refuse_server_settings(resources)
        self._model, self._network, self._batch_size = model, network, resources.batch_size
        self._target = plain_target(distribution, model.eos_ids, model.vocabulary)
        self._allowed = network.allowed_bytes(resources.memory_gb)

    def expect(self, pairs: Sequence[Pair]) -> None:
        length, size = max(map(_length, pairs), default=1), min(self._batch_size or 1, len(pairs))
        needed = self._network.resident_bytes + size * self._bytes(length)
        memory.require(needed, self._allowed, f"scoring {length} tokens", "lower batch_size")

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        return self._sums(token_log_probs, pairs, np.zeros((len(pairs), 2)))

    def log_probs(self, pairs: Sequence[Pair]) -> np.ndarray:
        return self._sums(target_log_prob, pairs, np.zeros((len(pairs), 1)))[:, 0]

    def _sums(self, per_token: PerToken, pairs: Sequence[Pair], scores: np.ndarray) -> np.ndarray:
        """Fills `scores` with each target's sum over its tokens."""
        self.expect(pairs)
        with evaluating(self._network.module):
            for group in self._batches(pairs):
                batch = [pairs[place] for place in group]
                for place, logits in zip(group, self._logits(batch), strict=True):
                    scores[place] = self._total(per_token, logits, *pairs[place])
        return scores

    def _bytes(self, length: int) -> float:
        return self._network.reading_bytes(length) + 8 * length * self._model.vocabulary

    def _batches(self, pairs: Sequence[Pair]) -> Iterator[list[int]]:
        """The places of those with a target, longest first: the first sets a batch's size."""
        queue = [place for place, (_, target) in enumerate(pairs) if target]
        queue.sort(key=lambda place: -_length(pairs[place]))
        room = self._allowed - self._network.resident_bytes
        while queue:
            length = _length(pairs[queue[0]])
            fits = min(_TOKENS_IN_BATCH // length, int(room // self._bytes(length)))
            size = 1 if self._model.reads_audio else self._batch_size or max(fits, 1)
            yield queue[:size]
            queue = queue[size:]

    def _logits(self, pairs: list[Pair]) -> list[Tensor]:
        """The logits [T, V] before each pair's target. Padding on the right changes none."""
        network = self._network
        if network.continues_prompt:
            prompts = [cast(list[int], source) for source, _ in pairs]
        else:
            arguments = network.batch_inputs([source for source, _ in pairs])
            prompts = arguments["decoder_input_ids"].tolist()
        ids, mask = network.pad([p + pair[1][:-1] for p, pair in zip(prompts, pairs, strict=True)])
        if network.continues_prompt:
            arguments = {"input_ids": ids}
            optional = {"attention_mask": mask}
            arguments |= {name: value for name, value in optional.items() if network.takes(name)}
        else:
            arguments["decoder_input_ids"] = ids
        if network.takes("logits_to_keep"):
            arguments["logits_to_keep"] = ids.shape[1] - min(map(len, prompts)) + 1
        logits = network.module(**arguments, use_cache=False, return_dict=True).logits
        skipped = ids.shape[1] - logits.shape[1]
        return [
            row[len(prompt) - 1 - skipped :][: len(pair[1])]
            for row, prompt, pair in zip(logits, prompts, pairs, strict=True)
        ]

    def _total(
        self, per_token: PerToken, logits: Tensor, source: Encoded, tokens: list[int]
    ) -> np.ndarray:
        terms, context = [], None
        if self._target.reads_context:
            context = contexts(self._model, [source], context_size(self._model, source))[0]
        padded = np.pad(np.array(tokens, np.int32), (0, padded_length(len(tokens)) - len(tokens)))
        for start in range(0, len(tokens), _ROWS):
            rows = np.minimum(start + np.arange(_ROWS), len(tokens) - 1)
            piece = to_jax(logits[torch.as_tensor(rows)].float())
            log_probs = _log_probs(per_token, self._target, piece, padded, rows, context)
            terms.append(np.asarray(log_probs))
        return np.concatenate(terms)[: len(tokens)].sum(axis=0, dtype=np.float64)


def _length(pair: Pair) -> int:
    return sum(map(len, pair))


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(
    per_token: PerToken,
    target: Target,
    logits: Array,
    tokens: Array,
    places: Array,
    context: Array | None,
) -> Array:
    of_token = functools.partial(per_token, target)
    return jax.vmap(of_token, (0, None, 0, None))(logits, tokens, places, context)
