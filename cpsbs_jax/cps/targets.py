"""Inclusion probabilities in proportion to size, and conditional Poisson weights that meet them."""

import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import finite_or_zero
from cpsbs_jax.cps import design as designs
from cpsbs_jax.cps.tail import Tail

# A target of 1 gets these log-odds, and more the further c·size is past 1. They are finite, so
# that no other item is left with π = 0.
CERTAIN = 16.0
# A full step oscillates for k = 1.
DAMPING = 2 / 3


def proportional(
    head: Array, tail_log_sum: Array, k: int, fewer: Array | None = None
) -> tuple[Array, Array]:
    """The c for which the targets min(1, c·size) sum to k, or all are 1 if too few are possible.

    `head` [H] holds the largest log-sizes, descending. Returns (centre, shift), with
    log(c·size) = (log size − centre) + shift: large logarithms would round a single log c.
    A traced number `fewer`, from 1 to k, takes the place of k.
    """
    count = jnp.clip((head > -jnp.inf).sum(), 1, k if fewer is None else fewer)
    centre = finite_or_zero(head[count - 1])
    sizes = jnp.exp(jnp.minimum(head - centre, 40.0))
    rest = (lax.cumsum(sizes, reverse=True) + jnp.exp(tail_log_sum - centre))[:k]
    places = count - jnp.arange(k)
    certain = jnp.argmax((places * sizes[:k] <= rest) | (places == 1))
    return centre, jnp.log(places[certain] / rest[certain])


def log_odds(log_prob: Array, cap: float) -> Array:
    """log(p / (1−p)), at most about `cap`."""
    log_prob = jnp.minimum(log_prob, -jnp.exp(-cap))
    return log_prob - jnp.log(-jnp.expm1(log_prob))


def fit(log_targets: Array, head_index: Array, tail: Tail, k: int, rounds: int) -> designs.Design:
    """A design whose π approach the head's log_targets [H] and the tail's weights as targets.

    The tail keeps its proportions, so no round passes over all N items.
    """
    goal = log_odds(log_targets, CERTAIN) + jnp.maximum(log_targets, 0)
    settled = jnp.isneginf(goal) | (goal > CERTAIN - 4)
    # The tail's odds are its targets over 1 − target; this is that factor's mean.
    typical = jnp.exp(tail.log_sum) * tail.power_sums[1]
    tail_goal = tail.log_scale - jnp.log1p(-typical)

    def design_for(weights: tuple[Array, Array]) -> designs.Design:
        return designs.from_parts(weights[0], head_index, tail._replace(log_scale=weights[1]), k)

    def improve(weights: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        design = design_for(weights)
        miss = goal - log_odds(design.head_log_inclusion, CERTAIN)
        head = weights[0] + DAMPING * jnp.where(settled | design.takes_all, 0, miss)
        member = jnp.log(jnp.maximum(typical, 1e-20))
        tilted = member + design.tail.log_scale - tail.log_scale
        tail_miss = member - designs.tail_log_inclusion(design, tilted)
        return (head, weights[1] + DAMPING * jnp.where(design.takes_all, 0, tail_miss)), None

    return design_for(lax.scan(improve, (goal, tail_goal), length=rounds)[0])
