"""Lets the rows of one call, which come from several lanes, read their inputs' `shared`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from cpsbs_jax.common.history import PerInput, Result
from cpsbs_jax.search.chunks import size_in_bytes, take, zeros
from cpsbs_jax.types import PyTree

ROWS = "rows"  # the name of the axis that a call is vmapped over
_TILE = 16  # rows of one lane that read its value together
_SMALL_BYTES = 1 << 15  # a value up to this size is quicker to copy for each row
_MOST_COPIED_BYTES = 1 << 16  # with more to copy for each row, sharing the rows would not pay


class _ByLane(PerInput):
    """The values of all lanes. A lane's rows are side by side in the call, and read it together."""

    lanes: Array  # of each row in the call
    tile: int = struct.field(pytree_node=False)

    def read(self, function: Callable[[PyTree, PyTree], Result], per_row: PyTree) -> Result:
        count, tile = self.lanes.size, self.tile
        every = lax.all_gather(per_row, ROWS)

        def read_tile(start: Array) -> tuple[PyTree, Array]:
            """The results from row `start` on, and how many of them are of that row's lane."""
            rows, lane = jnp.minimum(start + jnp.arange(tile), count - 1), self.lanes[start]
            value = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, lane, 0, False), self.value)
            tiled = jax.vmap(function, (None, 0))(value, take(every, rows))
            return tiled, (self.lanes[rows] == lane).sum(dtype=jnp.int32)

        def step(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            start, results = carry
            tiled, right = read_tile(start)
            # The tiles that follow write over the rows of other lanes.
            return start + right, jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0),
                results,
                tiled,
            )

        one = jax.eval_shape(lambda: take(read_tile(jnp.int32(0))[0], 0))
        start = jnp.int32(0), zeros(one, count + tile)
        results = lax.while_loop(lambda carry: carry[0] < count, step, start)[1]
        return take(results, lax.axis_index(ROWS))


def in_tiles(lanes: Array, rows_in_lane: int) -> Callable[[PyTree], PerInput]:
    """For `shared_of`, in a call whose rows are in `lanes`, with each lane's side by side."""
    return lambda value: _ByLane(value, lanes, min(rows_in_lane, _TILE))


def shared_of(shared: PyTree, lane: Array, uncopied: Callable[[PyTree], PerInput]) -> PyTree:
    """What a row in `lane` sees of shared [B, ...]. It reads a large part through `uncopied`."""

    def of_part(part: PyTree) -> PyTree:
        count = min(map(len, jax.tree.leaves(part)), default=1)
        if count == 1:
            return take(part, 0)
        if isinstance(part, PerInput) and size_in_bytes(part) > count * _SMALL_BYTES:
            return uncopied(part.value)
        return take(part, lane)

    return jax.tree.map(of_part, shared, is_leaf=_is_per_input)


def copies_much(shared: PyTree) -> bool:
    """Whether `shared_of` would copy a large part of one input's `shared` for each row."""
    parts = jax.tree.leaves(shared, is_leaf=_is_per_input)
    return size_in_bytes([part for part in parts if not _is_per_input(part)]) > _MOST_COPIED_BYTES


def _is_per_input(node: object) -> bool:
    return isinstance(node, PerInput)
