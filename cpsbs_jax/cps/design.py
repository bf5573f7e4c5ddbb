"""One conditional Poisson design in head-and-tail form: log Z, and π as its gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import finite_or_zero, largest
from cpsbs_jax.cps import tail as tails
from cpsbs_jax.cps.table import count_table

# +inf becomes this, in the draw and in π alike, so that differences of weights are defined.
HUGE = 1e30


class Design(NamedTuple):
    """The design ∏w / Z over sets of `set_size`, with the weights scaled so that coins fit it."""

    set_size: Array  # k, or the number of possible items if that is less
    takes_all: Array  # no more than k items are possible
    head_index: Array  # [H]
    head_log_odds: Array  # [H], tilted
    head_log_inclusion: Array  # [H]
    table: Array  # [H+1, k+1], of the head alone
    tail: tails.Tail  # tilted
    centre: Array
    shift: Array
    smaller_sets: Array  # [TERMS]: Z_(size−1−j) / Z_size, tilted
    log_chance: Array  # log Z of the tilted weights, over ∏(1+w) of the head
    log_partition: Array

    def tilted(self, log_weights: Array) -> Array:
        """Log-weights on the coins' scale. Centring first keeps a large offset from rounding."""
        return (jnp.minimum(log_weights, HUGE) - self.centre) + self.shift


def build(log_weights: Array, k: int) -> Design:
    """The design for log_weights [N], with the largest of them as its head."""
    log_weights = jnp.minimum(log_weights, HUGE)
    head, head_index, tail = split(log_weights, k)
    return from_parts(head, head_index, tail, k)


def split(log_weights: Array, k: int) -> tuple[Array, Array, tails.Tail]:
    """The head's log-weights [H], descending, their indices [H], and the tail."""
    size = tails.head_size(k, log_weights.size)
    values, index = largest(log_weights, size + 1)
    mass, log_scale = tails.split_off(log_weights, index[:size], values[size])
    return values[:size], index[:size], tails.summarise(mass, log_scale)


def from_parts(head: Array, head_index: Array, tail: tails.Tail, k: int) -> Design:
    """The design for a head of log-weights [H], largest first, and a tail below them."""
    possible = (head > -jnp.inf).sum() + (tail.total > 0)
    count = jnp.minimum(k, possible)
    centre = lax.stop_gradient(finite_or_zero(head[jnp.maximum(count - 1, 0)]))
    tail = tail._replace(log_scale=tail.log_scale - centre)
    shift = lax.stop_gradient(_tilt(*lax.stop_gradient((head - centre, tail, count))))
    log_odds = (head - centre) + shift
    tail = tail._replace(log_scale=tail.log_scale + shift)
    first_row, log_divisor = tails.polynomial(
        tail.log_sum, tails.distinct_chances(tail.power_sums, k)
    )

    def log_z(heads: Array) -> tuple[Array, tuple[Array, Array]]:
        table = count_table(heads, jax.nn.sigmoid(-log_odds), k)
        # Z_j for j = count, count−1, …: the head's last row times the tail's polynomial.
        from_head = count - jnp.arange(tails.TERMS + 1)[:, None] - jnp.arange(k + 1)
        z = jnp.where(from_head >= 0, table[-1][jnp.maximum(from_head, 0)] * first_row, 0).sum(1)
        return jnp.log(z[0]), (table, z[1:] / z[0])

    # (16): π = q·∂log Z/∂q with 1−q held fixed. The log of q is taken apart, so nothing underflows.
    (log_chance, (table, smaller_sets)), slope = jax.value_and_grad(log_z, has_aux=True)(
        jax.nn.sigmoid(log_odds)
    )
    takes_all = possible <= k
    log_inclusion = jax.nn.log_sigmoid(log_odds) + jnp.log(jnp.where(takes_all, 1, slope))
    log_inclusion = jnp.where(takes_all & (head > -jnp.inf), 0.0, jnp.minimum(log_inclusion, 0))
    log_chance += log_divisor
    log_partition = log_chance + jax.nn.softplus(log_odds).sum() + count * (centre - shift)
    return Design(
        set_size=count,
        takes_all=takes_all,
        head_index=head_index,
        head_log_odds=log_odds,
        head_log_inclusion=log_inclusion,
        table=table,
        tail=tail,
        centre=centre,
        shift=shift,
        smaller_sets=smaller_sets,
        log_chance=log_chance,
        log_partition=jnp.where(possible < k, -jnp.inf, log_partition),
    )


def _tilt(head: Array, tail: tails.Tail, count: Array) -> Array:
    """The shift of centred log-weights at which independent coins give count − ½ on average."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        total = jnp.exp(tail.log_sum + middle)
        # s/(1 + s·P_2) is Σw/(1+w) to second order, and monotone where the series is not.
        expected = jax.nn.sigmoid(head + middle).sum() + total / (1 + total * tail.power_sums[1])
        too_many = expected > count - 0.5
        return jnp.where(too_many, low, middle), jnp.where(too_many, middle, high)

    reach = jnp.log(jnp.float32(8 * (tail.mass.size + head.size)))
    return lax.fori_loop(0, 14, halve, (-reach, reach))[0]


def tail_log_inclusion(design: Design, log_odds: Array) -> Array:
    """log π of tail items with tilted log-weights: log w + log Σ_j (−w)^j·Z_(k−1−j)/Z_k."""
    log_odds = jnp.minimum(log_odds, -1.0)
    series = jnp.polyval(design.smaller_sets[::-1], -jnp.exp(log_odds))
    return log_odds + jnp.log(jnp.where(design.takes_all, 1, series))


def log_inclusion_at(design: Design, index: Array, log_odds: Array) -> Array:
    """log π [M] of the items `index` [M], whose tilted log-weights matter only in the tail."""
    matches = index[:, None] == design.head_index
    in_head = design.head_log_inclusion[matches.argmax(axis=1)]
    return jnp.where(matches.any(axis=1), in_head, tail_log_inclusion(design, log_odds))
