"""Losses that train a decoder, the one step that they share, and advantages for your own loop.

A loss is a frozen dataclass, called as `loss(params, batch)`. It gives a mean over the batch.
"""

from cpsbs_jax.training.actor_critic import ActorCritic
from cpsbs_jax.training.batches import Pairs, Rollouts
from cpsbs_jax.training.beam_margin import BeamMargin
from cpsbs_jax.training.grpo import Grpo, group_advantages
from cpsbs_jax.training.likelihood import Likelihood
from cpsbs_jax.training.minimum_risk import MinimumRisk
from cpsbs_jax.training.soft_beam import SoftBeam
from cpsbs_jax.training.step import train_step

__all__ = [
    "ActorCritic",
    "BeamMargin",
    "Grpo",
    "Likelihood",
    "MinimumRisk",
    "Pairs",
    "Rollouts",
    "SoftBeam",
    "group_advantages",
    "train_step",
]
