"""An accelerator's cache: each slot has one row, and all rows go in one call.

A parent's first child goes on in the parent's row, which is written in place. Any other child
copies that row into one that has no child. Nothing else is ever moved.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.history import History, StoredHistory
from cpsbs_jax.search.cache.base import Axis, Cache, Children, Stepper
from cpsbs_jax.search.chunks import for_live, take, zeros
from cpsbs_jax.search.steps import Prediction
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
        row_of_slot, (parent, token, live, t) = in_rows(children)
        lanes, rows = parent.shape
        forks = live & (t > 0)[:, None] & (parent != jnp.arange(rows))
        entries = copy_rows(self.entries, parent + rows * jnp.arange(lanes)[:, None], forks)
        of_lane = jax.vmap(functools.partial(step_row, stepper), (None, None, 0, 0, 0))
        state = jax.vmap(take)(self.state, parent)
        prediction, state, newest = jax.vmap(of_lane)(self.shared, t, state, entries, token)
        entries = write(entries, newest, t, live)
        return self.replace(prediction=prediction, state=state, entries=entries), row_of_slot


def in_rows(children: Children) -> tuple[Array, Children]:
    """Each slot's row [lanes, rows], and the children in the order of those rows."""
    row_of_slot = jax.vmap(_assign)(children.parent_row, children.live)
    parent, token, live = jax.vmap(take)(children[:3], jnp.argsort(row_of_slot))
    return row_of_slot, Children(parent, token, live, children.t)


def step_row(
    stepper: Stepper, shared: PyTree, t: Array, state: PyTree, stored: list[PyTree], token: Array
) -> tuple[Prediction, PyTree, list[PyTree]]:
    """`Stepper.step` on one row's entries, as they are stored."""
    in_order = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, _time_axis(leaf), 0), stored)
    histories: list[History] = [StoredHistory(each) for each in in_order]
    return stepper.step(shared, state, histories, token, t)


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


def copy_rows(entries: list[PyTree], source: Array, is_wanted: Array) -> list[PyTree]:
    """Gives each wanted row [lanes, rows] the entries of its `source`, counted over all lanes."""
    lanes, rows = source.shape

    def copy(index: Array, wanted: Array, entries: list[PyTree]) -> list[PyTree]:
        lane, row = jnp.divmod(index, rows)
        origin, into = jnp.divmod(source[lane, row], rows), (jnp.where(wanted, lane, lanes), row)
        return jax.tree.map(lambda leaf: leaf.at[into].set(leaf[origin], mode="drop"), entries)

    return for_live(copy, entries, is_wanted.ravel(), _COPIES_AT_ONCE)


def write(entries: list[PyTree], newest: list[PyTree], t: Array, live: Array) -> list[PyTree]:
    """Puts the `newest` entries of each live row [lanes, rows] at its lane's position t."""

    def of_row(stored: Array, new: Array, at: Array) -> Array:
        before = (slice(None),) * _time_axis(stored)
        return stored.at[(*before, at)].set(new.astype(stored.dtype), mode="drop")

    past_the_end = jnp.iinfo(jnp.int32).max
    at = jnp.where(live, t[:, None], past_the_end)
    return jax.tree.map(lambda old, new: jax.vmap(jax.vmap(of_row))(old, new, at), entries, newest)
