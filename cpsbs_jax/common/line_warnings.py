"""Says each kind of warning once, however many inputs it is about."""

import re
from typing import NamedTuple

_LOCATED = re.compile(r"(.*) \((?:(?:line|row) (\d+)|id (.*?))(?: and (\d+) more)?\)", re.S)


def input_name(line: int, id: str | int | None = None, is_table: bool = False) -> str:
    """What its user knows an input by: its id, or else its row or its line."""
    if id is not None:
        return f"id {id}"
    return f"{'row' if is_table else 'line'} {line}"


def located(message: str, first: str, others: int) -> str:
    """The message, with the name of the first input that it is about."""
    return f"{message} ({first} and {others} more)" if others else f"{message} ({first})"


class Located(NamedTuple):
    """A stored warning, taken apart. It has a line or an id, unless it is about the whole job."""

    message: str
    line: int | None = None
    id: str | None = None
    others: int = 0

    @classmethod
    def of(cls, warning: str) -> "Located":
        parts = _LOCATED.fullmatch(warning)
        if parts is None:
            return cls(warning)
        message, line, id, others = parts.groups()
        return cls(message, int(line) if line else None, id, int(others or 0))


class LineWarnings:
    """For each kind of warning, its first message and the inputs that it is about."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[str, dict[str, None]]] = {}

    def add(self, where: int | str, message: str, kind: str | None = None) -> None:
        """`where` is a line, or an `input_name`."""
        name = input_name(where) if isinstance(where, int) else where
        _, names = self._kinds.setdefault(kind or message, (message, {}))
        names[name] = None

    def messages(self) -> list[str]:
        return [
            located(message, next(iter(names)), len(names) - 1)
            for message, names in self._kinds.values()
        ]
