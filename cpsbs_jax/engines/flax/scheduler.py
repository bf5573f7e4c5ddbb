"""The host's part of a batch: which input is in which lane, and how much room there is.

A lane that finishes takes the next input. When an output outgrows the room, the room doubles, and
if the memory then holds fewer lanes, the youngest are paused. They go on later, from where they
were: to start them afresh would favour short outputs.

Where rows share their places in the cache, an input starts once enough slots have finished, in
whichever lanes. If the places still run out, the youngest lanes are paused too.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax.engines.batched import pack
from cpsbs_jax.engines.flax import compiled
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices, collect
from cpsbs_jax.engines.flax.prefilling import Ids, Reader
from cpsbs_jax.engines.flax.resizing import Kept, Move
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.search import lanes
from cpsbs_jax.search.batch import Runs
from cpsbs_jax.search.cache.base import Stepper
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.lanes import Lanes
from cpsbs_jax.types import Beams


class Unit(NamedTuple):
    """What one lane works on."""

    request: Request
    prompt: Ids
    steps: int = 0
    claim: int = 0  # the rows that it is likely to need
    paused: tuple[Runs, int] | None = None  # the runs of the batch that it left, and its lane there


class Size(NamedTuple):
    """Of one team's batch."""

    lanes: int
    whole: int  # how many of them can have all of their rows live at once


class Scheduler:
    """Runs units whose prompts are padded to one length."""

    def __init__(
        self,
        stepper: Stepper,
        devices: Devices,
        reader: Reader,
        size_by_room: dict[int, Size],
        runs: int,
        seed_and_stream: tuple[np.uint32, np.int32],
    ):
        self._stepper, self._devices, self._reader = stepper, devices, reader
        self._size_by_room, self._runs, self._seeds = size_by_room, runs, seed_and_stream
        self._rows = runs * stepper.rules.strategy.k  # of a lane
        self._at_once = reader.at_once(max(size.whole for size in size_by_room.values()))
        self._waiting: collections.deque[Unit] = collections.deque()
        self._held: list[Unit | None] = []  # by lane, one team after another
        self._state: Lanes

    def run(self, units: Sequence[Unit]) -> Iterator[tuple[Request, Beams]]:
        """Each unit's results, as it finishes."""
        self._waiting.extend(units)
        self._example = pack([units[0].request], 1, self._runs)
        room = min(self._size_by_room)
        self._size = self._size_by_room[room]
        self._held = [None] * (self._devices.teams * self._size.lanes)
        shapes = self._shapes(room)
        # The loop is the largest program, so it compiles while the others are made and run.
        compiled.advance.prepare(*self._arguments_of_loop(shapes))
        self._state = compiled.blank(self._devices, shapes)
        while self._waiting or any(self._held):
            self._fit_room()
            while self._waiting and max(map(len, self._free_lanes())) >= self._refill_size:
                self._admit()
            yield from self._advance()

    @property
    def _refill_size(self) -> int:
        if self._size.lanes > self._size.whole:  # to wait for many whole lanes would undo the gain
            return self._reader.at_once(self._size.whole)
        return min(self._at_once, self._size.whole)

    def _teams(self) -> list[range]:
        size = self._size.lanes
        return [range(first, first + size) for first in range(0, len(self._held), size)]

    def _free_lanes(self) -> list[list[int]]:
        """Of each team, as many as there are rows for."""
        free = []
        for team in self._teams():
            claimed = sum(unit.claim for lane in team if (unit := self._held[lane]))
            count = max(self._size.whole - math.ceil(claimed / self._rows), 0)
            free.append([lane for lane in team if self._held[lane] is None][:count])
        return free

    def _shapes(self, room: int) -> Lanes:
        starts = jax.eval_shape(compiled.starts_of, *self._seeds, self._example)
        count, whole = (self._devices.teams * each for each in self._size_by_room[room])
        places = whole * self._rows if count > whole else None
        return lanes.shapes(self._stepper, self._reader.one, starts, count, room, places)

    def _admit(self) -> None:
        """Reads some waiting prompts, and starts them in free lanes."""
        free, size = self._free_lanes(), self._size.lanes
        # A place that gets no unit repeats the first one's work, and has no lane to go to.
        units = [self._waiting[0]] * (len(free) * self._at_once)
        into = np.full(len(units), size, np.int32)
        admitted: dict[int, Unit] = {}
        # Dealing them out in turn gives every team its share of the long ones.
        for turn, team in itertools.product(range(self._at_once), range(len(free))):
            if self._waiting and turn < len(free[team]):
                place, lane = team * self._at_once + turn, free[team][turn]
                units[place] = admitted[lane] = self._waiting.popleft()
                into[place] = lane % size
        upcoming = [unit.prompt for unit in itertools.islice(self._waiting, 1)]
        read = self._reader.read([unit.prompt for unit in units], upcoming)
        packed = pack([unit.request for unit in units], len(units), self._runs)
        into, packed = self._devices.place((into, packed), BY_TEAM)
        decoder, rules = self._stepper.decoder, self._stepper.rules
        self._state = compiled.admit(
            decoder, self._devices, self._state, rules, self._seeds, into, read, packed
        )
        for lane, unit in admitted.items():
            if unit.paused:
                self._state = compiled.resume(self._devices, self._state, lane, *unit.paused)
            self._held[lane] = unit._replace(claim=self._rows, paused=None)

    def _arguments_of_loop(self, state: Lanes) -> tuple:
        decoder, params, rules = self._stepper.decoder, self._stepper.params, self._stepper.rules
        held = self._devices.place(np.array([unit is not None for unit in self._held]), BY_TEAM)
        enough_free = np.int32(self._refill_size if self._waiting else self._size.lanes)
        return decoder, self._devices, state, params, rules, held, enough_free

    def _advance(self) -> Iterator[tuple[Request, Beams]]:
        self._state, status = compiled.advance(*self._arguments_of_loop(self._state))
        busy, steps, claims, crowded_out, results = collect(status)
        runs = compiled.copied(self._state.runs) if crowded_out.any() else self._state.runs
        for lane, unit in enumerate(self._held):
            if unit is None:
                continue
            unit = unit._replace(steps=int(steps[lane]), claim=int(claims[lane]))
            self._held[lane] = unit if busy[lane] and not crowded_out[lane] else None
            if crowded_out[lane]:
                self._waiting.appendleft(unit._replace(paused=(runs, lane)))
            elif not busy[lane]:
                finished = take(results, (lane, slice(unit.request.runs)))
                yield unit.request, jax.tree.map(np.copy, finished)

    def _fit_room(self) -> None:
        """Moves to the least room in which every unit that has begun can take a step."""
        paused = itertools.takewhile(lambda unit: unit.paused, self._waiting)
        longest = max((unit.steps for unit in (*self._held, *paused) if unit), default=0)
        room = min(each for each in self._size_by_room if each > longest)
        if room == self._state.room:
            return
        kept = self._keep_oldest(self._size_by_room[room])
        move = Move(self._devices, self._state, self._shapes(room), kept)
        del self._state
        self._state = move.made()

    def _keep_oldest(self, size: Size) -> Kept:
        """Gives each team this size, and pauses what does not fit."""
        held: list[Unit | None] = []
        sources: list[int] = []
        for team in self._teams():
            busy = [(lane, unit) for lane in team if (unit := self._held[lane])]
            busy.sort(key=lambda pair: -pair[1].steps)
            claimed = np.cumsum([unit.claim for _, unit in busy])
            count = min(size.lanes, int((claimed <= size.whole * self._rows).sum()))
            for lane, unit in busy[count:]:
                self._waiting.appendleft(unit._replace(paused=(self._state.runs, lane)))
            spare = size.lanes - count
            held += [unit for _, unit in busy[:count]] + [None] * spare
            sources += [lane - team.start for lane, _ in busy[:count]] + [0] * spare
        self._held, self._size = held, size
        return Kept(np.array(sources, np.int32), np.array([unit is not None for unit in held]))
