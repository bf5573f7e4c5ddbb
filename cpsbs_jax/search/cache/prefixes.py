"""Runs the decoder once for each distinct live prefix, however many beams and repeats hold it.

Each such prefix gets a row. An example's rows come in tiles, so that a tile reads `shared` once,
and the tiles of all examples are packed together, so that finished work costs nothing.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.history import History, PooledHistory, put_histories, split_histories
from cpsbs_jax.search import steps
from cpsbs_jax.search.cache.layout import Layout, size_in_bytes
from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.search.steps import Prediction, Rules
from cpsbs_jax.types import Decoder, HasCoverage, PyTree

# Inputs are read a few at a time: as many as keep their results, and their pairs of positions
# under attention, within these.
_PREFILL_BYTES = 4 << 20
_PREFILL_PAIRS = 1 << 20


class Rows(NamedTuple):
    """Everything kept for each row. The last row stands for every finished or empty slot."""

    prediction: Prediction  # [rows, ...]
    cache: PyTree  # [rows, ...], with its histories emptied
    path: Array  # [rows, T]
    pool: list[PyTree]  # the histories' entries, [T, rows, ...]
    newest: list[PyTree]  # this step's, [rows, ...], on their way into the pool


@dataclasses.dataclass(frozen=True)
class Prefixes:
    """A decoder bound to its parameters and the rules, for the length of one trace."""

    decoder: Decoder
    params: PyTree
    rules: Rules
    layout: Layout

    def start(self, inputs: PyTree, active: Array, pool: list[PyTree]) -> tuple[PyTree, Rows]:
        """`shared` [B, ...], and rows in which row b is the empty prefix of input b."""
        max_steps = self.rules.max_steps

        def prefill(b: Array, _: PyTree) -> tuple[PyTree, Prediction, PyTree]:
            shared, cache, logits = self.decoder.prefill(self.params, take(inputs, b), max_steps)
            cache = split_histories(cache)[1]
            return shared, self._predict(logits, cache), cache

        def with_spare_rows(leaf: Array) -> Array:
            return jnp.pad(leaf, [(0, self.layout.rows - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))

        shared, cache, logits = self.layout.shapes
        cache = split_histories(cache)[1]
        one_prediction = jax.eval_shape(self._predict, logits, cache)
        blank = zeros((shared, one_prediction, cache), active.size)
        length = max((x.shape[1] for x in jax.tree.leaves(inputs) if x.ndim > 1), default=1)
        chunk = min(
            _PREFILL_BYTES // max(size_in_bytes(shared), 1), _PREFILL_PAIRS // max(length, 1) ** 2
        )
        shared, *first = update_live(prefill, blank, active, chunk)
        prediction, cache = jax.tree.map(with_spare_rows, first)
        prediction = jax.tree.map(
            lambda table, idle: table.at[-1].set(idle), prediction, steps.idle(one_prediction)
        )
        path = jnp.zeros((self.layout.rows, max_steps), jnp.int32)
        newest = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype), pool)
        return shared, Rows(prediction, cache, path, pool, newest)

    def extend(
        self, shared: PyTree, rows: Rows, parent_row: Array, token: Array, live: Array, t: Array
    ) -> tuple[Rows, Array]:
        """Appends token [B, slots] to each live slot's prefix; returns the slots' new rows too."""
        row, first, owner, count = self._assign(parent_row, token, live)
        parent, token = parent_row.ravel()[first], token.ravel()[first]
        rows = rows._replace(
            cache=take(rows.cache, parent),
            path=rows.path[parent].at[:, t].set(jnp.arange(self.layout.rows, dtype=jnp.int32)),
        )
        narrow = self.layout.calls[-1]
        count, done = -(-count // narrow) * narrow, jnp.int32(0)
        for width in self.layout.calls:

            def call(i: Array, rows: Rows, width: int = width, done: Array = done) -> Rows:
                return self._step(shared, rows, token, owner, t, done + i * width, width)

            calls = (count - done) // width
            rows, done = lax.fori_loop(0, calls, call, rows), done + calls * width

        # Writing to the pool in the loop that reads it would make XLA copy all of it at each call.
        def store(i: Array, pool: list[PyTree]) -> list[PyTree]:
            def append(entries: Array, newest: Array) -> Array:
                part = lax.dynamic_slice_in_dim(newest, i * narrow, narrow)[None]
                corner = (t, i * narrow) + (0,) * (part.ndim - 2)
                return lax.dynamic_update_slice(entries, part, list(map(jnp.int32, corner)))

            return jax.tree.map(append, pool, rows.newest)

        return rows._replace(pool=lax.fori_loop(0, count // narrow, store, rows.pool)), row

    def _assign(self, parent_row: Array, token: Array, live: Array) -> tuple[Array, ...]:
        """Each slot's row [B, slots], a slot and an input for each row [rows], and the count."""
        tile, capacity = self.layout.tile, self.layout.rows
        slot = jnp.arange(live.size, dtype=jnp.int32).reshape(live.shape)
        # Sorting puts equal prefixes side by side, and the slots that are not live last.
        parent_row = jnp.where(live, parent_row, capacity)
        parent_row, token, slot = lax.sort((parent_row, token, slot), num_keys=2)
        live = parent_row < capacity
        differs = (jnp.diff(parent_row, prepend=-1) != 0) | (jnp.diff(token, prepend=-1) != 0)
        opens_row = live & differs
        rows_of_input = -(-opens_row.sum(axis=1, dtype=jnp.int32) // tile) * tile
        first_row = jnp.cumsum(rows_of_input) - rows_of_input
        row = first_row[:, None] + jnp.cumsum(opens_row, axis=1, dtype=jnp.int32) - 1
        row = jnp.where(live, row, capacity - 1)
        slot_of_row = jnp.zeros(capacity, jnp.int32).at[row].max(slot)
        row_of_slot = jnp.zeros(live.size, jnp.int32).at[slot].set(row).reshape(live.shape)
        count = rows_of_input.sum(dtype=jnp.int32)
        return row_of_slot, slot_of_row, slot_of_row // live.shape[1], count

    def _step(
        self,
        shared: PyTree,
        rows: Rows,
        token: Array,
        owner: Array,
        t: Array,
        at: Array,
        width: int,
    ) -> Rows:
        """One decoder call, on the rows from `at` to `at + width`."""

        def one(shared: PyTree, cache: PyTree, path: Array, token: Array) -> tuple[PyTree, ...]:
            histories: list[History] = [PooledHistory(entries, path) for entries in rows.pool]
            cache = put_histories(cache, histories)
            cache, logits = self.decoder.step(self.params, shared, cache, token, t)
            entries, cache = split_histories(cache)
            return self._predict(logits, cache), cache, entries

        def window(leaf: Array) -> Array:
            return lax.dynamic_slice_in_dim(leaf, at, width)

        def put(old: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(old, new, at, axis=0)

        arguments = jax.tree.map(window, (rows.cache, rows.path, token))
        over_rows = jax.vmap(one, (None, 0, 0, 0))
        if all(len(leaf) == 1 for leaf in jax.tree.leaves(shared)):
            results = over_rows(jax.tree.map(lambda leaf: leaf[0], shared), *arguments)
        else:
            tile = self.layout.tile
            tiled = jax.tree.map(lambda leaf: leaf.reshape(-1, tile, *leaf.shape[1:]), arguments)
            results = jax.tree.map(
                lambda leaf: leaf.reshape(width, *leaf.shape[2:]),
                jax.vmap(over_rows)(take(shared, window(owner)[::tile]), *tiled),
            )
        tables = rows.prediction, rows.cache, rows.newest
        prediction, cache, newest = jax.tree.map(put, tables, results)
        return rows._replace(prediction=prediction, cache=cache, newest=newest)

    def _predict(self, logits: Array, cache: PyTree) -> Prediction:
        coverage = self.decoder.coverage(cache) if isinstance(self.decoder, HasCoverage) else None
        return steps.predict(self.rules, logits, cache, coverage)
