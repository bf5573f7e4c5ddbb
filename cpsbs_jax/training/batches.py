"""What the losses take: references, or samples with their rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, PyTree


class Pairs(NamedTuple):
    inputs: PyTree  # [B, ...]
    tokens: Array  # [B, T]: the references, each with its end token
    length: Array  # [B]


class Rollouts(NamedTuple):
    """R independent runs of a sampler on each input."""

    inputs: PyTree  # [B, ...]
    tokens: Array  # [B, R, K, T]
    length: Array  # [B, R, K]
    log_weight: Array  # [B, R, K]; −inf in an empty slot
    reward: Array  # [B, R, K]
    target: Target | None = None  # that they were drawn from, with numbers [B]
    context: Array | None = None  # [B, S], as for `decode`

    @classmethod
    def of(cls, inputs: PyTree, beams: Beams, reward: Array) -> "Rollouts":
        """From the results of `decode` and their rewards [B, R, K]. It notes their target."""
        if beams.log_weight is None:
            raise ValueError("a search has no weights, so it gives no gradient; use a sampler")
        reward = jnp.where(beams.valid, reward, 0)
        # An input's runs all share these.
        drawn = beams.report.get("target"), beams.report.get("context")
        runs_axis = beams.length.ndim - 2
        drawn = jax.tree.map(lambda leaf: leaf.take(0, runs_axis), drawn)
        return cls(inputs, beams.tokens, beams.length, beams.log_weight, reward, *drawn)

    def target_or(self, given: Target | None, temperature: float | None) -> Target:
        """Of one input. What a loss was given wins over what the rollouts say."""
        target = given or self.target or Target()
        return target if temperature is None else target.replace(temperature=temperature)
