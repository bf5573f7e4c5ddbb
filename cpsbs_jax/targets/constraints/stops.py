"""Joins stop strings to a pattern: the text before the first that counts is what has to match."""

from typing import NamedTuple

import numpy as np

from cpsbs_jax.targets.constraints.constraint import ACCEPTED, DEAD, START
from cpsbs_jax.targets.constraints.patterns import MAX_STATES, TOO_LARGE, ByteAutomaton
from cpsbs_jax.targets.stop import Place, StopReader
from cpsbs_jax.text.thoughts import Part

_MOST_PAIRS = 8 * MAX_STATES


class StoppingAutomaton(NamedTuple):
    """Its first states are DEAD, ACCEPTED and START."""

    table: np.ndarray  # [states, 256]
    accepts: np.ndarray  # [states]: whether the text may end here
    in_thought: np.ndarray  # [states]


def with_stops(automaton: ByteAutomaton, reader: StopReader) -> StoppingAutomaton:
    """From START on, each state is a pair: the reader's place, and the pattern's state.

    Text that may be the start of a stop string is held back from the pattern.
    """
    _refuse_nested(reader)
    states = len(automaton.table) - 1
    if states * len(reader.places) > _MOST_PAIRS:
        raise ValueError(f"{TOO_LARGE} with these stop strings")
    first_pair = {place: START + n * states for n, place in enumerate(reader.places)}
    unsure = {place: reader.unsure(place) for place in reader.places}

    def read(text: bytes) -> np.ndarray:
        """Where `text` leads from each of the pattern's live states."""
        state = np.arange(1, states + 1)
        for byte in text:
            state = automaton.table[state, byte]
        return state

    def after(place: Place, byte: int) -> np.ndarray:
        text, reached = unsure[place] + bytes([byte]), reader.after(place, byte)
        if reached is None:
            stop = max((stop for stop in reader.stops if text.endswith(stop)), key=len)
            return np.where(automaton.accepts[read(text.removesuffix(stop))], ACCEPTED, DEAD)
        state = read(text.removesuffix(unsure[reached]))
        return np.where(state > 0, first_pair[reached] + state - 1, DEAD)

    rows = [np.full((2, 256), [[DEAD], [ACCEPTED]])]
    accepts, in_thought = [np.array([False, True])], [np.array([False, False])]
    for place in reader.places:
        if reader.holds_stop(place):  # no text gets here, as a shorter stop string came first
            rows.append(np.full((states, 256), DEAD))
        else:
            rows.append(np.stack([after(place, byte) for byte in range(256)], axis=1))
        accepts.append(automaton.accepts[read(unsure[place])])
        in_thought.append(np.full(states, place.part != Part.ANSWER))
    table = np.concatenate(rows, dtype=np.int32)
    return _useful_part(StoppingAutomaton(table, *map(np.concatenate, (accepts, in_thought))))


def _refuse_nested(reader: StopReader) -> None:
    """Where such a text stops depends on its tokens, which an automaton over bytes cannot see."""
    for stop in reader.stops:
        around = [other for other in reader.stops if stop in other[1:-1]]
        around += [mark for mark in reader.marks[Part.ANSWER] if stop in mark[:-1]]
        if around:
            inner, outer = stop.decode(), around[0].decode()
            raise ValueError(f"under a constraint, the stop {inner!r} may not lie inside {outer!r}")


def _useful_part(automaton: StoppingAutomaton) -> StoppingAutomaton:
    reached = np.arange(len(automaton.table)) <= START
    front = np.array([START])
    while front.size:
        front = np.unique(automaton.table[front])
        front = front[~reached[front]]
        reached[front] = True
    if reached.sum() > MAX_STATES:
        raise ValueError(f"{TOO_LARGE}: the limit is {MAX_STATES:,} states, with the stop strings")
    number = (np.cumsum(reached) - 1).astype(np.int16)
    table, accepts, in_thought = (rows[reached] for rows in automaton)
    return StoppingAutomaton(number[table], accepts, in_thought)
