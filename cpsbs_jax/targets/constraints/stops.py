"""Joins stop strings to a pattern: the text before the first of them is what has to match."""

from collections.abc import Sequence

import numpy as np

from cpsbs_jax.targets.constraints.constraint import ACCEPTED, DEAD, START
from cpsbs_jax.targets.constraints.patterns import MAX_STATES, TOO_LARGE, ByteAutomaton

_MOST_PAIRS = 8 * MAX_STATES


def with_stops(automaton: ByteAutomaton, stops: Sequence[str]) -> ByteAutomaton:
    """An automaton with the states DEAD, ACCEPTED and START first. `accepts` is for an end token.

    Each other state is a pair: the pattern's state, and the text that is held back from it because
    it may be the start of a stop string.
    """
    goals = [stop.encode() for stop in stops]
    for inner, outer in ((a, b) for a in goals for b in goals if a in b[1:-1]):
        raise ValueError(f"under a constraint, the stop {inner!r} may not lie inside {outer!r}")
    beginnings = sorted({b"", *(goal[:n] for goal in goals for n in range(len(goal)))})
    states = len(automaton.table) - 1
    if states * len(beginnings) > _MOST_PAIRS:
        raise ValueError(f"{TOO_LARGE} with these stop strings")

    def read(text: bytes) -> np.ndarray:
        """Where `text` leads from each of the pattern's live states."""
        state = np.arange(1, states + 1)
        for byte in text:
            state = automaton.table[state, byte]
        return state

    def after(text: bytes) -> np.ndarray:
        if ended := [goal for goal in goals if text.endswith(goal)]:
            before = read(text[: -max(map(len, ended))])
            return np.where(automaton.accepts[before], ACCEPTED, DEAD)
        kept = next(n for n in range(len(text) + 1) if text[n:] in beginnings)
        state = read(text[:kept])
        return np.where(state > 0, START + beginnings.index(text[kept:]) * states + state - 1, DEAD)

    rows = [np.stack([after(held + bytes([b])) for b in range(256)], axis=1) for held in beginnings]
    table = np.concatenate([np.full((2, 256), [[DEAD], [ACCEPTED]]), *rows], dtype=np.int32)
    accepts = [[False, True], *(automaton.accepts[read(held)] for held in beginnings)]
    return _useful_part(ByteAutomaton(table, np.concatenate(accepts)))


def _useful_part(automaton: ByteAutomaton) -> ByteAutomaton:
    reached = np.arange(len(automaton.table)) <= START
    front = np.array([START])
    while front.size:
        front = np.unique(automaton.table[front])
        front = front[~reached[front]]
        reached[front] = True
    if reached.sum() > MAX_STATES:
        raise ValueError(f"{TOO_LARGE}: the limit is {MAX_STATES:,} states, with the stop strings")
    number = (np.cumsum(reached) - 1).astype(np.int16)
    return ByteAutomaton(number[automaton.table[reached]], automaton.accepts[reached])
