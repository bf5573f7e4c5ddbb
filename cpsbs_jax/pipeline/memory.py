"""How much to put in a batch, and a refusal of what cannot fit, from shapes alone."""

import math
from typing import NamedTuple

import jax
import numpy as np
import psutil

from cpsbs_jax.cps.tail import head_size
from cpsbs_jax.history import split_histories
from cpsbs_jax.models.transformer import Prompt
from cpsbs_jax.pipeline.model import Model, padded_length
from cpsbs_jax.pipeline.options import Options, ScoreOptions
from cpsbs_jax.search.loop import prefill_shapes
from cpsbs_jax.search.prefixes import size_in_bytes

GB = 10**9
# On a CPU, a batch larger than this is no faster.
_CPU_BATCH_BYTES = 1.4 * GB
_CPU_BATCH_ROWS = 512
_RUNTIME_BYTES = 0.5 * GB


class Batch(NamedTuple):
    """Each device takes `units` at a time: an input, and up to `runs` of its runs."""

    units: int
    runs: int


def limit(options: ScoreOptions) -> float:
    """The bytes that one device may use."""
    if options.memory_gb is not None:
        return options.memory_gb * GB
    stats = jax.local_devices()[0].memory_stats() or {}
    return 0.8 * stats.get("bytes_limit", psutil.virtual_memory().total / jax.local_device_count())


def require(needed: float, options: ScoreOptions, what: str, advice: str) -> None:
    if needed > limit(options):
        raise ValueError(
            f"{what} needs about {needed / GB:.1f} GB, and the limit (memory_gb) is "
            f"{limit(options) / GB:.1f} GB; {advice}"
        )


def reading_bytes(model: Model, length: int) -> float:
    """The model itself, and the attention scores of one input of this length."""
    scores = 12 * model.decoder.shape.heads * length**2
    return _RUNTIME_BYTES + size_in_bytes(model.params) + scores


def plan_batch(
    model: Model, options: Options, k: int, runs: int, inputs: int, longest: int
) -> Batch:
    """The batch for `inputs` sources of up to `longest` tokens, each with `runs` runs of k."""
    length, steps = padded_length(longest), options.max_new_tokens
    prompt = Prompt(np.zeros((1, length), np.int32), np.ones(1, np.int32))
    shared, cache, logits = prefill_shapes(model.decoder, model.params, prompt, steps)
    histories, state = split_histories(cache)
    row = (
        size_in_bytes(histories) * (1 + 1 / steps) + 2 * size_in_bytes((state, logits)) + 16 * steps
    )
    selecting = 32 * k * logits.size + 16 * k * head_size(k, k * logits.size)
    # Rows come in calls of 16, so up to that many are spare.
    fixed = reading_bytes(model, length) + selecting + 16 * row
    unit: float = 4 * size_in_bytes(shared)
    what = f"k = {k} with max_new_tokens = {steps}, on a source of {longest} tokens,"
    require(fixed + unit + k * row, options, what, "lower k or max_new_tokens")

    room, devices = limit(options) - fixed, jax.device_count()
    if jax.default_backend() == "cpu":
        room = min(room, _CPU_BATCH_BYTES, unit + _CPU_BATCH_ROWS * (row + unit / k))
    # With fewer inputs than devices, an input's runs are what is spread.
    parts = max(math.ceil(runs / max((room - unit) // (k * row), 1)), min(devices // inputs, runs))
    runs_at_once = math.ceil(runs / parts)
    # Tiles round an input's rows up, by less than half of them and less than 16.
    rows = runs_at_once * k
    unit += (rows + min(rows // 2, 15) * (inputs * parts > devices)) * row
    wanted = math.ceil(inputs * parts / devices)
    if options.batch_size is None:
        # A power of two lets calls with nearly the same number of inputs share a program.
        return Batch(int(min(max(room // unit, 1), 1 << (wanted - 1).bit_length())), runs_at_once)
    units = min(math.ceil(options.batch_size / devices), wanted)
    require(fixed + units * unit, options, f"batch_size = {options.batch_size}", "lower it")
    return Batch(units, runs_at_once)
