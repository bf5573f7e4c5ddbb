"""Messages and progress on standard error, and users' text made safe for a terminal."""

import re
import sys

from tqdm import tqdm

# Control characters, line separators, overrides of the writing direction, and lone surrogates.
_STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_waiting: list[str] = []
NO_PROGRESS = tqdm(disable=True)


def printable(text: str) -> str:
    return _STEERING.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


def warn_at_start(message: str) -> None:
    """Holds a warning until the job starts, so that a refusal stays one line."""
    _waiting.append(message)


def forget_warnings() -> None:
    _waiting.clear()


def progress(total: int, done: int, unit: str) -> tqdm:
    """A progress bar, shown where standard error is a terminal. The job starts here."""
    for message in _waiting:
        say(f"warning: {message}")
    forget_warnings()
    return tqdm(total=total, initial=done, unit=unit, disable=None, leave=False, smoothing=0)
