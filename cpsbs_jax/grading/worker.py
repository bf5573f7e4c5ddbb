"""Run as a script: a process that calls one metric, again and again, for `workers`.

It imports nothing of the package, so that it starts at once.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading

import psutil


def end_group(leader: int) -> None:
    """Kills a worker and all that it started, even what has left its process group."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _watch(server: int, lifeline: int) -> None:
    """Ends the group once the server or the caller is gone, whichever way they went.

    This is a separate process, since a metric that hangs may let no other thread run.
    """

    def wait_for_caller() -> None:
        os.read(lifeline, 1)  # nothing is ever written, so this returns when the pipe closes
        end_group(os.getpid())

    threading.Thread(target=wait_for_caller).start()
    os.waitpid(server, 0)
    end_group(os.getpid())


def _serve() -> None:
    # The metric may print or read, so the pipes move out of its way.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(kind: str, value: object = None) -> None:
        replies.write(pickle.dumps((kind, value)))
        replies.flush()

    sys.path[:], pickled = pickle.load(requests)
    try:
        function = pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        return reply("error", repr(error))
    reply("ready")
    while requests.peek(1):
        arguments, keywords = pickle.load(requests)
        try:
            value = function(*arguments, **keywords)
            reply("value", value.tolist() if hasattr(value, "tolist") else value)
        except (SystemExit, KeyboardInterrupt, MemoryError):
            return reply("crash")
        except Exception as error:
            reply("error", repr(error))


if __name__ == "__main__":
    if server := os.fork():
        _watch(server, lifeline=int(sys.argv[1]))
    else:
        _serve()
