"""Walks down a binary tree of sums. Unlike a float32 cumulative sum, it reaches every leaf."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.arrays import BLOCK, blocks, takes_first, uniform

# (state, left masses [D], right masses [D], fresh uniforms [D]) -> goes left [D], state
Turn = Callable[[Any, Array, Array, Array], tuple[Array, Any]]


class Forest(NamedTuple):
    """One tree for each row of masses. Nodes below a block are summed only when it is visited."""

    leaves: Array  # [rows, blocks, block size]
    crowns: Array  # [rows, nodes]: heaps over the blocks

    @property
    def totals(self) -> Array:
        return self.crowns[:, 1]


def plant(masses: Array) -> Forest:
    """The trees over masses [rows, N]."""
    leaves = blocks(masses, min(BLOCK, _power_of_two(masses.shape[1])), 0.0)
    return Forest(leaves, _heap(leaves.sum(axis=2)))


def descend(key: Array, forest: Forest, rows: Array, state: Any, turn: Turn) -> tuple[Array, Any]:
    """Sends D walkers down the trees `rows` [D]; returns their leaves [D] and the last state."""
    crown_key, block_key = jax.random.split(key)
    block, state = _walk(crown_key, forest.crowns, rows, state, turn)
    heaps = _heap(forest.leaves[rows, block])
    place, state = _walk(block_key, heaps, jnp.arange(rows.size), state, turn)
    return block * forest.leaves.shape[2] + place, state


def draw(key: Array, forest: Forest, rows: Array) -> Array:
    """Independent leaves [D] of the trees `rows` [D], each in proportion to its mass."""

    def by_share(state: None, left: Array, right: Array, u: Array) -> tuple[Array, None]:
        return takes_first(u, left, right) | (right == 0), state

    return descend(key, forest, rows, None, by_share)[0]


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _heap(leaves: Array) -> Array:
    """[rows, n] -> [rows, 2·2^⌈log n⌉], where node i is the sum of nodes 2i and 2i+1."""
    levels = [blocks(leaves, _power_of_two(leaves.shape[1]), 0.0)[:, 0]]
    while levels[-1].shape[1] > 1:
        levels.append(levels[-1].reshape(len(leaves), -1, 2).sum(axis=2))
    return jnp.concatenate([levels[-1], *reversed(levels)], axis=1)


def _walk(key: Array, heaps: Array, rows: Array, state: Any, turn: Turn) -> tuple[Array, Any]:
    width = heaps.shape[1] // 2

    def level(carry: tuple[Array, Any], u: Array) -> tuple[tuple[Array, Any], None]:
        node, state = carry
        left, state = turn(state, heaps[rows, 2 * node], heaps[rows, 2 * node + 1], u)
        return (2 * node + ~left, state), None

    uniforms = uniform(key, (width.bit_length() - 1, rows.size))
    (node, state), _ = lax.scan(level, (jnp.ones_like(rows), state), uniforms)
    return node - width, state
