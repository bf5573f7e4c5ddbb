"""Minimum risk, or REINFORCE, on the weighted set of any sampler."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.targets.target import Target
from cpsbs_jax.training.batches import Rollouts
from cpsbs_jax.types import Decoder, PyTree

BASELINES = ("other_repeats", "none", "own_set_biased")


@dataclasses.dataclass(frozen=True)
class MinimumRisk:
    """The value is −Σ w·r, and its gradient −Σ w·(r − b)·∇log p(y), as means over the runs.

    That is unbiased for −∇E[r] whenever the baseline b is independent of the run. By default b
    is the mean reward of the input's other repeats. A set drawn without replacement has no part
    that is independent of the rest, so "own_set_biased", its own mean, is what its name says.

    p is the target that the rollouts were drawn from, with its truncations and processors.
    `Rollouts.of` notes it. For rollouts that you put together yourself, give `target`, or just
    `temperature`.
    """

    decoder: Decoder
    temperature: float | None = None
    baseline: str = "other_repeats"
    target: Target | None = None

    def __post_init__(self) -> None:
        if self.baseline not in BASELINES:
            raise ValueError(f"baseline must be one of {', '.join(BASELINES)}")

    def __call__(self, params: PyTree, batch: Rollouts) -> Array:
        log_prob = jax.vmap(self._log_probs, (None, 0))(params, batch)
        # Rounding can put a sampled token just outside a truncation. It then has no gradient.
        log_prob = jnp.where(jnp.isneginf(log_prob), 0, log_prob)
        # Zero in value, with the gradient of log p.
        score = log_prob - lax.stop_gradient(log_prob)
        gain = batch.reward + (batch.reward - self._baseline(batch)[..., None]) * score
        return -weighted_estimate(lax.stop_gradient(batch.log_weight), gain).mean()

    def _log_probs(self, params: PyTree, one: Rollouts) -> Array:
        """[R, K], for one input."""
        inputs, context = jax.tree.map(lambda leaf: leaf[None], (one.inputs, one.context))
        tokens, length = one.tokens.reshape(1, -1, one.tokens.shape[-1]), one.length.reshape(1, -1)
        target = one.target_or(self.target, self.temperature)
        found = sequence_log_probs(self.decoder, params, inputs, tokens, length, target, context)
        return found[0].reshape(one.length.shape)

    def _baseline(self, batch: Rollouts) -> Array:
        """b [B, R]."""
        own = weighted_estimate(batch.log_weight, batch.reward, normalized=True)
        own = jnp.where((batch.log_weight == -jnp.inf).all(axis=-1), 0, own)  # only dead ends
        repeats = own.shape[1]
        if self.baseline != "other_repeats":
            return jnp.zeros_like(own) if self.baseline == "none" else own
        if repeats < 2:
            raise ValueError("the other_repeats baseline needs at least 2 repeats")
        return (own.sum(axis=1, keepdims=True) - own) / (repeats - 1)
