"""Clocks, a fresh process for each measurement, and tables."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

Row = dict[str, Any]


def threads() -> int:
    """The cores that this process may use, which is what JAX takes."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def hardware() -> str:
    import jax

    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return f"{devices}, {threads()} cores, jax {jax.__version__}"


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def fastest(function: Callable[[], Any], tries: int) -> float:
    return min(timed(function)[0] for _ in range(tries))


def gigabytes(usage: Any) -> float:
    """The peak resident memory in a `resource` usage record."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that one system's threads, memory and compiled programs do not count for the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def command(*arguments: str, **environment: str) -> Row:
    """The seconds and the peak memory of one `cpsbs` command."""
    start, line = time.perf_counter(), [sys.executable, "-m", "cpsbs_jax", *arguments]
    with tempfile.TemporaryFile("w+") as errors:
        run = subprocess.Popen(
            line, stdout=subprocess.DEVNULL, stderr=errors, env=os.environ | environment
        )
        _, status, usage = os.wait4(run.pid, 0)
        errors.seek(0)
        message = errors.read()
    refused = "limit (memory_gb)" in message
    if status and not refused:
        raise ValueError(f"cpsbs {' '.join(arguments)} failed: {message[-300:]}")
    used: Row = {"seconds": time.perf_counter() - start, "peak GB": gigabytes(usage)}
    return used | ({"refused": "yes"} if refused else {})


def markdown(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    cells = (
        [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
