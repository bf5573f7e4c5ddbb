"""An accelerator's cache for long outputs, in which a finished slot gives its row to another lane.

The lanes have more rows than the cache has *places*. Each live row has a place, which holds its
entries, and the decoder runs on the places. All else is by lane and row, as in `SlotRows`.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.history import PerInput, Result
from cpsbs_jax.search.cache import packed
from cpsbs_jax.search.cache.base import Cache, Children, Stepper
from cpsbs_jax.search.cache.slot_rows import SlotRows, copy_rows, in_rows, step_row, write
from cpsbs_jax.search.chunks import take
from cpsbs_jax.types import PyTree


class _ByRow(PerInput):
    """The values of all lanes. The places' queries go to their lanes, so no value is copied."""

    place: Array  # [lanes, rows]
    owner: tuple[Array, Array]  # the lane and the row [places]

    def read(self, function: Callable[[PyTree, PyTree], Result], per_row: PyTree) -> Result:
        by_row = take(lax.all_gather(per_row, packed.ROWS), self.place)
        results = jax.vmap(jax.vmap(function, (None, 0)))(self.value, by_row)
        return take(results, take(self.owner, lax.axis_index(packed.ROWS)))


class SharedRows(SlotRows):
    """Its entries are laid out as if each place were a lane of one row."""

    place: PyTree = None  # [lanes, rows]; it counts only in a live row

    @classmethod
    def with_places(cls, one: Cache, lanes: int, rows: int, room: int, places: int) -> Self:
        """As `shapes`, with entries for only so many of the rows."""
        entries = cls.shapes(one, places, 1, room).entries
        place = jax.ShapeDtypeStruct((lanes, rows), jnp.int32)
        return cls.shapes(one, lanes, rows, room).replace(entries=entries, place=place)

    @property
    def places(self) -> int:
        return len(jax.tree.leaves(self.entries)[0])

    def extend(self, stepper: Stepper, children: Children) -> tuple[Self, Array]:
        """There must be no more live children than places."""
        row_of_slot, (parent, token, live, t) = in_rows(children)
        has_past = live & (t > 0)[:, None]
        stays = has_past & (parent == jnp.arange(parent.shape[1]))
        place = self._placed(live, stays)
        owner, is_owned = self._owners(place, live)

        lane, forks = owner[0], is_owned & (has_past & ~stays)[owner]
        source = self.place[lane, parent[owner]]
        entries = copy_rows(self.entries, source[:, None], forks[:, None])

        def of_place(lane: Array, state: PyTree, stored: list, token: Array) -> PyTree:
            shared = packed.shared_of(self.shared, lane, lambda value: _ByRow(value, place, owner))
            return step_row(stepper, shared, t[lane], state, take(stored, 0), token)

        state = take(self.state, (lane, parent[owner]))
        *results, newest = jax.vmap(of_place, axis_name=packed.ROWS)(
            lane, state, entries, token[owner]
        )
        entries = write(entries, take(newest, (slice(None), None)), t[lane], is_owned[:, None])
        prediction, state = take(results, place)
        changed = {"prediction": prediction, "state": state, "entries": entries, "place": place}
        return self.replace(**changed), row_of_slot

    def _placed(self, live: Array, stays: Array) -> Array:
        """A row that `stays` keeps its place, and each other live one takes a free place."""
        kept = jnp.where(stays, self.place, self.places)
        is_taken = jnp.zeros(self.places, bool).at[kept].set(True, mode="drop")
        free, needs_one = jnp.argsort(is_taken).astype(jnp.int32), live & ~stays
        new = free[jnp.cumsum(needs_one).reshape(live.shape) - 1]
        return jnp.where(stays, self.place, new)

    def _owners(self, place: Array, live: Array) -> tuple[tuple[Array, Array], Array]:
        """The lane and the row [places] of each place, and whether it has any."""
        into = jnp.where(live, place, self.places).ravel()
        rows = jnp.arange(place.size, dtype=jnp.int32)
        owner = jnp.full(self.places, -1, jnp.int32).at[into].set(rows, mode="drop")
        return jnp.divmod(jnp.maximum(owner, 0), place.shape[1]), owner >= 0
