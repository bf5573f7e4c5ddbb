"""What the caches have in common.

A batch has a *lane* for each input. A lane has as many *rows* as its runs have slots, and a row
holds one prefix. Its histories have *room* for so many tokens, which can be fewer than the limit.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
from flax import struct
from jax import Array

from cpsbs_jax.common.history import History, put_histories, split_histories
from cpsbs_jax.search import steps
from cpsbs_jax.search.steps import Prediction, Rules
from cpsbs_jax.types import Decoder, HasCoverage, PyTree

Axis = TypeVar("Axis")


class Children(NamedTuple):
    """The new beams of every lane, slot by slot."""

    parent_row: Array  # [lanes, rows]
    token: Array  # [lanes, rows]
    live: Array  # [lanes, rows]
    t: Array  # [lanes]: the number of these tokens, from 0


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A decoder bound to its parameters and the rules, for the length of one trace."""

    decoder: Decoder
    params: PyTree
    rules: Rules
    gather: Callable[[Array], Array] = lambda logits: logits  # if they lie on several devices

    def step(
        self, shared: PyTree, state: PyTree, histories: list[History], token: Array, t: Array
    ) -> tuple[Prediction, PyTree, list[PyTree]]:
        """One row's next prediction, its next state, and the new entry of each history."""
        cache = put_histories(state, histories)
        cache, logits = self.decoder.step(self.params, shared, cache, token, t)
        entries, state = split_histories(cache)
        return self.predict(self.gather(logits), state), state, entries

    def predict(self, logits: Array, state: PyTree) -> Prediction:
        coverage = self.decoder.coverage(state) if isinstance(self.decoder, HasCoverage) else None
        return steps.predict(self.rules, logits, state, coverage)


class Cache(struct.PyTreeNode):
    """Every array has a leading axis of lanes."""

    shared: PyTree  # [lanes, ...]
    prediction: Prediction  # [lanes, rows, ...]
    state: PyTree  # [lanes, rows, ...]: the decoder's cache, with its histories emptied
    entries: list[PyTree]  # of the histories, laid out by `axes`

    @staticmethod
    def axes(lanes: Axis, rows: Axis, room: Axis, *entry: Axis) -> tuple[Axis, ...]:
        """The order in which the axes of a history's entries are stored."""
        raise NotImplementedError

    @classmethod
    def blank(cls, shapes: "Cache") -> Self:
        """An empty cache of these shapes."""
        raise NotImplementedError

    @classmethod
    def shapes(cls, one: "Cache", lanes: int, rows: int, room: int) -> Self:
        """The shapes of a cache, from those of `one` row of one lane, with entries [T, ...]."""

        def with_leading(tree: PyTree, *leading: int) -> PyTree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape, x.dtype), tree)

        def stored(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(cls.axes(lanes, rows, room, *x.shape[1:]), x.dtype)

        prediction, state = with_leading((one.prediction, one.state), lanes, rows)
        entries = jax.tree.map(stored, one.entries)
        return cls(with_leading(one.shared, lanes), prediction, state, entries)

    @property
    def places(self) -> int | None:
        """How many rows can be live at once, if not all can."""
        return None

    def extend(self, stepper: Stepper, children: Children) -> tuple[Self, Array]:
        """Runs the decoder on the live children. Also returns the row [lanes, rows] of each."""
        raise NotImplementedError
