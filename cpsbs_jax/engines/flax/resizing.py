"""Moves a running batch into arrays of other shapes, when its room changes."""

from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax.engines.flax import compiled
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices, collect
from cpsbs_jax.search.cache.shared_rows import SharedRows
from cpsbs_jax.search.lanes import Lanes


class Kept(NamedTuple):
    """For each new lane, one team after another."""

    lane: np.ndarray  # where in its team it was
    is_held: np.ndarray  # False in a spare lane


class Move:
    """It holds the old arrays, so the caller must let go of the batch before `made`."""

    def __init__(self, devices: Devices, state: Lanes, shapes: Lanes, kept: Kept):
        self._devices, self._shapes = devices, shapes
        sources = jax.tree.map(lambda _: kept.lane, _with_place(state, None))
        self._place: np.ndarray | None = None
        if state.cache.places or shapes.cache.places:
            of_entries = self._plan_entries(state, kept)
            entries = jax.tree.map(lambda _: of_entries, state.cache.entries)
            sources = sources._replace(cache=sources.cache.replace(entries=entries))
        self._sources = devices.place(jax.tree.leaves(sources), BY_TEAM)
        self._arrays = jax.tree.leaves(_with_place(state, None))

    def made(self) -> Lanes:
        """One array at a time, so that the old cache and the new are never both held."""
        shapes, structure = jax.tree.flatten(_with_place(self._shapes, None))
        arrays = self._arrays
        for i, (new, source) in enumerate(zip(shapes, self._sources, strict=True)):
            arrays[i] = compiled.resize(
                self._devices, new.shape, arrays[i].sharding, arrays[i], source
            ).block_until_ready()
        place = self._devices.place(self._place, BY_TEAM)
        return _with_place(jax.tree.unflatten(structure, arrays), place)

    def _plan_entries(self, state: Lanes, kept: Kept) -> np.ndarray:
        """Where in its team each new row of entries was. Live rows get the first places."""
        teams, places = self._devices.teams, self._shapes.cache.places
        old, is_live = (_of_kept(each, kept, teams) for each in self._rows_of(state))
        if places is None:
            return old.reshape(len(kept.lane), -1)
        is_live &= kept.is_held.reshape(teams, -1, 1)
        is_live, old = is_live.reshape(teams, -1), old.reshape(teams, -1)
        self._place = (is_live.cumsum(axis=1, dtype=np.int32) - 1).reshape(len(kept.lane), -1)
        live_first = np.argsort(~is_live, axis=1, kind="stable")[:, : places // teams]
        return np.take_along_axis(old, live_first, axis=1).reshape(places, 1)

    def _rows_of(self, state: Lanes) -> tuple[np.ndarray, np.ndarray]:
        """Where in its team each row [lanes, rows] has its entries, and whether it is live."""
        by_slot = collect((state.runs.row, state.runs.run.live))
        row, live = (each.reshape(len(each), -1) for each in by_slot)
        is_live = np.zeros_like(live)
        is_live[np.nonzero(live)[0], row[live]] = True
        if isinstance(state.cache, SharedRows):
            return collect(state.cache.place), is_live
        in_order = np.arange(row.size, dtype=np.int32) % (row.size // self._devices.teams)
        return in_order.reshape(row.shape), is_live


def _of_kept(table: np.ndarray, kept: Kept, teams: int) -> np.ndarray:
    """From [lanes, rows] to [teams, a team's new lanes, rows]."""
    by_team = table.reshape(teams, -1, table.shape[1])
    return np.take_along_axis(by_team, kept.lane.reshape(teams, -1, 1), axis=1)


def _with_place(state: Lanes, place: jax.Array | None) -> Lanes:
    if not isinstance(state.cache, SharedRows):
        return state
    return state._replace(cache=state.cache.replace(place=place))
