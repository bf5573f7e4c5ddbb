"""Lets a pattern judge bytes that are no UTF-8 as an output's text shows them: as U+FFFD.

A model whose tokens are bytes can begin a character and not finish it. That beginning is one
U+FFFD, and so is a byte with which no character begins.
"""

from typing import NamedTuple

import numpy as np

from cpsbs_jax.targets.constraints.patterns import ByteAutomaton

_ASCII = slice(0x80)
_CONTINUING = range(0x80, 0xC0)
# For each byte that begins a longer character, the values that each later byte may have.
_LATER_BYTES = {
    **dict.fromkeys(range(0xC2, 0xE0), (_CONTINUING,)),
    **dict.fromkeys(range(0xE0, 0xF0), (_CONTINUING,) * 2),
    **dict.fromkeys(range(0xF0, 0xF5), (_CONTINUING,) * 3),
    0xE0: (range(0xA0, 0xC0), _CONTINUING),
    0xED: (range(0x80, 0xA0), _CONTINUING),
    0xF0: (range(0x90, 0xC0), _CONTINUING, _CONTINUING),
    0xF4: (range(0x80, 0x90), _CONTINUING, _CONTINUING),
}


class _State(NamedTuple):
    of_pattern: int
    # Inside a character for which U+FFFD would do: where that leads, and the bytes still to come.
    if_broken: int = 0
    to_come: tuple[range, ...] = ()


def with_broken_text(pattern: ByteAutomaton) -> ByteAutomaton:
    """Accepts the bytes for which `pattern` accepts `decode(errors="replace")`."""
    replaced = np.arange(len(pattern.table))
    for byte in "\ufffd".encode():
        replaced = pattern.table[replaced, byte]
    if not replaced.any():
        return pattern
    states = [_State(0), _State(1)]
    numbers = {state: number for number, state in enumerate(states)}

    def numbered(after: np.ndarray, if_broken: int = 0, to_come: tuple = ()) -> np.ndarray:
        """The new numbers for some of the pattern's states."""
        distinct, places = np.unique(after, return_inverse=True)
        reached = [_State(each, if_broken if to_come else 0, to_come) for each in distinct.tolist()]
        for state in reached:
            if numbers.setdefault(state, len(states)) == len(states):
                states.append(state)
        return np.array([numbers[state] for state in reached])[places]

    rows: dict[_State, np.ndarray] = {}

    def row_of(state: _State) -> np.ndarray:
        if state in rows:
            return rows[state]
        after = pattern.table[state.of_pattern]
        if state.to_come:
            row, fitting = row_of(_State(state.if_broken)).copy(), state.to_come[0]
            row[fitting] = numbered(after[fitting], state.if_broken, state.to_come[1:])
        elif if_broken := int(replaced[state.of_pattern]):
            row = numbered(np.full(256, if_broken))
            row[_ASCII] = numbered(after[_ASCII])
            for to_come in dict.fromkeys(_LATER_BYTES.values()):
                firsts = [first for first, later in _LATER_BYTES.items() if later == to_come]
                row[firsts] = numbered(after[firsts], if_broken, to_come)
        else:
            row = numbered(after)
        rows[state] = row
        return row

    table = [row_of(state) for state in states]  # which grows as new ones are reached
    ends = [state.if_broken if state.to_come else state.of_pattern for state in states]
    return ByteAutomaton(np.array(table, np.int32), pattern.accepts[ends])
