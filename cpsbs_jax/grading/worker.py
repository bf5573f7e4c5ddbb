"""Run as a script: a process that calls one metric, again and again, for `workers`.

It imports nothing of the package, so that it starts at once.
"""

import os
import pickle
import signal
import sys

_GRACE_SECONDS = 5


def serve() -> None:
    # The metric may print or read, so the pipes move out of its way.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(kind: str, value: object) -> None:
        replies.write(pickle.dumps((kind, value)))
        replies.flush()

    sys.path[:], pickled, seconds = pickle.load(requests)
    function = pickle.loads(pickled)
    reply("ready", None)
    while requests.peek(1):
        arguments, keywords = pickle.load(requests)
        # The caller ends a slow call. This ends one whose caller has been killed.
        signal.setitimer(signal.ITIMER_REAL, seconds + _GRACE_SECONDS if seconds else 0)
        try:
            found = function(*arguments, **keywords)
            reply("value", found.tolist() if hasattr(found, "tolist") else found)
        except (Exception, SystemExit) as error:
            reply("error", repr(error))
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    serve()
