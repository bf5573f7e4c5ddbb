"""A stop string as an automaton over tokens, which the beam loop follows without the host."""

from collections.abc import Sequence

import numpy as np

MAX_STOP_BYTES = 64


def stop_automaton(stop: str, token_bytes: Sequence[bytes]) -> np.ndarray:
    """The next state [states, V] after each token: the bytes of `stop` matched, or −1 for all."""
    goal = stop.encode()
    if not 0 < len(goal) <= MAX_STOP_BYTES:
        raise ValueError(f"a stop string must have 1 to {MAX_STOP_BYTES} bytes")
    if not set(goal) <= set(b"".join(token_bytes)):
        raise ValueError(f"this model cannot write the stop string {stop!r}")

    def after(matched: int, piece: bytes) -> int:
        text = goal[:matched] + piece
        if goal in text:
            return -1
        return next(n for n in range(len(goal) - 1, -1, -1) if text.endswith(goal[:n]))

    table = np.zeros((len(goal), len(token_bytes)), np.int32)
    letters = set(goal)
    for token, piece in enumerate(token_bytes):
        if not piece or not letters.isdisjoint(piece):
            table[:, token] = [after(matched, piece) for matched in range(len(goal))]
    return table
