"""Beam search under a corrected score, with pruning."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from cpsbs_jax.common.arrays import largest, nucleus_floor
from cpsbs_jax.strategies.candidates import choose, flatten, possible
from cpsbs_jax.types import Choice, Hypotheses, Strategy

# (hypotheses, log_probs [K, V]) -> a guess [K, V] at the score that each child has yet to gain
FutureCost = Callable[[Hypotheses, Array], Array]


class ScoredBeam(Strategy):
    """Ranks by log p / lp(|y|) + β·Σ_i log min(attention_i, 1) + log P(|y|).

    lp is |y|^length_penalty, times ((5 + |y|)/6)^wu_length_penalty (Wu et al. 2016). `decode` takes
    log P(length) for the lengths 0 to T as `given` [B, R, T+1] (Eriguchi et al. 2016).

    These scores can rise as a sequence grows, so the search runs until every slot has finished,
    and never gives up its best finished hypothesis for a prefix that only looks better.
    `future_cost` and `sibling_penalty` (Li et al. 2016) steer the choice, and are in no result.
    """

    length_penalty: Array | float = 0.0
    wu_length_penalty: Array | float = 0.0
    coverage_penalty: Array | float | None = None
    future_cost: FutureCost | None = struct.field(pytree_node=False, default=None)
    sibling_penalty: Array | float = 0.0
    prune_threshold: Array | float = jnp.inf
    prune_mass: Array | float | None = None

    weighted = False

    def init(self, key: Array, length_log_probs: Array | None = None) -> Array | None:
        return length_log_probs

    def select(
        self, key: Array, state: Array | None, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, Array | None]:
        finished, vocabulary = hypotheses.finished, log_probs.shape[1]
        log_prob = flatten(hypotheses.log_prob, log_probs).reshape(log_probs.shape)
        scores = self._scores(log_prob, hypotheses, state)
        guided = scores
        if self.future_cost is not None:
            over = hypotheses.ends | finished[:, None]
            guided += jnp.where(over, 0, self.future_cost(hypotheses, log_probs))
        if self.prune_mass is not None:
            mass = jnp.exp(log_prob - log_prob.max())
            kept = (mass >= nucleus_floor(mass.ravel(), self.prune_mass)) | finished[:, None]
            guided = jnp.where(kept, guided, -jnp.inf)
        best, token = jax.vmap(lambda row: largest(row, self.k))(guided)
        best = jnp.where(
            best > -jnp.inf, best - self.sibling_penalty * jnp.arange(self.k), -jnp.inf
        )
        best = jnp.where(best >= best.max() - self.prune_threshold, best, -jnp.inf)
        champion = jnp.argmax(jnp.where(finished, hypotheses.score, -jnp.inf))
        best = best.at[champion, 0].set(jnp.where(finished.any(), jnp.inf, best[champion, 0]))
        best, place = largest(best.ravel(), self.k)
        index = possible(best, place // self.k * vocabulary + token.ravel()[place])
        return choose(index, log_probs)._replace(score=scores.ravel()[index]), state

    def _scores(self, log_prob: Array, beam: Hypotheses, length_log_probs: Array | None) -> Array:
        length = beam.step + 1
        scores = (
            log_prob / length**self.length_penalty / ((5 + length) / 6) ** self.wu_length_penalty
        )
        if self.coverage_penalty is not None:
            if beam.log_coverage is None:
                raise ValueError("a coverage penalty needs a model with cross-attention")
            scores += self.coverage_penalty * beam.log_coverage[:, None]
        if length_log_probs is not None:
            # An open prefix is credited with the best length that it can still reach.
            reachable = lax.cummax(jnp.append(length_log_probs, -jnp.inf), reverse=True)
            scores += jnp.where(beam.ends, length_log_probs[length], reachable[length + 1])
        scores = jnp.where(beam.finished[:, None], beam.score[:, None], scores)
        return jnp.where(log_prob > -jnp.inf, scores, -jnp.inf)
