"""The literal W(n,k) table and reverse sequential sampling: the reference for the fast form."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import takes_first, uniform
from cpsbs_jax.common.hardware import tuning


def log_add(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ), whose gradient stays finite when both are −inf."""
    empty = jnp.isneginf(a) & jnp.isneginf(b)
    return jnp.where(empty, -jnp.inf, jnp.logaddexp(jnp.where(empty, 0.0, a), b))


@functools.partial(jax.jit, static_argnames="k")
def log_table(log_weights: Array, k: int) -> Array:
    """log W(n,j) [N+1, k+1], by (8): W(n,j) = W(n−1,j) + w_n·W(n−1,j−1), and W(n,0) = 1."""

    def add_item(row: Array, log_weight: Array) -> tuple[Array, Array]:
        taken = jnp.where(jnp.isneginf(row[:-1]), -jnp.inf, log_weight + row[:-1])
        row = row.at[1:].set(log_add(row[1:], taken))
        return row, row

    first = jnp.full(k + 1, -jnp.inf, log_weights.dtype).at[0].set(0.0)
    return jnp.concatenate([first[None], lax.scan(add_item, first, log_weights)[1]])


def count_table(heads: Array, tails: Array, k: int) -> Array:
    """(8) on coins: r(n,j) = W(n,j) / ∏(1+w), the chance of j successes in n, as [N+1, k+1].

    `heads` [N] is q = w/(1+w) and `tails` [N] is 1−q, apart so that a gradient can take one alone.
    """

    def add_coin(row: Array, coin: tuple[Array, Array]) -> tuple[Array, Array]:
        return row * coin[1] + jnp.pad(row[:-1], (1, 0)) * coin[0], row

    first = jnp.zeros(k + 1, heads.dtype).at[0].set(1.0)
    last, rows = lax.scan(add_coin, first, (heads, tails), unroll=tuning().scan_unroll)
    return jnp.concatenate([rows, last[None]])


def reverse_sequential(key: Array, log_odds: Array, table: Array, count: Array) -> Array:
    """A mask [N] of `count` items: n is taken with probability w_n·W(n−1,k−1) / W(n,k).

    `table` is the `count_table` of the coins with these `log_odds` [N].
    """

    def visit(left: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
        u, heads, tails, row = item
        take = (left > 0) & takes_first(u, heads * row[left - 1], tails * row[left])
        return left - take, take

    coins = jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds)
    items = (uniform(key, log_odds.shape), *coins, table[:-1])
    return lax.scan(visit, count, items, reverse=True, unroll=tuning().scan_unroll)[1]
