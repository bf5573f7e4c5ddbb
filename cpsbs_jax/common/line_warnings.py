"""Says each kind of warning once, however many lines it is about."""


class LineWarnings:
    """For each kind of warning, its first message and the lines that it is about."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[str, dict[int, None]]] = {}

    def add(self, line: int, message: str, kind: str | None = None) -> None:
        self._kinds.setdefault(kind or message, (message, {}))[1][line] = None

    def messages(self) -> list[str]:
        messages = []
        for message, lines in self._kinds.values():
            more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
            messages.append(f"{message} (line {next(iter(lines))}{more})")
        return messages
