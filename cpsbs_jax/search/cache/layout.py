"""The static sizes of a batch's cache, from shapes alone."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, cast

import jax

from cpsbs_jax.hardware import tuning
from cpsbs_jax.history import split_histories
from cpsbs_jax.types import Decoder, PyTree

Shapes = tuple[PyTree, PyTree, jax.ShapeDtypeStruct]  # of one prefill: shared, cache, logits


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def prefill_shapes(decoder: Decoder, params: PyTree, inputs: PyTree, steps: int) -> Shapes:
    """The shapes for one of inputs [B, ...]; `params` and `inputs` may be shapes alone."""
    params, inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (params, inputs)
    )
    one = jax.tree.map(lambda x: x.update(shape=x.shape[1:]), inputs)
    leaves, structure = jax.tree.flatten((params, one))
    return _prefill_shapes(cast(Hashable, decoder), structure, tuple(leaves), steps)


@functools.lru_cache(maxsize=64)
def _prefill_shapes(decoder: Any, structure: Any, leaves: tuple, steps: int) -> Shapes:
    return jax.eval_shape(lambda p, x: decoder.prefill(p, x, steps), *structure.unflatten(leaves))


@dataclasses.dataclass(frozen=True)
class Layout:
    """An example's rows come in tiles, so that a tile reads `shared` once."""

    tile: int
    calls: tuple[int, ...]
    rows: int
    shapes: Shapes
    pool: list[PyTree]  # shapes

    @classmethod
    def plan(
        cls,
        decoder: Decoder,
        params: PyTree,
        inputs: PyTree,
        runs: tuple[int, ...],
        k: int,
        steps: int,
    ) -> "Layout":
        """The layout for runs [B, R] of width k."""
        shapes = prefill_shapes(decoder, params, inputs, steps)
        examples, slots = runs[0], runs[1] * k
        # A tile wastes half its rows and copies `shared` once; this size balances the two.
        # Copying and reading a byte takes about as long as 120 bytes of weights take for a row.
        copy_cost = 120 * size_in_bytes(shapes[0]) / max(size_in_bytes(params), 1)
        widest = 2 ** int(math.log2(min(max(slots / 2, 1), 16))) if examples > 1 else 1
        tile = min(2 ** int(math.log2(max(2 * slots * copy_cost, 1)) / 2), widest)
        # Room for the widest tile, so that one pool serves sources of every length.
        used = examples * math.ceil(slots / widest) * widest
        wide, narrow = tuning().calls
        narrow = min(narrow, math.ceil(used / 16) * 16)
        calls = (wide, narrow) if used > wide - narrow else (narrow,)
        rows = math.ceil(used / narrow) * narrow + 1
        pool = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((len(leaf), rows, *leaf.shape[1:]), leaf.dtype),
            split_histories(shapes[1])[0],
        )
        return cls(tile, calls, rows, shapes, pool)
