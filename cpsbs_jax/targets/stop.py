"""Stop strings as an automaton over tokens, which the beam loop follows without the host."""

from collections.abc import Iterable, Sequence

import numpy as np

MAX_STOP_BYTES = 64
MAX_STOPS = 16
STOPPED = -1


def stop_automaton(
    stops: Sequence[str],
    token_bytes: Sequence[bytes],
    stop_ids: Iterable[int] = (),
    first_space_counts: bool = True,
) -> np.ndarray:
    """The next state [states, V] after each token, or STOPPED.

    State 0 is the empty text. Each other stands for the longest end of the text that begins a stop
    string. `stop_ids` stop at once. Some tokenizers drop the space with which a text begins; then
    `first_space_counts` is false.
    """
    goals = [stop.encode() for stop in stops]
    if len(goals) > MAX_STOPS:
        raise ValueError(f"there are {len(goals)} stop strings; the limit is {MAX_STOPS}")
    if not all(0 < len(goal) <= MAX_STOP_BYTES for goal in goals):
        raise ValueError(f"a stop string must have 1 to {MAX_STOP_BYTES} bytes")
    beginnings = sorted({goal[:n] for goal in goals for n in range(len(goal))})
    state_of = {beginning: state for state, beginning in enumerate(beginnings, 1)}

    def after(text: bytes) -> int:
        if any(goal in text for goal in goals):
            return STOPPED
        return next(state_of[text[n:]] for n in range(len(text) + 1) if text[n:] in state_of)

    table = np.full((len(beginnings) + 1, len(token_bytes)), state_of[b""], np.int32)
    letters = set(b"".join(goals))
    for token, piece in enumerate(token_bytes):
        if not piece:
            table[:, token] = np.arange(len(table))
        elif not letters.isdisjoint(piece):
            table[0, token] = after(piece if first_space_counts else piece.removeprefix(b" "))
            table[1:, token] = [after(beginning + piece) for beginning in beginnings]
    table[:, list(stop_ids)] = STOPPED
    return table


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to the first stop string in it."""
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
