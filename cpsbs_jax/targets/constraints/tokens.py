"""From an automaton over bytes to one over a vocabulary's tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.targets.constraints import lookahead
from cpsbs_jax.targets.constraints.broken_text import with_broken_text
from cpsbs_jax.targets.constraints.constraint import ACCEPTED, DEAD, START, UNREACHABLE, Constraint
from cpsbs_jax.targets.constraints.patterns import TOO_LARGE, UNSATISFIABLE, ByteAutomaton
from cpsbs_jax.targets.constraints.stops import StoppingAutomaton, with_stops
from cpsbs_jax.targets.stop import StopReader

MAX_ENTRIES = 100_000_000  # states × classes of tokens


class Vocabulary(NamedTuple):
    pieces: Sequence[bytes]  # what each token writes
    first_pieces: Sequence[bytes]  # and what it writes as an output's first token
    end_ids: Sequence[int]
    stop_ids: Sequence[int]  # control tokens that end a text, but not inside a thought


def constraint(
    pattern: ByteAutomaton,
    stops: StopReader,
    vocabulary: Vocabulary,
    max_new_tokens: int,
    cut_counts: bool,
) -> Constraint:
    """Accepts every token sequence that spells an accepted text, and then ends or is cut there."""
    automaton = with_stops(with_broken_text(pattern), stops)
    classes, table = _token_table(automaton, vocabulary)
    silent = [token for token, piece in enumerate(vocabulary.pieces) if not piece]
    graph = lookahead.Graph.of(table, classes, [*vocabulary.end_ids, *vocabulary.stop_ids], silent)
    goals = np.flatnonzero(_accepts(automaton)) if cut_counts else np.array([ACCEPTED])
    distance = graph.distances(goals)
    if distance[START] == UNREACHABLE:
        raise ValueError(f"{UNSATISFIABLE} in this model's tokens, with an end token or a stop")
    if distance[START] > max_new_tokens:
        raise ValueError(
            f"{UNSATISFIABLE} within max_new_tokens = {max_new_tokens}: the shortest takes "
            f"{distance[START]} tokens"
        )
    return Constraint(classes, table, distance, graph.log_lookahead(goals, distance))


def padded(small: Constraint) -> Constraint:
    """With dead states and classes added, up to sizes that many constraints have in common."""
    states, classes = (max(1 << (size - 1).bit_length(), 64) - size for size in small.table.shape)
    return small.replace(
        table=np.pad(small.table, [(0, states), (0, classes)], constant_values=DEAD),
        distance=np.pad(small.distance, (0, states), constant_values=UNREACHABLE),
        log_lookahead=np.pad(small.log_lookahead, [(0, 0), (0, states)]),
    )


def _accepts(automaton: StoppingAutomaton) -> np.ndarray:
    """For the states of `_token_table`, whether the text so far is accepted."""
    return np.append(automaton.accepts, automaton.accepts[START])


def _token_table(
    automaton: StoppingAutomaton, vocabulary: Vocabulary
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's class [V], and the next state [states, classes].

    START stands for the empty output alone, as a first token may be read in another way. So the
    byte automaton's start gets a second number, the last.
    """
    states = len(automaton.table) + 1
    renumber = np.arange(states - 1, dtype=np.int16)
    renumber[START] = states - 1
    by_byte = np.concatenate([renumber[automaton.table], renumber[automaton.table[[START]]]]).T
    # Bytes that act alike are spelled alike, so tokens of one spelling are walked once.
    letters, spelling = np.unique(by_byte, axis=0, return_inverse=True)
    alike = spelling.astype(np.uint8).tobytes()
    groups: dict[bytes, list[int]] = {}
    for token, piece in enumerate(vocabulary.pieces):
        groups.setdefault(piece.translate(alike), []).append(token)

    columns: dict[bytes, int] = {}
    classes = np.zeros(len(vocabulary.pieces), np.int32)

    def assign(tokens: Sequence[int], column: np.ndarray) -> None:
        column = column.astype(np.int16)
        # A finished sequence has one child, token 0, and stays accepted.
        column[ACCEPTED] = ACCEPTED
        classes[list(tokens)] = columns.setdefault(column.tobytes(), len(columns))
        if len(columns) * states > MAX_ENTRIES:
            raise ValueError(f"{TOO_LARGE}: states × classes of tokens is past {MAX_ENTRIES:,}")

    # Tokens that no state allows stay in this first class.
    assign([], np.full(states, DEAD))
    first_states = _first_states(letters, alike, vocabulary, states - 1)
    for word, origins, reached in _walks(letters, sorted(filter(None, groups))):
        column = np.full(states, DEAD, np.int16)
        column[origins] = reached
        tokens = np.array(groups[word])
        for first in set(first_states[tokens].tolist()):
            column[START] = first
            if column.any():
                assign(tokens[first_states[tokens] == first], column)
    # A token that writes nothing leaves the text as it was, even the empty one at START.
    unchanged = np.arange(states)
    assign(groups.get(b"", []), unchanged)
    ended = np.where(_accepts(automaton), ACCEPTED, DEAD)
    in_thought = np.append(automaton.in_thought, automaton.in_thought[START])
    assign(vocabulary.stop_ids, np.where(in_thought, unchanged, ended))
    assign([i for i in vocabulary.end_ids if i < classes.size], ended)
    table = np.frombuffer(b"".join(columns), np.int16).reshape(len(columns), states)
    return classes, np.ascontiguousarray(table.T)


def _first_states(
    letters: np.ndarray, alike: bytes, vocabulary: Vocabulary, start: int
) -> np.ndarray:
    """Where each token [V] leads as an output's first."""
    reached = []
    for piece in vocabulary.first_pieces:
        state = start
        for letter in piece.translate(alike):
            state = letters.item(letter, state)
            if state == DEAD:
                break
        reached.append(state)
    return np.array(reached)


def _walks(
    letters: np.ndarray, words: list[bytes]
) -> Iterator[tuple[bytes, np.ndarray, np.ndarray]]:
    """For each of the sorted words, the states from which it is allowed, and where it leads."""
    every = np.arange(START, letters.shape[1], dtype=np.int16)
    # One entry for each letter of the latest word, so that a shared beginning is walked once.
    stack, latest = [(every, every)], b""
    for word in words:
        while not word.startswith(latest[: len(stack) - 1]):
            stack.pop()
        for letter in word[len(stack) - 1 :]:
            origins, reached = stack[-1]
            reached = letters[letter][reached]
            alive = reached != DEAD
            stack.append((origins[alive], reached[alive]))
        latest = word
        yield word, *stack[-1]
