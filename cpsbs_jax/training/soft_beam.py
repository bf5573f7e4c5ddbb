"""Continuous beam search (Goyal et al. 2017): a beam search that can be differentiated."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.training.batches import Pairs
from cpsbs_jax.types import Decoder, PyTree

# Stands for log 0, which a soft choice would multiply by 0.
_NEVER = -1e4


class TakesEmbeddings(Decoder, Protocol):
    def embedding(self, params: PyTree) -> Array: ...

    def step_embedded(
        self, params: PyTree, shared: PyTree, cache: PyTree, embedded: Array, t: Array
    ) -> tuple[PyTree, Array]: ...


class _Beam(NamedTuple):
    cache: PyTree  # [K, ...]
    logits: Array  # [K, V]
    score: Array  # [K]
    open: Array  # [K]: the share of the hypothesis that has not ended
    ended: Array  # [K]: the share that has; 1 − open would round
    cost: Array  # [K]


@dataclasses.dataclass(frozen=True)
class SoftBeam:
    """The Hamming distance from the reference of the best result of a soft beam search.

    Slot i takes the candidates in proportion to exp(−(score − i-th best score)²/temperature), and
    their tokens' embeddings and their caches are mixed in those shares. As the temperature falls
    this becomes beam search over the T steps of the batch. The decoder needs `embedding(params)`,
    `step_embedded(params, shared, cache, embedded, t)`, and a cache of floats.
    """

    decoder: TakesEmbeddings
    k: int = 4
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not hasattr(self.decoder, "step_embedded"):
            raise ValueError("a soft beam needs a decoder with embedding and step_embedded")

    def __call__(self, params: PyTree, batch: Pairs) -> Array:
        return jax.vmap(self._one, (None, 0, 0, 0))(params, *batch).mean()

    def _one(self, params: PyTree, inputs: PyTree, reference: Array, length: Array) -> Array:
        shared, cache, logits = self.decoder.prefill(params, inputs, reference.size)
        if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(cache)):
            raise ValueError("a soft beam mixes caches, so they can hold only floats")
        # The symbol after the vocabulary is the one child of a hypothesis that has ended.
        symbols = jnp.arange(logits.size + 1)
        ends = jnp.isin(symbols, jnp.array([*self.decoder.eos_ids, logits.size]))
        wanted = jnp.where(jnp.arange(reference.size) < length, reference, logits.size)

        def step(beam: _Beam, t: Array) -> tuple[_Beam, None]:
            log_probs = jnp.maximum(jax.nn.log_softmax(beam.logits.astype(jnp.float32)), _NEVER)
            children = jnp.column_stack([log_probs + _log(beam.open)[:, None], _log(beam.ended)])
            scores = (beam.score[:, None] + children).ravel()
            best = lax.top_k(scores, self.k)[0]
            shares = jax.nn.softmax(-((scores - best[:, None]) ** 2) / self.temperature)
            by_parent = shares.reshape(self.k, self.k, -1)
            parents, tokens = by_parent.sum(axis=2), by_parent.sum(axis=1)
            cache, logits = jax.vmap(self.decoder.step_embedded, (None, None, 0, 0, None))(
                params,
                shared,
                jax.tree.map(lambda leaf: _mix(parents, leaf), beam.cache),
                _mix(tokens[:, :-1], self.decoder.embedding(params)),
                t,
            )
            cost = _mix(parents, beam.cost) + _mix(tokens, symbols != wanted[t])
            figures = _mix(shares, scores), _mix(tokens, ~ends), _mix(tokens, ends), cost
            return _Beam(cache, logits, *figures), None

        first = jax.tree.map(lambda leaf: jnp.stack([leaf] * self.k), (cache, logits))
        zero = jnp.zeros(self.k, jnp.float32)
        beam = _Beam(first[0], first[1], zero.at[1:].set(_NEVER), zero + 1, zero, zero)
        beam = lax.scan(jax.checkpoint(step), beam, jnp.arange(reference.size))[0]
        return _mix(jax.nn.softmax(beam.score / self.temperature), beam.cost)


def _mix(shares: Array, values: Array) -> Array:
    return jnp.tensordot(shares, values, 1, precision="highest")


def _log(share: Array) -> Array:
    return jnp.where(share > 1e-18, jnp.log(jnp.maximum(share, 1e-18)), _NEVER)
