"""The memory that a run may use, how much to put in a batch, and a refusal of what cannot fit."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from cpsbs_jax.cps.tail import head_size
from cpsbs_jax.options import Options
from cpsbs_jax.search.sharding import least_of_hosts

GB = 10**9
# Python and JAX, before any model.
RUNTIME_BYTES = 0.6 * GB
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Batch(NamedTuple):
    """Each device takes `units` at a time: an input, and up to `runs` of its runs."""

    units: int
    runs: int


class Costs(NamedTuple):
    """The bytes that decoding takes on one device."""

    fixed: float
    unit: float  # for each input in a batch
    row: float  # for each hypothesis
    enough: float = math.inf  # a batch larger than this is no faster


def host_bytes() -> int:
    """The host's memory, or a container's limit where that is less."""
    entries = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    groups = [Path(entry.split(":", 2)[2].lstrip("/")) for entry in entries]
    limits = [psutil.virtual_memory().total]
    # A limit on any enclosing group holds too. The two files are those of cgroup 2 and 1.
    for group in {Path()}.union(groups, *(group.parents for group in groups)):
        for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
            text = (_GROUPS / file).read_text().strip() if (_GROUPS / file).exists() else ""
            limits += [int(text)] if text.isdecimal() else []
    return min(limits)


def limit(memory_gb: float | None) -> float:
    """The bytes that one of JAX's devices may use. Hosts share it, so they plan the same shapes."""
    if memory_gb is not None:
        return least_of_hosts(memory_gb * GB)
    stats = jax.local_devices()[0].memory_stats() or {}
    return least_of_hosts(
        0.8 * (stats.get("bytes_limit") or host_bytes() / jax.local_device_count())
    )


def require(needed: float, allowed: float, what: str, advice: str) -> None:
    if needed > allowed:
        raise ValueError(
            f"{what} needs about {needed / GB:.1f} GB, and the limit (memory_gb) is "
            f"{allowed / GB:.1f} GB; {advice}"
        )


def selection_bytes(k: int, vocabulary: int) -> int:
    """What one strategy's `select` holds at once."""
    return 32 * k * vocabulary + 16 * k * head_size(k, k * vocabulary)


def plan_batch(
    costs: Costs,
    allowed: float,
    options: Options,
    k: int,
    runs: int,
    lengths: list[int],
    devices: int,
) -> Batch:
    """The batch for sources of these lengths, each with `runs` runs of k."""
    fixed, unit, row, enough = costs
    steps, inputs = options.max_new_tokens, len(lengths)
    what = f"k = {k} with max_new_tokens = {steps}, on a source of {max(lengths)} tokens,"
    require(fixed + unit + k * row, allowed, what, "lower k or max_new_tokens")

    room = min(allowed - fixed, enough)
    runs_that_fit = max((room - unit) // (k * row), 1)
    # With fewer inputs than devices, an input's runs are what is spread.
    parts = max(math.ceil(runs / runs_that_fit), min(devices // inputs, runs))
    runs_at_once = math.ceil(runs / parts)
    # Tiles round an input's rows up, by less than half of them and less than 16.
    rows = runs_at_once * k
    unit += (rows + min(rows // 2, 15) * (inputs * parts > devices)) * row
    wanted = math.ceil(inputs * parts / devices)
    if options.batch_size is None:
        # A power of two lets calls with nearly the same number of inputs share a program.
        return Batch(int(min(max(room // unit, 1), 1 << (wanted - 1).bit_length())), runs_at_once)
    units = min(math.ceil(options.batch_size / devices), wanted)
    require(fixed + units * unit, allowed, f"batch_size = {options.batch_size}", "lower it")
    return Batch(units, runs_at_once)
