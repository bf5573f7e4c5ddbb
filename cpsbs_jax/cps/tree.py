"""Walks down a binary tree of sums. Unlike a float32 cumulative sum, it reaches every leaf."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.common.arrays import blocks, takes_first
from cpsbs_jax.common.hardware import tuning

State = TypeVar("State")
# (state, left masses [D], right masses [D], fresh uniforms [D]) -> goes left [D], state
Turn = Callable[[State, Array, Array, Array], tuple[Array, State]]

_LEVELS_PER_TIER = 8


class Forest(NamedTuple):
    """One tree for each row of masses. Only every few levels are stored; a walk sums the rest."""

    tiers: tuple[Array, ...]  # [rows, nodes, children], from the root down to the leaves

    @property
    def totals(self) -> Array:
        return self.tiers[0].sum(axis=(1, 2))

    @property
    def depth(self) -> int:
        return sum(tier.shape[2].bit_length() - 1 for tier in self.tiers)


def build_forest(masses: Array) -> Forest:
    """The trees over masses [rows, N]."""
    levels = max((masses.shape[1] - 1).bit_length(), 1)
    tiers = []
    for tiers_left in range(-(-levels // _LEVELS_PER_TIER), 0, -1):
        tiers.append(blocks(masses, 2 ** (levels // tiers_left), 0.0))
        masses = tiers[-1].sum(axis=2)
        levels -= levels // tiers_left
    return Forest(tuple(reversed(tiers)))


def descend(
    uniforms: Array, forest: Forest, rows: Array, state: State, turn: Turn[State]
) -> tuple[Array, State]:
    """Sends D walkers down the trees `rows` [D], with uniforms [depth, D]; returns their leaves."""
    node = jnp.zeros_like(rows)
    for tier in forest.tiers:
        width = tier.shape[2]
        mine, uniforms = jnp.split(uniforms, [width.bit_length() - 1])
        child, state = _walk(mine, tier[rows, node], state, turn)
        node = node * width + child
    return node, state


def draw(uniforms: Array, forest: Forest, rows: Array) -> Array:
    """Independent leaves [D] of the trees `rows` [D], each in proportion to its mass."""

    def by_share(state: None, left: Array, right: Array, u: Array) -> tuple[Array, None]:
        return takes_first(u, left, right) | (right == 0), state

    return descend(uniforms, forest, rows, None, by_share)[0]


def _walk(uniforms: Array, children: Array, state: State, turn: Turn[State]) -> tuple[Array, State]:
    """Each walker's choice [D] among its children [D, width]."""
    walkers, width = children.shape
    # In heap order, node i is above nodes 2i and 2i+1; one product sums them all.
    ancestors = (np.arange(width, 2 * width)[:, None] >> np.arange(width.bit_length()))[..., None]
    below = (ancestors == np.arange(2 * width)).any(axis=1).astype(np.float32)
    pairs = jnp.matmul(children, below, precision="highest").reshape(walkers, width, 2)

    def level(carry: tuple[Array, State], u: Array) -> tuple[tuple[Array, State], None]:
        node, state = carry
        pair = pairs[jnp.arange(walkers), node]
        left, state = turn(state, pair[:, 0], pair[:, 1], u)
        return (2 * node + ~left, state), None

    root = jnp.ones(walkers, jnp.int32)
    (node, state), _ = lax.scan(level, (root, state), uniforms, unroll=tuning().scan_unroll)
    return node - width, state
