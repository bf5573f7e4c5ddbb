"""Rounds expected counts within groups, so that the groups' choices offset each other."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import to_uniform
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.cps.pivotal import round_in_order

# 2³² over the golden ratio: any run of its multiples is spread evenly around 2³².
_GOLDEN = 0x9E3779B9
# A group's fractions sum to less than this when its largest unit is sure, or rounds to it, and the
# others are all but impossible. Its chance of a small unit is then slight, however it rounded.
_SLIGHT = 0.0137


def round_by_group(key: Array, expected: Array, group: Array, label: Array, groups: int) -> Array:
    """Rounds expected counts [U] with a whole sum up or down, keeping each mean and the sum.

    Units come group by group, each group's largest last, so that the small ones lie where a float
    is precise. Pivotal sampling rounds each group's total. Systematic sampling then shares it out:
    the points u, u+1, … fall on the group's fractions, laid end to end. Each u is uniform, which
    is all that the means need; between groups they are stratified, most of all between groups
    whose last units have the same `label` [U].
    """
    total_key, offset_key = jax.random.split(key)
    whole = jnp.floor(expected)
    fraction = expected - whole

    def lay(start: Array, unit: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        start = jnp.where(unit[1], 0, start)
        return start + unit[0], (start, start + unit[0])

    units = fraction, jnp.diff(group, prepend=-1) != 0
    start, end = lax.scan(lay, jnp.float32(0), units, unroll=tuning().scan_unroll)[1]
    last = jnp.zeros(groups, jnp.int32).at[group].max(jnp.arange(group.size, dtype=jnp.int32))
    total = end[last]
    spare = total % 1
    rounded_up = round_in_order(total_key, spare) > 0
    v = _offsets(offset_key, start[last] / jnp.where(total > _SLIGHT, total, 1), label[last])
    # u < spare is what gives a group its extra point.
    u = jnp.where(rounded_up, v * spare, spare + v * (1 - spare))[group]

    def points_before(place: Array) -> Array:
        return jnp.floor(place) + (u < place % 1)

    return (whole + jnp.minimum(points_before(end) - points_before(start), 1)).astype(jnp.int32)


def _offsets(key: Array, chance: Array, label: Array) -> Array:
    """Uniforms [G], with close to the expected number below their `chance` [G] of a small unit."""
    below_key, shift_key = jax.random.split(key)
    order = jnp.lexsort((jnp.clip(chance, _SLIGHT, 1 - _SLIGHT), label))  # rounding orders none
    chance = chance[order]
    below = round_in_order(below_key, jnp.append(chance, -chance.sum() % 1))[:-1] > 0
    turn = jnp.where(below, jnp.cumsum(below), jnp.cumsum(~below)).astype(jnp.uint32)
    w = to_uniform(jax.random.bits(shift_key, (), jnp.uint32) + turn * jnp.uint32(_GOLDEN))
    return jnp.zeros_like(w).at[order].set(jnp.where(below, w * chance, chance + w * (1 - chance)))
