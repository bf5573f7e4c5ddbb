"""An exact draw from a head-and-tail design."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import largest, takes_first, uniform
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.cps import tree
from cpsbs_jax.cps.design import Design
from cpsbs_jax.cps.table import reverse_sequential
from cpsbs_jax.types import PyTree

EMPTY = -1
FAILED = -2


def draw(key: Array, design: Design) -> Array:
    """k distinct indices, then EMPTY where fewer are possible; all FAILED after a NaN."""
    k = design.table.shape[1] - 1
    tail_key, head_key = jax.random.split(key)
    tail_index, from_tail, accepted = _draw_tail(tail_key, design, k)
    from_head = reverse_sequential(
        head_key, design.head_log_odds, design.table, design.set_size - from_tail.sum()
    )
    taken = jnp.concatenate([from_head, from_tail])
    places = largest(taken.astype(jnp.float32), k)[1]
    index = jnp.concatenate([design.head_index, tail_index])[places]
    index = jnp.where(jnp.arange(k) < design.set_size, index, EMPTY)
    return jnp.where(accepted & (taken.sum() == design.set_size), index, FAILED)


def _draw_tail(key: Array, design: Design, k: int) -> tuple[Array, Array, Array]:
    """The tail's part of the set, as indices, a mask of those taken, and whether it succeeded.

    Every tail item flips its coin, and m successes are kept with probability R(k−m) / max R,
    where R is the head's last row. That is the conditioning on k successes in all.
    """
    tail, chances = design.tail, design.table[-1]
    sound = ~jnp.isnan(chances.sum() + tail.total)
    if tail.mass.size <= design.head_index.size:
        return jnp.zeros(0, jnp.int32), jnp.zeros(0, bool), sound
    forest = tree.build_forest(tail.mass[None])
    chances = jnp.where(jnp.arange(k + 1) <= design.set_size, chances, 0)
    rate = jnp.exp(tail.log_sum)
    # The rate is at most 8k/7, so more points than this leave over k distinct ones.
    room = 2 * k + 16
    # A trial succeeds with probability about 1/√(2πk) or more.
    max_trials = 200 * math.isqrt(k) + 200

    def trial(number: Array) -> tuple[Array, ...]:
        u = uniform(jax.random.fold_in(key, number), (3 + forest.depth, room))
        arrived = jnp.cumsum(-jnp.log1p(-u[0])) < rate
        index = tree.draw(u[3:], forest, jnp.zeros(room, jnp.int32))
        # Thinning from rate w to log(1+w) hits an item with probability w/(1+w): its coin.
        odds = tail.mass[index] * jnp.exp(jnp.minimum(tail.log_scale, 0.0))
        hit = arrived & (u[1] * odds <= jnp.log1p(odds))
        index = jnp.sort(jnp.where(hit, index, EMPTY))
        taken = jnp.diff(index, prepend=EMPTY) > 0
        left = design.set_size - taken.sum()
        chance = jnp.where((left >= 0) & ~arrived[-1], chances[left], 0)
        accepted = takes_first(u[2, 0], chance, chances.max() - chance)
        return index, taken, accepted

    def next_trials(state: tuple[Array, ...]) -> tuple[Array, ...]:
        numbers = state[0] + jnp.arange(tuning().trials, dtype=jnp.int32)
        index, taken, accepted = jax.vmap(trial)(numbers)
        first = accepted.argmax()
        return numbers[-1] + 1, index[first], taken[first], accepted[first]

    nothing = jnp.zeros(room, jnp.int32), jnp.zeros(room, bool)
    start: PyTree = jnp.int32(0), *nothing, jnp.bool_(False)
    _, index, taken, accepted = lax.while_loop(
        lambda state: sound & ~state[3] & (state[0] < max_trials), next_trials, start
    )
    return index, taken, accepted
