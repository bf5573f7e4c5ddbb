"""Where a text stops: as a function, and as an automaton that the beam loop follows.

A stop string counts only outside a thought. The line feeds right after a thought belong to it.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.text.thoughts import COMMON_MARKS, NO_THOUGHT, Part, Thought

MAX_STOP_BYTES = 64
MAX_STOPS = 16
STOPPED = -1
_LINE_FEEDS = re.compile("\n*")


def stop_at(text: str, stops: Sequence[str], thought: Thought) -> int | None:
    """Where the first stop string that counts begins, so that `text[:stop_at(...)]` is kept.

    None if there is none. `thought` is that of the output's example.
    """
    thought = _heeded(thought, stops)
    part, place = thought.first_part, 0
    while True:
        marks = thought.ending(part)
        # A mark comes first, so that a stop string such as < is not found inside <think>.
        sought = [*marks, *stops] if part == Part.ANSWER else [*marks]
        match = re.compile("|".join(map(re.escape, sought)) or "(?!)").search(text, place)
        if match is None:
            return None
        if match[0] not in marks:
            return match.start()
        part, place = marks[match[0]], match.end()
        if part == Part.ANSWER and (line_feeds := _LINE_FEEDS.match(text, place)):
            place = line_feeds.end()


def _heeded(thought: Thought, stops: Sequence[str]) -> Thought:
    """A stop string that holds a common mark, as </think> does, is meant for the thought itself."""
    common = (mark for mark in thought.marks if mark in COMMON_MARKS)
    brackets = [mark.text for mark in common if Part.ANSWER in (mark.ends, mark.begins)]
    is_meant = any(mark in stop for mark in brackets for stop in stops)
    return NO_THOUGHT if is_meant or not thought.marks else thought


class Place(NamedTuple):
    """All that matters of a text that has not stopped."""

    part: Part
    held: bytes = b""  # its longest end that begins a mark, or a stop string that would count
    after_thought: bool = False  # whether only line feeds have followed a thought


class StopReader:
    """`stop_at`, one byte at a time. `places` lists all that it can reach, the first one first."""

    def __init__(self, stops: Sequence[str], thought: Thought):
        self.stops = [stop.encode() for stop in stops]
        if len(stops) > MAX_STOPS:
            raise ValueError(f"there are {len(stops)} stop strings; the limit is {MAX_STOPS}")
        if not all(0 < len(stop) <= MAX_STOP_BYTES for stop in self.stops):
            raise ValueError(f"a stop string must have 1 to {MAX_STOP_BYTES} bytes")
        thought = _heeded(thought, stops) if stops else NO_THOUGHT
        self.marks = {
            part: {mark.encode(): after for mark, after in thought.ending(part).items()}
            for part in Part
        }
        parts = {thought.first_part, *(mark.begins for mark in thought.marks)}
        self._beginnings = {part: _beginnings(self._sought(part)) for part in parts}
        places = [Place(part, held) for part in parts for held in self._beginnings[part]]
        places += [Place(Part.ANSWER, after_thought=True)] if thought.marks else []
        first = Place(thought.first_part)
        self.places = [first, *sorted(set(places) - {first})]

    def after(self, place: Place, byte: int) -> Place | None:
        """The next place, or None if the text has stopped whatever follows."""
        if place.after_thought and byte == ord("\n"):
            return place
        text = place.held + bytes([byte])
        for mark, part in self.marks[place.part].items():
            if text.endswith(mark):
                return Place(part, after_thought=part == Part.ANSWER)
        held = _longest_end(text, self._beginnings[place.part])
        if place.part == Part.ANSWER:
            starts = [text.find(stop) for stop in self.stops if stop in text]
            may_be_mark = any(mark.startswith(held) for mark in self.marks[place.part])
            if starts and not (may_be_mark and min(starts) >= len(text) - len(held)):
                return None
        return Place(place.part, held)

    def holds_stop(self, place: Place) -> bool:
        """Whether the text stops if its token ends here, inside what might have become a mark."""
        return place.part == Part.ANSWER and any(stop in place.held for stop in self.stops)

    def unsure(self, place: Place) -> bytes:
        """The end of the text that may turn out to begin a stop string."""
        if place.part != Part.ANSWER:
            return b""
        return _longest_end(place.held, _beginnings(self.stops))

    def _sought(self, part: Part) -> list[bytes]:
        return [*self.marks[part], *(self.stops if part == Part.ANSWER else ())]


def _beginnings(texts: Iterable[bytes]) -> set[bytes]:
    return {b"", *(text[:n] for text in texts for n in range(len(text)))}


def _longest_end(text: bytes, among: set[bytes]) -> bytes:
    return next(text[n:] for n in range(len(text) + 1) if text[n:] in among)


def stop_automaton(
    stops: Sequence[str],
    token_bytes: Sequence[bytes],
    stop_ids: Iterable[int] = (),
    first_space_counts: bool = True,
    thought: Thought = NO_THOUGHT,
) -> np.ndarray:
    """The next state [states, V] after each token, or STOPPED once `stop_at` finds a stop.

    State 0 is the empty text, and each other is a `Place`. `stop_ids` are control tokens that act
    as stop strings. Some tokenizers drop the space with which a text begins; then
    `first_space_counts` is false.
    """
    reader = StopReader(stops, thought)
    places = [reader.places[0], *reader.places]
    state_of: dict[Place | None, int] = {place: n for n, place in enumerate(reader.places, 1)}
    state_of[None] = STOPPED
    rows = [[state_of[reader.after(place, byte)] for byte in range(256)] for place in places]
    # STOPPED indexes the last row, which keeps it so.
    by_byte = np.array([*rows, [STOPPED] * 256], np.int16)
    table = _by_token(by_byte, token_bytes)[:-1]
    if not first_space_counts:
        spaced = [token for token, piece in enumerate(token_bytes) if piece.startswith(b" ")]
        table[0, spaced] = _by_token(by_byte, [token_bytes[token][1:] for token in spaced])[1]
    table[np.array([*map(reader.holds_stop, places), True])[table]] = STOPPED
    in_answer = [state for state, place in enumerate(places) if place.part == Part.ANSWER]
    table[np.ix_(in_answer, list(stop_ids))] = STOPPED
    return table


def _by_token(by_byte: np.ndarray, pieces: Sequence[bytes]) -> np.ndarray:
    """Where each piece leads from each state [states, pieces]."""
    table = np.empty((len(by_byte), len(pieces)), by_byte.dtype)
    table[:] = np.arange(len(by_byte))[:, None]
    written = sorted((piece[0], len(piece), token) for token, piece in enumerate(pieces) if piece)
    for (first, _), group in itertools.groupby(written, lambda each: each[:2]):
        tokens = [token for _, _, token in group]
        text = np.frombuffer(b"".join(pieces[token] for token in tokens), np.uint8)
        # The first byte leads to few states, so the other bytes are read from those alone.
        origins, origin_of = np.unique(by_byte[:, first], return_inverse=True)
        reached = np.repeat(origins[:, None], len(tokens), axis=1)
        for column in text.reshape(len(tokens), -1).T[1:]:
            reached = by_byte[reached, column]
        table[:, tokens] = reached[origin_of]
    return table
