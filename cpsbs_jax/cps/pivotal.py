"""Pivotal sampling: fixed inclusion probabilities, with neighbours competing for each place."""

import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import takes_first, uniform
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.cps import tree

# Parents of equal weight have equal fractions, and rounding must not decide which is the smaller.
_NEARLY_EQUAL = 1.0137


def _first_gets_one(u: Array, first: Array, second: Array) -> Array:
    """Of two fractions that share one place, whether the first gets it, keeping both means."""
    over = first + second >= 1
    first, second = jnp.where(over, 1 - second, first), jnp.where(over, 1 - first, second)
    return takes_first(u, first, second, counts_as_smaller=_NEARLY_EQUAL)


def round_in_order(key: Array, expected: Array) -> Array:
    """Rounds expected counts [U] with a whole sum up or down, keeping each mean and the sum.

    One unit holds the fraction left so far and duels with the next (Deville and Tillé 1998), so
    every run of neighbours gets close to its expected count.
    """
    whole = jnp.floor(expected)

    def duel(held: tuple[Array, Array], unit: tuple[Array, ...]) -> tuple[tuple, Array]:
        (holder, share), (challenger, fraction, u) = held, unit
        wins = _first_gets_one(u, fraction, share)
        winner, loser = jnp.where(wins, challenger, holder), jnp.where(wins, holder, challenger)
        filled = share + fraction >= 1
        held = jnp.where(filled, loser, winner), share + fraction - filled
        return held, jnp.where(filled, winner, expected.size)

    numbers = jnp.arange(expected.size, dtype=jnp.int32)
    units = numbers, expected - whole, uniform(key, expected.shape)
    (holder, share), winners = lax.scan(
        duel, (jnp.int32(0), jnp.float32(0)), units, unroll=tuning().scan_unroll
    )
    # Rounding leaves the last share at 0 or 1, give or take a few ulps.
    return whole.astype(jnp.int32).at[winners].add(1, mode="drop").at[holder].add(share > 0.5)


def spread(key: Array, forest: tree.Forest, rows: Array, rank: Array, count: Array) -> Array:
    """Distinct leaves [D], each tree's `count` of them, with the leaves' masses as their π.

    Walker d is number rank[d] of the count[d] in tree rows[d]; a tree's walkers are adjacent, and
    their count is its total rounded up or down. A walker that rounding leaves no room gets −1.
    """

    def divide(state: tuple, left: Array, right: Array, u: Array) -> tuple[Array, tuple]:
        rank, count = state
        # The walkers in one node must agree, so all use the first one's uniform.
        u = u[jnp.arange(rank.size) - rank]
        spare = count - jnp.floor(left) - jnp.floor(right)
        extra = jnp.where(spare == 1, _first_gets_one(u, left % 1, right % 1), spare > 1)
        to_left = jnp.maximum(jnp.floor(left) + extra, count - jnp.ceil(right))
        to_left = jnp.minimum(to_left, jnp.minimum(jnp.ceil(left), count)).astype(jnp.int32)
        goes_left = rank < to_left
        return goes_left, (
            jnp.where(goes_left, rank, rank - to_left),
            jnp.where(goes_left, to_left, count - to_left),
        )

    uniforms = uniform(key, (forest.depth, rows.size))
    leaf, (rank, _) = tree.descend(uniforms, forest, rows, (rank, count), divide)
    mass = forest.tiers[-1].reshape(len(forest.tiers[-1]), -1)
    fits = (rank == 0) & (mass.at[rows, leaf].get(mode="fill", fill_value=0) > 0)
    return jnp.where(fits, leaf, -1)
