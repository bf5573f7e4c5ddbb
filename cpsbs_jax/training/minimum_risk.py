"""Minimum risk, or REINFORCE, on the weighted set of any sampler."""

import dataclasses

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
    `temperature` must be the one that the rollouts were drawn at.
    """

    decoder: Decoder
    temperature: float = 1.0
    baseline: str = "other_repeats"

    def __post_init__(self) -> None:
        if self.baseline not in BASELINES:
            raise ValueError(f"baseline must be one of {', '.join(BASELINES)}")

    def __call__(self, params: PyTree, batch: Rollouts) -> Array:
        examples, _, _, steps = batch.tokens.shape
        log_prob = sequence_log_probs(
            self.decoder,
            params,
            batch.inputs,
            batch.tokens.reshape(examples, -1, steps),
            batch.length.reshape(examples, -1),
            Target(self.temperature),
        )[0].reshape(batch.length.shape)
        # Zero in value, with the gradient of log p.
        score = log_prob - lax.stop_gradient(log_prob)
        gain = batch.reward + (batch.reward - self._baseline(batch)[..., None]) * score
        return -weighted_estimate(lax.stop_gradient(batch.log_weight), gain).mean()

    def _baseline(self, batch: Rollouts) -> Array:
        """b [B, R]."""
        own = weighted_estimate(batch.log_weight, batch.reward, normalized=True)
        repeats = own.shape[1]
        if self.baseline != "other_repeats":
            return jnp.zeros_like(own) if self.baseline == "none" else own
        if repeats < 2:
            raise ValueError("the other_repeats baseline needs at least 2 repeats")
        return (own.sum(axis=1, keepdims=True) - own) / (repeats - 1)
