"""Calls a user's metric in separate processes, so that several run at once and each can end."""

import contextlib
import os
import pickle
import queue
import selectors
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import IO, Literal, NamedTuple, cast

import cloudpickle

from cpsbs_jax.grading import worker as script

_REHEARSAL_SECONDS = 60


class Call(NamedTuple):
    arguments: tuple[object, ...]
    keywords: Mapping[str, object]


class Reply(NamedTuple):
    kind: Literal["ready", "value", "error", "timeout", "crash"]
    value: object = None


class _Worker:
    def __init__(self) -> None:
        # The system closes our end of this pipe however we die, and the worker then ends itself.
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", script.__file__, str(watched)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[watched],
            start_new_session=True,  # so that whatever it starts can end with it
        )
        os.close(watched)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: tuple[object, ...], seconds: float | None) -> Reply:
        """After a timeout or a crash, the worker has ended."""
        try:
            self._requests.write(cloudpickle.dumps(tuple(request)))
            self._requests.flush()
            with selectors.DefaultSelector() as selector:
                selector.register(self._replies, selectors.EVENT_READ)
                has_replied = selector.select(seconds)
            reply = Reply(*pickle.load(self._replies)) if has_replied else Reply("timeout")
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            reply = Reply("crash")
        if reply.kind in ("timeout", "crash"):
            self.end()
        return reply

    def end(self) -> None:
        if self.is_alive:
            script.end_group(self._process.pid)
        self._process.wait()
        self._lifeline.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()


class Workers:
    """At most `count` processes that call `function`, each time for at most `seconds`.

    Loading is not timed. A metric may also load on its first call, which looks like a slow output.
    So once a first call has timed out, every new worker rehearses before it is timed.
    """

    def __init__(self, function: Callable[..., object], count: int, seconds: float | None):
        try:
            self._greeting = sys.path, cloudpickle.dumps(function)
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(f"the metric cannot be sent to a worker: {error}") from None
        self._seconds, self._threads = seconds, ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._started: list[_Worker] = []
        self._starting, self._is_closed = threading.Lock(), False
        self._first_call_timed_out = self._rehearsal_timed_out = False

    def submit(self, call: Call, rehearsal: Call) -> Future[Reply]:
        """`rehearsal` is a call that is not expected to hang. Its value is not used."""
        return self._threads.submit(self._reply, call, rehearsal)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._is_closed = True
        for worker in self._started:
            worker.end()

    def _reply(self, call: Call, rehearsal: Call) -> Reply:
        with contextlib.suppress(queue.Empty):
            while True:
                worker = self._idle.get_nowait()
                if worker.is_alive:
                    return self._timed(worker, call)
        if not self._first_call_timed_out:
            reply = self._timed(self._loaded(), call)
            if reply.kind != "timeout":
                return reply
            self._first_call_timed_out = True
        return self._timed(self._rehearsed(rehearsal), call)

    def _timed(self, worker: _Worker, call: Call) -> Reply:
        reply = worker.ask(call, self._seconds)
        self._idle.put(worker)
        return reply

    def _loaded(self) -> _Worker:
        with self._starting:
            if self._is_closed:
                raise CancelledError
            worker = _Worker()
            self._started = [*(other for other in self._started if other.is_alive), worker]
        reply = worker.ask(self._greeting, None)
        if reply.kind != "ready":
            cause = reply.value or "its process ended"
            raise ValueError(f"the metric cannot be loaded in a worker: {cause}")
        return worker

    def _rehearsed(self, rehearsal: Call) -> _Worker:
        worker = self._loaded()
        if not self._rehearsal_timed_out:
            reply = worker.ask(rehearsal, _REHEARSAL_SECONDS)
            self._rehearsal_timed_out |= reply.kind == "timeout"
        return worker if worker.is_alive else self._loaded()
