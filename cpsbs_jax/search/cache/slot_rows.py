"""An accelerator's cache: each slot has one row, and all rows go in one call.

A parent's first child goes on in the parent's row, which is written in place. Any other child
copies that row into one that has no child. Nothing else is ever moved.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.history import History, StoredHistory
from cpsbs_jax.search.cache.base import Axis, Cache, Children, Stepper
from cpsbs_jax.search.chunks import for_live, take, zeros
from cpsbs_jax.types import PyTree

_COPIES_AT_ONCE = 16


class SlotRows(Cache):
    @staticmethod
    def axes(lanes: Axis, rows: Axis, room: Axis, *entry: Axis) -> tuple[Axis, ...]:
        # Heads come before positions, or XLA would transpose the whole cache at each step.
        return lanes, rows, *entry[:-1], room, *entry[-1:]

    @classmethod
    def blank(cls, shapes: Cache) -> Self:
        # Attention multiplies the entries that it hides by zero, so they must be finite.
        return zeros(shapes)

    def extend(self, stepper: Stepper, children: Children) -> tuple[Self, Array]:
        row_of_slot = jax.vmap(_assign)(children.parent_row, children.live)
        parent, token, live = jax.vmap(_by_row)(row_of_slot, children[:3])
        entries = _copy_forks(self.entries, parent, live & (children.t > 0)[:, None])

        def of_row(shared: PyTree, t: Array, state: PyTree, stored: list, token: Array) -> PyTree:
            in_order = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, _time_axis(leaf), 0), stored)
            histories: list[History] = [StoredHistory(each) for each in in_order]
            return stepper.step(shared, state, histories, token, t)

        of_lane = jax.vmap(of_row, (None, None, 0, 0, 0))
        state = jax.vmap(take)(self.state, parent)
        prediction, state, newest = jax.vmap(of_lane)(
            self.shared, children.t, state, entries, token
        )
        entries = jax.tree.map(lambda old, new: _write(old, new, children.t, live), entries, newest)
        return self.replace(prediction=prediction, state=state, entries=entries), row_of_slot


def _time_axis(row: Array) -> int:
    """Where `axes` puts the positions, in one row's entries."""
    return max(row.ndim - 2, 0)


def _assign(parent_row: Array, live: Array) -> Array:
    """A different row for each slot of one lane."""
    rows = live.size
    slot = jnp.arange(rows, dtype=jnp.int32)
    first_child = jnp.full(rows, rows, jnp.int32).at[parent_row].min(jnp.where(live, slot, rows))
    inherits = first_child[parent_row] == slot
    childless_rows = jnp.argsort(first_child < rows).astype(jnp.int32)
    return jnp.where(inherits, parent_row, childless_rows[jnp.cumsum(~inherits) - 1])


def _by_row(row_of_slot: Array, by_slot: PyTree) -> PyTree:
    return take(by_slot, jnp.argsort(row_of_slot))


def _copy_forks(entries: list[PyTree], parent: Array, has_past: Array) -> list[PyTree]:
    """Gives each row [lanes, rows] that `has_past` the entries of its `parent` row."""
    lanes, rows = parent.shape

    def copy(index: Array, wanted: Array, entries: list[PyTree]) -> list[PyTree]:
        lane, row = jnp.divmod(index, rows)
        source, into = (lane, parent[lane, row]), (jnp.where(wanted, lane, lanes), row)
        return jax.tree.map(lambda leaf: leaf.at[into].set(leaf[source], mode="drop"), entries)

    forks = has_past & (parent != jnp.arange(rows))
    return for_live(copy, entries, forks.ravel(), _COPIES_AT_ONCE)


def _write(entries: Array, newest: Array, t: Array, live: Array) -> Array:
    """Puts each live row's `newest` entry at its lane's position t."""

    def of_row(stored: Array, new: Array, at: Array) -> Array:
        before = (slice(None),) * _time_axis(stored)
        return stored.at[(*before, at)].set(new.astype(stored.dtype), mode="drop")

    past_the_end = jnp.iinfo(jnp.int32).max
    return jax.vmap(jax.vmap(of_row))(entries, newest, jnp.where(live, t[:, None], past_the_end))
