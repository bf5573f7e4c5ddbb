"""The host's part of a batch: which input is in which lane, and how much room there is.

A lane that finishes takes the next input. When an output outgrows the room, the room doubles, and
if the memory then holds fewer lanes, the youngest are paused. They go on later, from where they
were: to start them afresh would favour short outputs.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax.engines.batched import pack
from cpsbs_jax.engines.flax import compiled
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices, collect
from cpsbs_jax.engines.flax.prefilling import Ids, Reader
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
    paused: tuple[Runs, int] | None = None  # the runs of the batch that it left, and its lane there


class Scheduler:
    """Runs units whose prompts are padded to one length."""

    def __init__(
        self,
        stepper: Stepper,
        devices: Devices,
        reader: Reader,
        lanes_by_room: dict[int, int],
        runs: int,
        seed_and_stream: tuple[np.uint32, np.int32],
    ):
        self._stepper, self._devices, self._reader = stepper, devices, reader
        self._lanes_by_room, self._runs, self._seeds = lanes_by_room, runs, seed_and_stream
        self._at_once = reader.at_once(max(lanes_by_room.values()))
        self._waiting: collections.deque[Unit] = collections.deque()
        self._held: list[Unit | None] = []  # by lane, one team after another
        self._state: Lanes

    def run(self, units: Sequence[Unit]) -> Iterator[tuple[Request, Beams]]:
        """Each unit's results, as it finishes."""
        self._waiting.extend(units)
        self._example = pack([units[0].request], 1, self._runs)
        room = min(self._lanes_by_room)
        self._held = [None] * (self._devices.teams * self._lanes_by_room[room])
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
    def _lanes_in_team(self) -> int:
        return len(self._held) // self._devices.teams

    @property
    def _refill_size(self) -> int:
        return min(self._at_once, self._lanes_in_team)

    def _teams(self) -> list[range]:
        size = self._lanes_in_team
        return [range(first, first + size) for first in range(0, len(self._held), size)]

    def _free_lanes(self) -> list[list[int]]:
        return [[lane for lane in team if self._held[lane] is None] for team in self._teams()]

    def _shapes(self, room: int) -> Lanes:
        starts = jax.eval_shape(compiled.starts_of, *self._seeds, self._example)
        count = self._devices.teams * self._lanes_by_room[room]
        return lanes.shapes(self._stepper, self._reader.one, starts, count, room)

    def _admit(self) -> None:
        """Reads some waiting prompts, and starts them in free lanes."""
        free, size = self._free_lanes(), self._lanes_in_team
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
            self._held[lane] = unit._replace(paused=None)

    def _arguments_of_loop(self, state: Lanes) -> tuple:
        decoder, params, rules = self._stepper.decoder, self._stepper.params, self._stepper.rules
        held = self._devices.place(np.array([unit is not None for unit in self._held]), BY_TEAM)
        enough_free = np.int32(self._refill_size if self._waiting else self._lanes_in_team)
        return decoder, self._devices, state, params, rules, held, enough_free

    def _advance(self) -> Iterator[tuple[Request, Beams]]:
        self._state, status = compiled.advance(*self._arguments_of_loop(self._state))
        busy, steps, results = collect(status)
        for lane, unit in enumerate(self._held):
            if unit and busy[lane]:
                self._held[lane] = unit._replace(steps=int(steps[lane]))
            elif unit:
                self._held[lane] = None
                finished = take(results, (lane, slice(unit.request.runs)))
                yield unit.request, jax.tree.map(np.copy, finished)

    def _fit_room(self) -> None:
        """Moves to the least room in which every unit that has begun can take a step."""
        paused = itertools.takewhile(lambda unit: unit.paused, self._waiting)
        longest = max((unit.steps for unit in (*self._held, *paused) if unit), default=0)
        room = min(size for size in self._lanes_by_room if size > longest)
        if room == self._state.room:
            return
        kept = self._keep_oldest(self._lanes_by_room[room])
        # One array at a time, so that the old cache and the new are never both held.
        arrays, structure = jax.tree.flatten(self._state)
        del self._state
        for i, new in enumerate(jax.tree.leaves(self._shapes(room))):
            arrays[i] = compiled.resize(
                self._devices, new.shape, arrays[i].sharding, arrays[i], kept
            ).block_until_ready()
        self._state = jax.tree.unflatten(structure, arrays)

    def _keep_oldest(self, count: int) -> jax.Array:
        """Leaves each team `count` lanes, and pauses the rest. Returns where each lane was."""
        held: list[Unit | None] = []
        sources: list[int] = []
        for team in self._teams():
            busy = [(lane, unit) for lane in team if (unit := self._held[lane])]
            busy.sort(key=lambda pair: -pair[1].steps)
            for lane, unit in busy[count:]:
                self._waiting.appendleft(unit._replace(paused=(self._state.runs, lane)))
            spare = count - len(busy)
            held += [unit for _, unit in busy[:count]] + [None] * spare
            sources += [lane - team.start for lane, _ in busy[:count]] + [0] * spare
        self._held = held
        return self._devices.place(np.array(sources, np.int32), BY_TEAM)
