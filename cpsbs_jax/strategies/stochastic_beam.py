"""Stochastic beam search (Kool, van Hoof and Welling 2019)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import finite_or_zero, largest, uniform
from cpsbs_jax.strategies.candidates import choose, pick, possible
from cpsbs_jax.types import Choice, Hypotheses, Strategy


class _Gumbels(NamedTuple):
    scores: Array  # [K]: perturbed log-probabilities
    threshold: Array  # κ: the largest score dropped at any step


class StochasticBeam(Strategy):
    """Sequential sampling without replacement, as the top k of Gumbel-perturbed log p.

    The weight is p(y) / (1 − exp(−exp(log p(y) − κ))).
    """

    def init(self, key: Array) -> _Gumbels:
        # The root's Gumbel must be drawn: fixing it at 0 keeps the sample and biases the weights.
        return _Gumbels(jnp.full(self.k, _gumbel(key, ())), jnp.float32(-jnp.inf))

    def select(
        self, key: Array, state: _Gumbels, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, _Gumbels]:
        perturbed = hypotheses.log_prob[:, None] + log_probs + _gumbel(key, log_probs.shape)
        # The truncation keeps the order of siblings, so only each parent's best k+1 need it.
        best, token = jax.vmap(lambda row: largest(row, self.k + 1))(perturbed)
        gap = best - finite_or_zero(best[:, :1])
        # −log(e^−G_parent − e^−max + e^−g), without forming any of the three.
        truncated = -jnp.logaddexp(-state.scores[:, None], jnp.log(-jnp.expm1(gap)) - best)
        scores, place = largest(truncated.ravel(), self.k + 1)
        index = place // (self.k + 1) * log_probs.shape[1] + token.ravel()[place]
        # After a dead end, a slot could go to a score below one that was dropped before.
        index = possible(jnp.where(scores >= state.threshold, scores, -jnp.inf), index)[: self.k]
        threshold = jnp.maximum(state.threshold, scores[-1])
        log_prob = pick(hypotheses.log_prob, log_probs, index)
        excess = log_prob - threshold
        log_inclusion = jnp.where(excess < -20, excess, jnp.log(-jnp.expm1(-jnp.exp(excess))))
        return choose(index, log_probs, log_prob - log_inclusion), _Gumbels(scores[:-1], threshold)


def _gumbel(key: Array, shape: tuple[int, ...]) -> Array:
    """Gumbel noise whose upper tail, where unlikely tokens win, comes from the fine uniforms."""
    return -jnp.log(-jnp.log1p(-uniform(key, shape)))
