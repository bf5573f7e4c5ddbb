"""Actor-critic (Bahdanau et al. 2017), with a critic that learns the sequence reward."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.search.scoring import forced_logits
from cpsbs_jax.targets.target import Target
from cpsbs_jax.training.batches import Rollouts
from cpsbs_jax.types import Decoder, PyTree


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """The critic is a second decoder, whose logits are Q(prefix, token): the reward to expect.

    Parameters and inputs are pairs, (actor's, critic's), so the critic can read the reference.
    Over the sampled prefixes, by their weights, the actor raises Σ_a p(a)·Q(prefix, a), and the
    critic lowers (Q(prefix, token taken) − reward)² + spread_penalty·Var_a Q(prefix, a). The
    penalty holds in the values of tokens that are seldom tried, and biases the critic; the actor's
    gradient is biased for as long as the critic is wrong. p is the rollouts' target, as for
    `MinimumRisk`.
    """

    actor: Decoder
    critic: Decoder
    temperature: float | None = None
    spread_penalty: float = 0.0
    target: Target | None = None

    def __call__(self, params: PyTree, batch: Rollouts) -> Array:
        return jax.vmap(self._one, (None, 0))(params, batch).mean()

    def _one(self, params: PyTree, batch: Rollouts) -> Array:
        repeats, _, steps = batch.tokens.shape
        tokens = batch.tokens.reshape(-1, steps)
        logits = forced_logits(self.actor, params[0], batch.inputs[0], tokens)
        values = forced_logits(self.critic, params[1], batch.inputs[1], tokens)
        target = batch.target_or(self.target, self.temperature)

        def chances(logits: Array, tokens: Array, place: Array) -> Array:
            logits = target.processed(logits, tokens, place, batch.context)
            return jnp.exp(target.log_probs(jnp.where(jnp.isneginf(logits).all(), 0, logits))[0])

        probs = jax.vmap(jax.vmap(chances, (0, None, 0)), (0, 0, None))(
            logits, tokens, jnp.arange(steps)
        )
        expected = (probs * lax.stop_gradient(values)).sum(axis=-1)
        taken = jnp.take_along_axis(values, tokens[..., None], axis=-1)[..., 0]
        error = (taken - batch.reward.reshape(-1, 1)) ** 2 + self.spread_penalty * values.var(
            axis=-1
        )
        # The actor's term is zero in value, so that the loss shows how good the critic is.
        terms = error - (expected - lax.stop_gradient(expected))
        counted = jnp.arange(steps) < batch.length.reshape(-1, 1)
        weight = lax.stop_gradient(jnp.exp(batch.log_weight)).reshape(-1, 1) / repeats
        return jnp.where(counted, weight * terms, 0).sum()
