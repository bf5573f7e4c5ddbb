"""Runs the decoder once for each distinct live prefix, however many beams and repeats hold it.

Each such prefix gets a row. An example's rows come in tiles, so that a tile reads `shared` once,
and the tiles of all examples are packed together, so that finished work costs nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.history import History, PooledHistory, put_histories, split_histories
from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.search.target import Target
from cpsbs_jax.types import Decoder, PyTree

# (log_probs [V], cache) -> what each next token adds to a sum over steps, [V] or [V, D]
PerToken = Callable[[Array, Any], Array]

# Rows in one decoder call. Wide calls do the bulk, and narrow ones what is left.
_CPU_CALLS = (64, 16)
_ACCELERATOR_CALLS = (2048, 256)
_PREFILL_BYTES = 4 << 20


class Outlook(NamedTuple):
    """What the model says of the token after one prefix."""

    log_probs: Array  # [V]
    model_offset: Array  # see Target.log_probs
    expected: Array | None  # E[per_token]
    log_coverage: Array | None


class Rows(NamedTuple):
    """Everything kept for each row. The last row stands for every finished or empty slot."""

    outlook: Outlook  # [rows, ...]
    cache: Any  # [rows, ...], with its histories emptied
    path: Array  # [rows, T]
    pool: list[Any]  # the histories' entries, [T, rows, ...]
    newest: list[Any]  # this step's, [rows, ...], on their way into the pool


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static sizes for `examples` inputs of `slots` hypotheses each."""

    tile: int
    calls: tuple[int, ...]
    rows: int
    shapes: tuple[Any, Any, Any]  # of one prefill
    pool: list[Any]  # shapes

    @classmethod
    def plan(cls, shapes: tuple, params: PyTree, examples: int, slots: int) -> "Layout":
        # A tile wastes half its rows and copies `shared` once; this size balances the two.
        # Copying and reading a byte takes about as long as 120 bytes of weights take for a row.
        copy_cost = 120 * size_in_bytes(shapes[0]) / max(size_in_bytes(params), 1)
        widest = 2 ** int(math.log2(min(max(slots / 2, 1), 16))) if examples > 1 else 1
        tile = min(2 ** int(math.log2(max(2 * slots * copy_cost, 1)) / 2), widest)
        # Room for the widest tile, so that one pool serves sources of every length.
        used = examples * math.ceil(slots / widest) * widest
        wide, narrow = _CPU_CALLS if jax.default_backend() == "cpu" else _ACCELERATOR_CALLS
        narrow = min(narrow, math.ceil(used / 16) * 16)
        calls = (wide, narrow) if used > wide - narrow else (narrow,)
        rows = math.ceil(used / narrow) * narrow + 1
        pool = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((len(leaf), rows, *leaf.shape[1:]), leaf.dtype),
            split_histories(shapes[1])[0],
        )
        return cls(tile, calls, rows, shapes, pool)


@dataclasses.dataclass(frozen=True)
class Prefixes:
    """A decoder bound to its parameters and its target, for the length of one trace."""

    decoder: Decoder
    params: PyTree
    target: Target
    per_token: PerToken | None
    layout: Layout
    max_steps: int

    def start(self, inputs: PyTree, active: Array, pool: list[Any]) -> tuple[Any, Rows]:
        """`shared` [B, ...], and rows in which row b is the empty prefix of input b."""

        def prefill(b: Array, _: Any) -> tuple[Any, Outlook, Any]:
            shared, cache, logits = self.decoder.prefill(
                self.params, take(inputs, b), self.max_steps
            )
            cache = split_histories(cache)[1]
            return shared, self._outlook(logits, cache), cache

        shared, cache, logits = self.layout.shapes
        cache = split_histories(cache)[1]
        blank = zeros((shared, jax.eval_shape(self._outlook, logits, cache), cache), active.size)
        chunk = _PREFILL_BYTES // max(size_in_bytes(shared), 1)
        shared, *first = update_live(prefill, blank, active, chunk)
        spare = self.layout.rows - active.size
        outlook, cache = jax.tree.map(
            lambda leaf: jnp.pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1)), first
        )
        only_child = jnp.full(logits.shape, -jnp.inf, jnp.float32).at[0].set(0.0)
        outlook = outlook._replace(log_probs=outlook.log_probs.at[-1].set(only_child))
        path = jnp.zeros((self.layout.rows, self.max_steps), jnp.int32)
        return shared, Rows(
            outlook,
            cache,
            path,
            pool,
            jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), pool),
        )

    def extend(
        self, shared: Any, rows: Rows, parent_row: Array, token: Array, live: Array, t: Array
    ) -> tuple[Rows, Array]:
        """Appends token [B, slots] to each live slot's prefix; returns the slots' new rows too."""
        row, first, owner, count = self._assign(parent_row, token, live)
        parent, token = parent_row.ravel()[first], token.ravel()[first]
        rows = rows._replace(
            cache=take(rows.cache, parent),
            path=rows.path[parent].at[:, t].set(jnp.arange(self.layout.rows)),
        )
        narrow = self.layout.calls[-1]
        count, done = -(-count // narrow) * narrow, jnp.int32(0)
        for width in self.layout.calls:

            def call(i: Array, rows: Rows, width: int = width, done: Array = done) -> Rows:
                return self._step(shared, rows, token, owner, t, done + i * width, width)

            calls = (count - done) // width
            rows, done = lax.fori_loop(0, calls, call, rows), done + calls * width

        # Writing to the pool in the loop that reads it would make XLA copy all of it at each call.
        def store(i: Array, pool: list[Any]) -> list[Any]:
            def append(entries: Array, newest: Array) -> Array:
                part = lax.dynamic_slice_in_dim(newest, i * narrow, narrow)[None]
                return lax.dynamic_update_slice(
                    entries, part, (t, i * narrow) + (0,) * (part.ndim - 2)
                )

            return jax.tree.map(append, pool, rows.newest)

        return rows._replace(pool=lax.fori_loop(0, count // narrow, store, rows.pool)), row

    def _assign(self, parent_row: Array, token: Array, live: Array) -> tuple[Array, ...]:
        """Each slot's row [B, slots], a slot and an input for each row [rows], and the count."""
        tile, capacity = self.layout.tile, self.layout.rows
        slot = jnp.arange(live.size).reshape(live.shape)
        parent_row = jnp.where(live, parent_row, capacity)
        parent_row, token, slot = lax.sort((parent_row, token, slot), num_keys=2)
        live = parent_row < capacity
        new = live & ((jnp.diff(parent_row, prepend=-1) != 0) | (jnp.diff(token, prepend=-1) != 0))
        used = -(-new.sum(axis=1) // tile) * tile
        row = (jnp.cumsum(used) - used)[:, None] + jnp.cumsum(new, axis=1) - 1
        row = jnp.where(live, row, capacity - 1)
        first = jnp.zeros(capacity, jnp.int32).at[row].max(slot)
        by_slot = jnp.zeros(live.size, jnp.int32).at[slot].set(row).reshape(live.shape)
        return by_slot, first, first // live.shape[1], used.sum()

    def _step(
        self, shared: Any, rows: Rows, token: Array, owner: Array, t: Array, at: Array, width: int
    ) -> Rows:
        """One decoder call, on the rows from `at` to `at + width`."""

        def one(shared: Any, cache: Any, path: Array, token: Array) -> tuple[Any, ...]:
            histories: list[History] = [PooledHistory(entries, path) for entries in rows.pool]
            cache = put_histories(cache, histories)
            cache, logits = self.decoder.step(self.params, shared, cache, token, t)
            entries, cache = split_histories(cache)
            return self._outlook(logits, cache), cache, entries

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
        outlook, cache, newest = jax.tree.map(put, (rows.outlook, rows.cache, rows.newest), results)
        return rows._replace(outlook=outlook, cache=cache, newest=newest)

    def _outlook(self, logits: Array, cache: Any) -> Outlook:
        with jax.named_scope("log_softmax"):
            log_probs, offset = self.target.log_probs(logits)
        expected = None
        if self.per_token is not None:
            values = jnp.asarray(self.per_token(log_probs, cache), jnp.float32).T
            expected = jnp.where(log_probs > -jnp.inf, jnp.exp(log_probs) * values, 0).sum(axis=-1)
        coverage = self.decoder.coverage(cache) if hasattr(self.decoder, "coverage") else None
        if coverage is not None:
            coverage = jnp.log(jnp.clip(coverage, 1e-30, 1)).sum()
        return Outlook(log_probs, offset, expected, coverage)
