"""A cache entry for each generated token, which the beam loop stores once and never reorders."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from cpsbs_jax.hardware import tuning

Carry = TypeVar("Carry")
# (carry, entries [n, ...], their positions [n], which of them count [n]) -> carry
Visit = Callable[[Carry, Any, Array, Array], Carry]

_BLOCK = 8


class History(struct.PyTreeNode):
    """Entries [T, ...] of one hypothesis. `prefill` leaves it blank, and step t writes entry t."""

    entries: Any

    def write(self, t: Array, entry: Any) -> "History":
        return History(jax.tree.map(lambda old, new: old.at[t].set(new), self.entries, entry))

    def fold(self, t: Array, visit: Visit[Carry], carry: Carry) -> Carry:
        """Passes the entries before t through `visit`, in blocks of any size."""
        positions = jnp.arange(len(jax.tree.leaves(self.entries)[0]))
        return visit(carry, self.entries, positions, positions < t)


class PooledHistory(History):
    """What `step` is given: every row's entries [T, rows, ...], and one path through them."""

    path: Array  # [T]: the row that held this hypothesis's prefix at each step

    def write(self, t: Array, entry: Any) -> History:
        # Only the new entry goes back. The loop puts it into the pool.
        return History(entry)

    def fold(self, t: Array, visit: Visit[Carry], carry: Carry) -> Carry:
        def visit_at(positions: Array, carry: Carry) -> Carry:
            # What lies at t and beyond is left from other runs, and could be NaN.
            filled = jnp.minimum(positions, t - 1)
            entries = jax.tree.map(lambda pool: pool[filled, self.path[filled]], self.entries)
            if not tuning().piecewise:  # it reads at t = 0 too, when nothing is filled
                entries = jax.tree.map(lambda leaf: jnp.where(t > 0, leaf, 0), entries)
            return visit(carry, entries, positions, positions < t)

        def visit_block(block: Array, carry: Carry) -> Carry:
            return visit_at(block * _BLOCK + jnp.arange(_BLOCK), carry)

        if not tuning().piecewise:
            return visit_at(jnp.arange(self.path.size), carry)
        return lax.fori_loop(0, -(-t // _BLOCK), visit_block, carry)


def split_histories(cache: Any) -> tuple[list[Any], Any]:
    """The entries of each History in a cache, and the cache with them emptied."""
    nodes = jax.tree.leaves(cache, is_leaf=_is_history)
    entries = [node.entries for node in nodes if _is_history(node)]
    return entries, put_histories(cache, [History(None)] * len(entries))


def put_histories(cache: Any, histories: list[History]) -> Any:
    """The cache with its History nodes replaced, in order."""
    queue = iter(histories)
    return jax.tree.map(
        lambda node: next(queue) if _is_history(node) else node, cache, is_leaf=_is_history
    )


def _is_history(node: Any) -> bool:
    return isinstance(node, History)
