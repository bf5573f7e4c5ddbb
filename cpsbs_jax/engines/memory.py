"""The memory that a job may use, how much to put in a batch, and a refusal of what cannot fit."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from cpsbs_jax.cps.tail import head_size
from cpsbs_jax.engines.protocol import Workload

GB = 10**9
# Python and JAX, before any model.
RUNTIME_BYTES = 0.6 * GB
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Batch(NamedTuple):
    """Each team of devices takes `units` at a time: an input, and up to `runs` of its runs."""

    units: int
    runs: int


class Costs(NamedTuple):
    """The bytes that decoding takes on one device."""

    fixed: float
    unit: float  # for each input in a batch
    row: float  # for each hypothesis
    token: float  # for each token that a hypothesis has room for
    first_room: int  # the tokens that a batch has room for when it starts
    most_rows: int  # a batch of more is no faster
    weights: float = 0  # the part of `fixed` that more shards would divide
    shards: int = 1

    def of_unit(self, rows: int, room: int) -> float:
        return self.unit + rows * (self.row + room * self.token)

    def units_that_fit(self, allowed: float, rows: int, room: int) -> int:
        return int((allowed - self.fixed) // self.of_unit(rows, room))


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


def device_bytes() -> float:
    """The memory of one of JAX's devices."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or host_bytes() / jax.local_device_count()


def limit(memory_gb: float | None) -> float:
    """The bytes that one device may use. All hosts take the least, so they plan the same shapes."""
    allowed = 0.8 * device_bytes() if memory_gb is None else memory_gb * GB
    if jax.process_count() == 1:
        return allowed
    return float(multihost_utils.process_allgather(np.float32(allowed)).min())


def require(needed: float, allowed: float, what: str, advice: str) -> None:
    if needed > allowed:
        raise ValueError(
            f"{what} needs about {needed / GB:.1f} GB, and the limit (memory_gb) is "
            f"{allowed / GB:.1f} GB; {advice}"
        )


def selection_bytes(k: int, vocabulary: int) -> int:
    """What one strategy's `select` holds at once."""
    return 32 * k * vocabulary + 16 * k * head_size(k, k * vocabulary)


def prompt_lengths(workload: Workload) -> list[int]:
    return [len(example.ids) for example in workload.examples if example.ids] or [1]


def plan_batch(costs: Costs, allowed: float, workload: Workload, teams: int) -> Batch:
    k, runs, lengths = workload.strategy.k, workload.runs, prompt_lengths(workload)
    steps, inputs = workload.distribution.max_new_tokens, len(lengths)
    batch_size = workload.resources.batch_size
    what = f"k = {k} with max_new_tokens = {steps}, on a source of {max(lengths)} tokens,"
    needed = costs.fixed + costs.of_unit(k, steps)
    require(needed, allowed, what, _what_would_fit(costs, allowed, k, steps))

    # A batch can shrink to one unit and no further, so a unit's runs must fit at the limit.
    spare = allowed - costs.fixed - costs.unit
    rows_that_fit = min(spare // (costs.row + steps * costs.token), costs.most_rows)
    # With fewer inputs than teams, an input's runs are what is spread.
    parts = max(math.ceil(runs / max(rows_that_fit // k, 1)), min(teams // inputs, runs))
    runs_at_once = math.ceil(runs / parts)
    rows, wanted = runs_at_once * k, math.ceil(inputs * parts / teams)
    fitting = costs.units_that_fit(allowed, rows, costs.first_room)
    if batch_size is None:
        # A power of two lets calls with nearly the same number of inputs share a program.
        units = min(fitting, costs.most_rows // rows, 1 << (wanted - 1).bit_length())
        return Batch(max(units, 1), runs_at_once)
    units = min(math.ceil(batch_size / teams), wanted)
    needed = costs.fixed + units * costs.of_unit(rows, costs.first_room)
    advice = f"batch_size = {fitting * teams} would fit"
    require(needed, allowed, f"batch_size = {batch_size}", advice)
    return Batch(units, runs_at_once)


def _what_would_fit(costs: Costs, allowed: float, k: int, steps: int) -> str:
    """The settings, any one of which makes a run fit."""
    spare = allowed - costs.fixed - costs.unit
    most = {
        "max_new_tokens": (spare / k - costs.row) // costs.token,
        "k": spare // (costs.row + steps * costs.token),
    }
    fitting = [f"{name} = {int(value)}" for name, value in most.items() if value >= 1]
    needed = costs.fixed + costs.of_unit(k, steps)
    for_weights = allowed - (needed - costs.weights)
    if not fitting and costs.weights > for_weights > 0:
        fitting.append(f"model_shards = {costs.shards * shards_for(costs.weights, for_weights)}")
    if not fitting:
        fitting.append(f"memory_gb = {math.ceil(10 * needed / GB) / 10}")
    return f"{' or '.join(fitting)} would fit"


def shards_for(weights: float, allowed: float) -> int:
    """The least power of two of devices that hold these bytes, with `allowed` on each."""
    return 1 << (math.ceil(weights / allowed) - 1).bit_length()
