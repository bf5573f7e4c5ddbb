"""Losses that train a decoder for the search that it will meet, and the one step that they share.

A loss is a frozen dataclass, called as `loss(params, batch)`. It gives a mean over the batch.
"""

from cpsbs_jax.training.actor_critic import ActorCritic
from cpsbs_jax.training.batches import Pairs, Rollouts
from cpsbs_jax.training.beam_margin import BeamMargin
from cpsbs_jax.training.likelihood import Likelihood
from cpsbs_jax.training.minimum_risk import MinimumRisk
from cpsbs_jax.training.soft_beam import SoftBeam
from cpsbs_jax.training.step import train_step

__all__ = [
    "ActorCritic",
    "BeamMargin",
    "Likelihood",
    "MinimumRisk",
    "Pairs",
    "Rollouts",
    "SoftBeam",
    "train_step",
]
