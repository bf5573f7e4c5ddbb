"""The thought that a reasoning model writes before its answer."""

OPEN, CLOSE = "<think>", "</think>"


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def after_thought(text: str, in_thought: bool = False) -> str | None:
    """What follows any thought; None if one never ends. The prompt may have opened it."""
    _, closed, rest = text.rpartition(CLOSE)
    return None if OPEN in rest or (in_thought and not closed) else rest
