"""Minimum risk, or REINFORCE, on the weighted set of any sampler."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.estimators.weighted import weighted_estimate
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
    `temperature`. With `kl_weight`, each reward is less by that times the rollouts' `log_ratio`.
    """

    decoder: Decoder
    temperature: float | None = None
    baseline: str = "other_repeats"
    target: Target | None = None
    kl_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.baseline not in BASELINES:
            raise ValueError(f"baseline must be one of {', '.join(BASELINES)}")

    def __call__(self, params: PyTree, batch: Rollouts) -> Array:
        batch = batch._replace(reward=batch.reward - batch.penalty(self.kl_weight))
        score = batch.scores(self.decoder, params, self.target, self.temperature)
        gain = batch.reward + (batch.reward - self._baseline(batch)[..., None]) * score
        return -weighted_estimate(lax.stop_gradient(batch.log_weight), gain).mean()

    def _baseline(self, batch: Rollouts) -> Array:
        """b [B, R]."""
        means = weighted_estimate(batch.log_weight, batch.reward, normalized=True)
        means = jnp.where((batch.log_weight == -jnp.inf).all(axis=-1), 0, means)  # only dead ends
        repeats = means.shape[1]
        if self.baseline != "other_repeats":
            return jnp.zeros_like(means) if self.baseline == "none" else means
        if repeats < 2:
            raise ValueError("the other_repeats baseline needs at least 2 repeats")
        return (means.sum(axis=1, keepdims=True) - means) / (repeats - 1)
