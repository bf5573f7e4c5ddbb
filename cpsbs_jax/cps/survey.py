"""What survey sampling asks of the design: joint inclusion, and weights for given inclusion."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cpsbs_jax.cps.design import HUGE
from cpsbs_jax.cps.targets import DAMPING, log_odds
from cpsbs_jax.cps.weights import checked, inclusion_probs, jit_with_static_k, log_inclusion_probs

_ROUNDS = 40
# Far enough above every other item's log-odds that its π rounds to 1.
_CERTAIN = 40.0
_SUM_TOLERANCE = 1e-4


def joint_inclusion_probs(log_weights: ArrayLike, k: int) -> Array:
    """π_ij [N, N], the chance that a set holds both i and j, with π on the diagonal."""
    return _joint(checked(log_weights, k), k)


@jit_with_static_k
def _joint(log_weights: Array, k: int) -> Array:
    single = inclusion_probs(log_weights, k)

    def given(i: Array) -> Array:
        # Given i, the rest is the same design for k−1. The Hessian of log Z would cancel.
        others = jnp.minimum(log_weights, HUGE).at[i].set(-jnp.inf)
        return single[i] * inclusion_probs(others, max(k - 1, 0)).at[i].set(1.0)

    joint = lax.map(given, jnp.arange(log_weights.size), batch_size=64)
    return (joint + joint.T) / 2


def fit_weights(target_probs: ArrayLike, k: int) -> Array:
    """Log-weights [N] whose π are the targets [N].

    Targets must lie in [0, 1] and sum to k. Others raise ValueError or, when traced, give NaN.
    """
    targets = checked(target_probs, k)
    in_range = (targets >= 0) & (targets <= 1 + 1e-6)
    sums_to_k = jnp.abs(targets.sum() - k) <= _SUM_TOLERANCE * max(k, 1) ** 0.5
    if not isinstance(sums_to_k, jax.core.Tracer):
        if not in_range.all():
            at = int(jnp.argmin(in_range))
            raise ValueError(f"target {at} is {targets[at]:g}, and a probability lies in [0, 1]")
        if not sums_to_k:
            raise ValueError(f"the targets sum to {targets.sum():g}, and must sum to k = {k}")
    return jnp.where(in_range.all() & sums_to_k, _fit(targets, k), jnp.nan)


@jit_with_static_k
def _fit(targets: Array, k: int) -> Array:
    free = (targets > 0) & (targets < 1)
    goal = log_odds(jnp.log(jnp.where(free, targets, 0.5)), _CERTAIN / 2)
    fixed = jnp.where(targets > 0, _CERTAIN, -jnp.inf)

    def improve(weights: Array, _: None) -> tuple[Array, None]:
        realised = log_odds(log_inclusion_probs(jnp.where(free, weights, fixed), k), _CERTAIN / 2)
        # Near 1, float32 cannot resolve 1 − π: a unit step there would only chase rounding.
        trust = jnp.minimum(1.0, 1e4 * jax.nn.sigmoid(-goal))
        return weights + DAMPING * trust * jnp.where(free & (k > 0), goal - realised, 0), None

    return jnp.where(free, lax.scan(improve, goal, length=_ROUNDS)[0], fixed)
