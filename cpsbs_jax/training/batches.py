"""What the losses take: references, or samples with their rewards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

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

    @classmethod
    def of(cls, inputs: PyTree, beams: Beams, reward: Array) -> "Rollouts":
        if beams.log_weight is None:
            raise ValueError("a search has no weights, so it gives no gradient; use a sampler")
        reward = jnp.where(beams.valid, reward, 0)
        return cls(inputs, beams.tokens, beams.length, beams.log_weight, reward)
