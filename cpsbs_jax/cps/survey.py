"""What survey sampling asks for: joint inclusion, and designs with given inclusion."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cpsbs_jax.cps.design import HUGE
from cpsbs_jax.cps.pivotal import round_in_order
from cpsbs_jax.cps.targets import DAMPING, log_odds
from cpsbs_jax.cps.weights import (
    NO_SAMPLE,
    checked,
    inclusion_probs,
    jit_with_static_k,
    log_inclusion_probs,
    or_raise,
)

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
    return jnp.where(_are_probabilities(targets, k), _fit(targets, k), jnp.nan)


def proportional_probs(sizes: ArrayLike, k: int) -> Array:
    """π [N] = min(1, c·size) with Σπ = k, for sizes [N] ≥ 0. With k or fewer above 0, those get 1.

    Dividing each member's size by its π gives an unbiased estimate of any sum over the items.
    """
    vector = checked(sizes, k)
    ranked = jnp.sort(vector)[::-1]
    places = k - jnp.arange(vector.size)
    rest = jnp.cumsum(ranked[::-1])[::-1]
    # The largest are sure, up to the first that its share of the other places does not make so.
    sure = jnp.argmax(jnp.append(places * ranked <= rest, True))
    left = rest.at[sure].get(mode="fill", fill_value=0)
    scale = (k - sure) / jnp.where(left > 0, left, 1)
    probs = jnp.where(left > 0, jnp.minimum(vector * scale, 1), vector > 0)
    return jnp.where((vector >= 0).all(), probs, jnp.nan)


def sample_pivotal(key: Array, probs: ArrayLike, k: int) -> Array:
    """k distinct indices in rising order, which hold item n with exactly the chance probs[n].

    `probs` [N] must lie in [0, 1] and sum to k. Others raise ValueError or, when traced, give
    `NO_SAMPLE`. Neighbours compete for a place, so put similar items side by side.

    Example:
        >>> kept = cps.sample_pivotal(jax.random.key(0), cps.proportional_probs(losses, 8), 8)
    """
    chances = checked(probs, k)
    index = jnp.where(_are_probabilities(chances, k), _pivotal(key, chances, k), NO_SAMPLE)
    return or_raise(index, "the probabilities do not sum to k")


@jit_with_static_k
def _pivotal(key: Array, probs: Array, k: int) -> Array:
    counts = round_in_order(key, jnp.minimum(probs, 1).astype(jnp.float32))
    index = jnp.nonzero(counts, size=k)[0].astype(jnp.int32)
    return jnp.where(counts.sum() == k, index, NO_SAMPLE)


def _are_probabilities(targets: Array, k: int) -> Array:
    """Whether they lie in [0, 1] and sum to k. Outside a trace, raises ValueError if not."""
    in_range = (targets >= 0) & (targets <= 1 + 1e-6)
    sums_to_k = jnp.abs(targets.sum() - k) <= _SUM_TOLERANCE * max(k, 1) ** 0.5
    if not isinstance(sums_to_k, jax.core.Tracer):
        if not in_range.all():
            at = int(jnp.argmin(in_range))
            raise ValueError(f"target {at} is {targets[at]:g}, and a probability lies in [0, 1]")
        if not sums_to_k:
            raise ValueError(f"the targets sum to {targets.sum():g}, and must sum to k = {k}")
    return in_range.all() & sums_to_k


@jit_with_static_k
def _fit(targets: Array, k: int) -> Array:
    free = (targets > 0) & (targets < 1)
    goal = log_odds(jnp.log(jnp.where(free, targets, 0.5)), _CERTAIN / 2)
    fixed = jnp.where(targets > 0, _CERTAIN, -jnp.inf).astype(targets.dtype)

    def improve(weights: Array, _: None) -> tuple[Array, None]:
        realised = log_odds(log_inclusion_probs(jnp.where(free, weights, fixed), k), _CERTAIN / 2)
        # Near 1, float32 cannot resolve 1 − π: a unit step there would only chase rounding.
        trust = jnp.minimum(1.0, 1e4 * jax.nn.sigmoid(-goal))
        return weights + DAMPING * trust * jnp.where(free & (k > 0), goal - realised, 0), None

    return jnp.where(free, lax.scan(improve, goal, length=_ROUNDS)[0], fixed)
