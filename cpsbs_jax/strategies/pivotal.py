"""Pivotal beams on the running estimator weight."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from cpsbs_jax.common.arrays import largest
from cpsbs_jax.cps import targets, tree
from cpsbs_jax.cps.draw import EMPTY
from cpsbs_jax.cps.pivotal import round_in_order, spread
from cpsbs_jax.cps.stratified import round_by_group
from cpsbs_jax.cps.tail import head_size, split_off
from cpsbs_jax.strategies.candidates import choose, flatten, pick
from cpsbs_jax.types import Choice, ErrorBars, Hypotheses, PyTree, Strategy


class Sizes(NamedTuple):
    """A step's K·V candidates: the largest one by one, and the others by their parent."""

    head: Array  # [H]: log-sizes, descending
    head_index: Array  # [H]
    mass: Array  # [K, V]: the others' sizes over exp(log_scale), and 0 for those in the head
    log_scale: Array

    @classmethod
    def of(cls, log_sizes: Array, k: int) -> "Sizes":
        size = head_size(k, log_sizes.size)
        values, index = largest(log_sizes, size + 1)
        mass, log_scale = split_off(log_sizes, index[:size], values[size])
        return cls(values[:size], index[:size], mass.reshape(k, -1), log_scale)

    @property
    def log_tail(self) -> Array:
        return self.log_scale + jnp.log(self.mass.sum())


class Pivotal(Strategy):
    """Takes each candidate with exactly π = min(1, c·size), so the weights always sum to 1.

    size = parent's weight × p(token). Similar candidates are laid next to each other and compete
    for the same place, which stratifies the beam. In a long sequence most parents come to have
    one child each; `stratify` then keeps the number of parents that leave their likeliest token
    close to its expectation. Both affect the variance alone.
    """

    takes_sizes = True
    error_bars = ErrorBars.FROM_DISTINCT_DRAWS

    stratify: bool = struct.field(pytree_node=False, default=True)

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        sizes = Sizes.of(flatten(hypotheses.log_weight, log_probs), self.k)
        index, log_least = self.draw(key, sizes)
        log_weight = jnp.maximum(pick(hypotheses.log_weight, log_probs, index), log_least)
        return choose(index, log_probs, log_weight), state

    def draw(self, key: Array, sizes: Sizes, places: Array | None = None) -> tuple[Array, Array]:
        """The candidates [K] for k or fewer `places`, and −log c: the log-weight of a drawn one."""
        head, head_index, mass, log_scale = sizes
        (k, vocabulary), size = mass.shape, head.size
        centre, shift = targets.proportional(head, sizes.log_tail, k, places)
        forest = tree.build_forest(mass * jnp.exp(jnp.minimum((log_scale - centre) + shift, 0)))

        # The units are the head's candidates, and one for each parent's other children together.
        expected = jnp.concatenate(
            [jnp.exp(jnp.minimum((head - centre) + shift, 0)), forest.totals]
        )
        parent = jnp.concatenate([head_index // vocabulary, jnp.arange(k)])
        unit_key, token_key = jax.random.split(key)
        if self.stratify:
            order = jnp.lexsort((-jnp.arange(parent.size), parent))
            label = jnp.append(head_index % vocabulary, jnp.full(k, -1))
            counts = round_by_group(unit_key, expected[order], parent[order], label[order], k)
        else:
            order = jnp.argsort(parent)
            counts = round_in_order(unit_key, expected[order])

        ends, slots = jnp.cumsum(counts), jnp.arange(k)
        place = jnp.minimum((ends <= slots[:, None]).sum(axis=1), ends.size - 1)
        unit, rank = order[place], slots - (ends - counts)[place]
        token = spread(token_key, forest, parent[unit], rank, counts[place])
        in_tail = jnp.where(token < 0, EMPTY, parent[unit] * vocabulary + token)
        index = jnp.where(unit < size, head_index[jnp.minimum(unit, size - 1)], in_tail)
        return jnp.where(slots < ends[-1], index, EMPTY), centre - shift
