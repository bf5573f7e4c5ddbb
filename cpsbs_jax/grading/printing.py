"""Keeps what a user's code prints out of standard output, where the records may be going."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

_STDOUT, _STDERR = 1, 2
_C_LIBRARY = ctypes.CDLL(None) if os.name == "posix" else None
_diverting = threading.Lock()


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
            os.dup2(_STDERR, _STDOUT)
            undo.callback(os.dup2, stdout, _STDOUT)
            undo.callback(_flush)
            undo.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def _flush() -> None:
    if sys.__stdout__:
        sys.__stdout__.flush()
    if _C_LIBRARY:
        _C_LIBRARY.fflush(None)
