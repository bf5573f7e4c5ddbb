"""Group relative policy optimisation (Shao et al. 2024), on the weighted set of any sampler."""

import dataclasses
from typing import TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cpsbs_jax.targets.target import Target
from cpsbs_jax.training.batches import Rollouts
from cpsbs_jax.types import Decoder, PyTree

Numbers = TypeVar("Numbers", np.ndarray, Array)


def group_advantages(log_weight: Numbers, reward: ArrayLike, scale: bool = True) -> Numbers:
    """GRPO's advantages for weighted groups: A = K·w·(r − r̄)/s, with r̄ = Σ w·r, s² = Σ w·(r − r̄)².

    The mean of A·∇log p over a group is then the weighted gradient, so do not weigh A again. With
    equal weights this is GRPO's own advantage, with K in place of K − 1 in the spread. Centring on
    the group's own mean is biased, as it is in GRPO.

    Args:
        log_weight: [..., K], in NumPy or JAX. Each group's weights w are scaled to sum to 1.
        reward: [..., K]. That of a slot of weight 0 is not read.
        scale: Whether to divide by s.

    Returns:
        [..., K]. A slot of weight 0 gets 0, and so does a group whose rewards are all equal.
    """
    xp = jnp if isinstance(log_weight, Array) or isinstance(reward, Array) else np
    logs, rewards = xp.asarray(log_weight), xp.asarray(reward) * 1.0
    if logs.shape != rewards.shape or not logs.ndim:
        raise ValueError(f"expected two arrays [..., K]; got {logs.shape} and {rewards.shape}")

    def divided(values: Array, by: Array) -> Array:
        return values / xp.where(by == 0, 1, by)

    peak = logs.max(axis=-1, keepdims=True)
    weight = xp.exp(logs - xp.where(peak == -np.inf, 0, peak))
    weight = divided(weight, weight.sum(axis=-1, keepdims=True))
    # Measured from the heaviest slot, equal rewards cancel exactly, and a rare one is not lost.
    rewards = xp.where(weight == 0, 0, rewards)
    heaviest = xp.take_along_axis(rewards, logs.argmax(axis=-1, keepdims=True), axis=-1)
    gap = xp.where(weight == 0, 0, rewards - heaviest)
    # Scaling would turn a difference that is only rounding into a whole advantage.
    gap = xp.where(abs(gap) <= 2 * xp.finfo(gap.dtype).eps * abs(heaviest), 0, gap)
    gap = gap - (weight * gap).sum(axis=-1, keepdims=True)
    if scale:
        gap = divided(gap, abs(gap).max(axis=-1, keepdims=True))  # so that no square overflows
        gap = divided(gap, xp.sqrt((weight * gap**2).sum(axis=-1, keepdims=True)))
    return cast(Numbers, logs.shape[-1] * weight * gap)


@dataclasses.dataclass(frozen=True)
class Grpo:
    """The gradient is −mean(A·∇log p(y)) + kl_weight·∇KL, with A from `group_advantages`.

    Each run is one group, and log p(y) is not divided by y's length. The rollouts are those of the
    present parameters, so there is no ratio to clip. The value is −Σ w·r + kl_weight·KL.

    KL is Σ w·log_ratio, from the rollouts. p is their target, as for `MinimumRisk`.
    """

    decoder: Decoder
    kl_weight: float = 0.0
    temperature: float | None = None
    target: Target | None = None

    def __call__(self, params: PyTree, batch: Rollouts) -> Array:
        score = batch.scores(self.decoder, params, self.target, self.temperature)
        log_weight, penalty = lax.stop_gradient(batch.log_weight), batch.penalty(self.kl_weight)
        gain = (group_advantages(log_weight, batch.reward) * score).mean(axis=-1)
        cost = (jnp.exp(log_weight) * (penalty * (1 + score) - batch.reward)).sum(axis=-1)
        return (cost - gain).mean()
