"""A CPU's cache: the decoder runs once for each distinct live prefix, and nothing is ever copied.

At each step an input's distinct prefixes take the first rows of its lane, however many beams and
repeats hold them. Their entries go into a pool, and a prefix keeps only its path through the pool.
The rows in use are packed into a few calls, so finished work costs nothing.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.history import Carry, History, StoredHistory, Visit
from cpsbs_jax.search.cache import packed
from cpsbs_jax.search.cache.base import Axis, Cache, Children, Stepper
from cpsbs_jax.search.chunks import take, zeros
from cpsbs_jax.types import PyTree

# Rows in one decoder call. Wide calls do the bulk, and narrow ones what is left.
_WIDE, _NARROW = 64, 16
_WORTH_WIDE = 33  # from this many rows, a wide call that is partly empty beats narrow ones
_BLOCK = 8  # positions that attention reads at a time


class PooledHistory(StoredHistory):
    """The whole pool [lanes, room, rows, ...], and one prefix's way through it."""

    lane: Array
    path: Array  # [room]: the row that held this prefix at each step
    longest: Array  # the largest t in this call

    def fold(self, t: Array, visit: Visit[Carry], carry: Carry) -> Carry:
        def visit_block(block: Array, carry: Carry) -> Carry:
            positions = block * _BLOCK + jnp.arange(_BLOCK)
            # What lies at t and beyond was never written, and could be NaN.
            filled = jnp.clip(positions, 0, t - 1)
            entries = take(self.entries, (self.lane, filled, self.path[filled]))
            entries = jax.tree.map(lambda leaf: jnp.where(t > 0, leaf, 0), entries)
            return visit(carry, entries, positions, positions < t)

        return lax.fori_loop(0, -(-self.longest // _BLOCK), visit_block, carry)


class _Work(NamedTuple):
    """The rows in use, packed together lane by lane, and then copies of the last."""

    lane: Array
    row: Array
    token: Array
    t: Array
    wanted: Array  # False in the copies

    @property
    def place(self) -> tuple[Array, Array]:
        """Where results go. That of a copy is out of bounds, so they are dropped."""
        return jnp.where(self.wanted, self.lane, jnp.iinfo(jnp.int32).max), self.row


class Pool(Cache):
    path: PyTree = None  # [lanes, rows, room]

    @staticmethod
    def axes(lanes: Axis, rows: Axis, room: Axis, *entry: Axis) -> tuple[Axis, ...]:
        return lanes, room, rows, *entry

    @classmethod
    def shapes(cls, one: Cache, lanes: int, rows: int, room: int) -> Self:
        path = jax.ShapeDtypeStruct((lanes, rows, room), jnp.int32)
        return super().shapes(one, lanes, rows, room).replace(path=path)

    @classmethod
    def blank(cls, shapes: Cache) -> Self:
        entries = jax.tree.map(lambda leaf: lax.empty(leaf.shape, leaf.dtype), shapes.entries)
        return zeros(shapes.replace(entries=[])).replace(entries=entries)

    def extend(self, stepper: Stepper, children: Children) -> tuple[Self, Array]:
        row_of_slot, slot_of_row, used = jax.vmap(_assign)(*children[:3])
        parent, token = jax.vmap(take)(children[:2], slot_of_row)
        path = jax.vmap(_longer_paths)(self.path, parent, children.t)
        cache = self.replace(state=jax.vmap(take)(self.state, parent), path=path)
        work = _pack(used, token, children.t)
        count = used.sum(dtype=jnp.int32)
        cache, newest = cache._run(stepper, work, count)

        # Writing to the pool in the loop that reads it would make XLA copy all of it at each call.
        def store(i: Array, entries: list[PyTree]) -> list[PyTree]:
            part, new = _window((work, newest), i * _NARROW, _NARROW)
            lane, row = part.place
            return _put(entries, (lane, part.t, row), new)

        entries = lax.fori_loop(0, -(-count // _NARROW), store, cache.entries)
        return cache.replace(entries=entries), row_of_slot

    def _run(self, stepper: Stepper, work: _Work, count: Array) -> tuple[Self, list[PyTree]]:
        """Runs the decoder on the first `count` rows of `work`; also gives their new entries."""
        size = work.lane.size
        newest = jax.tree.map(lambda x: lax.empty((size, *x.shape[3:]), x.dtype), self.entries)
        tables, done = (self.prediction, self.state, newest), jnp.int32(0)
        for width in (_WIDE, _NARROW) if size >= _WIDE else (_NARROW,):

            def call(i: Array, tables: tuple, width: int = width, done: Array = done) -> tuple:
                at = done + i * width
                part = _window(work, at, width)
                *results, new = self._call(stepper, part, tables[1])
                newest = jax.tree.map(lambda old, rows: _put_window(old, rows, at), tables[2], new)
                return *_put(tables[:2], part.place, tuple(results)), newest

            least = _WORTH_WIDE if width == _WIDE else 1
            calls = (count - done - least + width) // width
            tables, done = lax.fori_loop(0, calls, call, tables), done + calls * width
        prediction, state, newest = tables
        return self.replace(prediction=prediction, state=state), newest

    def _call(self, stepper: Stepper, work: _Work, states: PyTree) -> tuple[PyTree, ...]:
        longest, rows = work.t.max(), self.path.shape[1]

        def of_row(one: _Work) -> tuple[PyTree, ...]:
            state, path = take((states, self.path), (one.lane, one.row))
            histories: list[History] = [
                PooledHistory(entries, one.lane, path, longest) for entries in self.entries
            ]
            shared = packed.shared_of(self.shared, one.lane, packed.in_tiles(work.lane, rows))
            return stepper.step(shared, state, histories, one.token, one.t)

        return jax.vmap(of_row, axis_name=packed.ROWS)(work)


def _assign(parent_row: Array, token: Array, live: Array) -> tuple[Array, Array, Array]:
    """For one lane: each slot's row, a slot for each row, and how many rows are in use."""
    rows = live.size
    # Sorting puts equal prefixes side by side, and the slots that are not live last.
    keys = jnp.where(live, parent_row, rows), token, jnp.arange(rows, dtype=jnp.int32)
    parent_row, token, slot = lax.sort(keys, num_keys=2)
    differs = (jnp.diff(parent_row, prepend=-1) != 0) | (jnp.diff(token, prepend=-1) != 0)
    row = jnp.cumsum(differs, dtype=jnp.int32) - 1
    blank = jnp.zeros(rows, jnp.int32)
    used = (differs & (parent_row < rows)).sum(dtype=jnp.int32)
    return blank.at[slot].set(row), blank.at[row].max(slot), used


def _longer_paths(path: Array, parent: Array, t: Array) -> Array:
    rows = jnp.arange(parent.size, dtype=jnp.int32)[:, None]
    return jnp.where(jnp.arange(path.shape[1]) == t, rows, path[parent])


def _pack(used: Array, token: Array, t: Array) -> _Work:
    """The first used[lane] rows of each lane. Lanes of like length go into the same call."""
    order = jnp.argsort(-t).astype(jnp.int32)
    ends = jnp.cumsum(used[order])
    width = _WIDE if token.size >= _WORTH_WIDE else _NARROW
    size = -(-token.size // width) * width
    # A wide call on all of the work would not depend on its loop. XLA would then move it out of
    # the loop, and make it at every step, even for a single row.
    places = jnp.arange(size + (size == _WIDE), dtype=jnp.int32)
    index = jnp.minimum(places, ends[-1] - 1)
    rank = jnp.searchsorted(ends, index, side="right", method="compare_all")
    lane = order[rank]
    row = index - (ends[rank] - used[lane])
    return _Work(lane, row, token[lane, row], t[lane], places < ends[-1])


def _window(tree: PyTree, at: Array, width: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, at, width), tree)


def _put_window(old: Array, new: Array, at: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), at, axis=0)


def _put(tree: PyTree, place: tuple[Array, ...], values: PyTree) -> PyTree:
    return jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), tree, values)
