"""Two wrappers for the large parts of a decoder's cache, which let the loop store them well."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from cpsbs_jax.types import PyTree

Carry = TypeVar("Carry")
Result = TypeVar("Result")
# (carry, entries [n, ...], their positions [n], which of them count [n]) -> carry
Visit = Callable[[Carry, PyTree, Array, Array], Carry]


class History(struct.PyTreeNode):
    """Entries [T, ...] of one hypothesis. `prefill` leaves it blank, and step t writes entry t."""

    entries: PyTree

    def write(self, t: Array, entry: PyTree) -> "History":
        """The history with `entry`, whose arrays lack the axis T, at position t."""
        return History(jax.tree.map(lambda old, new: old.at[t].set(new), self.entries, entry))

    def fold(self, t: Array, visit: Visit[Carry], carry: Carry) -> Carry:
        """Passes the entries before t through `visit`, in blocks of any size."""
        positions = jnp.arange(len(jax.tree.leaves(self.entries)[0]))
        return visit(carry, self.entries, positions, positions < t)


class StoredHistory(History):
    """What the loop gives to `step`. Only the new entry goes back, and the loop stores it."""

    def write(self, t: Array, entry: PyTree) -> History:
        return History(entry)


class PerInput(struct.PyTreeNode):
    """A large part of `shared`, such as a prompt's keys, which is never copied for a hypothesis."""

    value: PyTree

    def read(self, function: Callable[[PyTree, PyTree], Result], per_row: PyTree) -> Result:
        """`function(value, per_row)`. All that depends on the hypothesis must be in `per_row`."""
        return function(self.value, per_row)


def split_histories(cache: PyTree) -> tuple[list[PyTree], PyTree]:
    """The entries of each History in a cache, and the cache with them emptied."""
    nodes = jax.tree.leaves(cache, is_leaf=_is_history)
    entries = [node.entries for node in nodes if _is_history(node)]
    return entries, put_histories(cache, [History(None)] * len(entries))


def put_histories(cache: PyTree, histories: list[History]) -> PyTree:
    """The cache with its History nodes replaced, in order."""
    queue = iter(histories)
    return jax.tree.map(
        lambda node: next(queue) if _is_history(node) else node, cache, is_leaf=_is_history
    )


def _is_history(node: object) -> bool:
    return isinstance(node, History)
