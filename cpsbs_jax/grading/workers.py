"""Calls a user's metric in processes of their own, so that several run at once and each can end."""

import contextlib
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Literal, NamedTuple, cast

import cloudpickle

_SCRIPT = Path(__file__).with_name("worker.py")


class Reply(NamedTuple):
    kind: Literal["ready", "value", "error", "timeout"]
    value: object = None


class Workers:
    def __init__(self, function: Callable[..., object], count: int, seconds: float | None):
        try:
            self._greeting = sys.path, cloudpickle.dumps(function), seconds
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(f"the metric cannot be sent to a worker: {error}") from None
        self._seconds, self._threads = seconds, ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[subprocess.Popen] = queue.SimpleQueue()
        self._running: set[subprocess.Popen] = set()

    def submit(self, arguments: tuple, keywords: dict[str, object]) -> Future[Reply]:
        return self._threads.submit(self._call, (arguments, keywords))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._running):
            self._end(worker)

    def _call(self, request: object) -> Reply:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            # In a session of its own, so that whatever it starts ends with it.
            command, pipe = [sys.executable, "-P", str(_SCRIPT)], subprocess.PIPE
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            self._running.add(worker)
            if (greeted := self._ask(worker, self._greeting, None)).kind != "ready":
                return greeted
        reply = self._ask(worker, request, self._seconds)
        if worker in self._running:
            self._idle.put(worker)
        return reply

    def _ask(self, worker: subprocess.Popen, request: object, seconds: float | None) -> Reply:
        requests, replies = cast(tuple[IO[bytes], IO[bytes]], (worker.stdin, worker.stdout))
        try:
            requests.write(cloudpickle.dumps(request))
            requests.flush()
            if select.select([replies], [], [], seconds)[0]:
                return Reply(*pickle.load(replies))
            reply = Reply("timeout")
        except (EOFError, BrokenPipeError):
            reply = Reply("error", f"the end of its process, with the status {worker.wait()},")
        self._end(worker)
        return reply

    def _end(self, worker: subprocess.Popen) -> None:
        self._running.discard(worker)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
