"""Keeps what a user's code prints out of standard output, where the records may be going."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO

_STDOUT, _STDERR = 1, 2
_C_LIBRARY = ctypes.CDLL(None) if os.name == "posix" else None
_diverting = threading.Lock()
_set_aside: list[int] = []  # while it is diverted, the descriptor of the real standard output


@contextlib.contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Diverts `print`, and the file descriptor that compiled code and subprocesses write to."""
    with contextlib.ExitStack() as undo:
        # Standard output is the whole process's, so only one thread may swap it and put it back.
        if _diverting.acquire(blocking=False):
            undo.callback(_diverting.release)
            _flush()
            stdout = os.dup(_STDOUT)
            undo.callback(os.close, stdout)
            _set_aside.append(stdout)
            undo.callback(_set_aside.clear)
            os.dup2(_STDERR, _STDOUT)
            undo.callback(os.dup2, stdout, _STDOUT)
            undo.callback(_flush)
            undo.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def standard_output() -> BinaryIO:
    """The real one, for records, whether or not prints are diverted. Closing it leaves it open."""
    return open(_set_aside[0] if _set_aside else sys.stdout.fileno(), "wb", closefd=False)


def _flush() -> None:
    if sys.__stdout__:
        sys.__stdout__.flush()
    if _C_LIBRARY:
        _C_LIBRARY.fflush(None)
