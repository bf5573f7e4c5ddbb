"""Compiles the beam loop for NVIDIA H100s, with no GPU present, and counts what a step must do.

XLA's CUDA plugin can compile for a device from its description alone. `make h100` installs the
plugin, which needs CUDA's ptxas on the PATH. The counts are no timings: they leave out the caches
of the chip, and the compiler's autotuning.
"""

import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util
from jax.experimental import topologies
from jax.sharding import PartitionSpec

from benchmarks import shapes
from benchmarks.measuring import Row, in_fresh_process
from benchmarks.settings import Settings
from benchmarks.traffic import Launch, Program
from cpsbs_jax import Target
from cpsbs_jax.common import hardware
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.batched import pack
from cpsbs_jax.engines.flax import compiled, shards
from cpsbs_jax.engines.flax.devices import BY_TEAM, EVERYWHERE, Devices
from cpsbs_jax.engines.flax.padding import pad
from cpsbs_jax.engines.memory import GB
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search import lanes
from cpsbs_jax.search.cache.base import Stepper
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.types import PyTree

_K, _PROMPT = 16, 128
# From NVIDIA's specification of the H100 SXM, in the fields of XLA's GpuDeviceInfoProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * GB,
    "memory_bandwidth": 3350 * GB,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9, feature_extension: ACCELERATED_FEATURES}",
}


class Work(NamedTuple):
    model: str
    method: str
    inputs: int
    limit: int  # max_new_tokens
    room: int  # the stage that is compiled
    shards: int = 1
    places: int | None = None  # if the inputs share fewer rows than they have slots


_MODELS = {"1.5B": shapes.QWEN_1_5B, "70B": shapes.LLAMA_70B}
WORKS = (
    Work("1.5B", "pivotal", 32, limit=512, room=512),
    Work("1.5B", "pivotal", 32, limit=2048, room=512),
    Work("1.5B", "pivotal", 48, limit=2048, room=512, places=512),
    Work("1.5B", "cpsbs", 32, limit=2048, room=512),
    Work("1.5B", "beam", 32, limit=2048, room=512),
    Work("70B", "pivotal", 16, limit=2048, room=2048, shards=8),
)


def run(settings: Settings) -> list[Row]:
    wanted = (work for work in WORKS if settings.wants(f"{work.model} {work.method} {work.limit}"))
    return [in_fresh_process(_count, work) for work in wanted]


def _count(work: Work) -> Row:
    program = compile_loop(work)
    step, memory = Program(program.as_text() or "").step(), program.memory_analysis()
    assert memory is not None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes + results
    return work._asdict() | {
        "rows": work.places or work.inputs * _K,
        "GB moved": _gigabytes(step),
        "of it in trips by data": _gigabytes([launch for launch in step if launch.by_data]),
        "kernels": len(step),
        "GB held": held / GB,
    }


def _gigabytes(launches: Sequence[Launch]) -> float:
    return sum(launch.moved for launch in launches) / GB


def compile_loop(work: Work) -> jax.stages.Compiled:
    """The very program that a runner calls, for one of the devices that share the work."""
    hardware.chosen = hardware.ACCELERATOR
    model = _MODELS[work.model]
    devices = Devices.of(work.shards, model.shape.kv_heads, _absent_devices(work.shards))
    decoder, params = shards.for_devices(model, devices), _param_shapes(model, devices)
    rules = Rules(METHODS[work.method](_K), Target(), (1,), work.limit)
    one = lanes.prefill_shapes(decoder, params, pad([[]], _PROMPT), 1)
    starts = jax.eval_shape(compiled.starts_of, 0, 0, pack([Request(Example(1), 1)], 1, 1))
    stepper = Stepper(decoder, params, rules)
    state = lanes.shapes(stepper, one, starts, work.inputs, work.room, work.places)
    there = functools.partial(_there, devices)
    state = jax.tree.map(there, state, shards.lane_specs(devices, state))
    rules, enough_free = jax.tree.map(lambda x: there(x, EVERYWHERE), (rules, np.int32(1)))
    held = there(np.ones(work.inputs, bool), BY_TEAM)
    lowered = compiled.advance.jitted.lower(
        decoder, devices, state, params, rules, held, enough_free
    )
    options: dict = {"xla_gpu_autotune_level": 0}  # tuning would run kernels
    return lowered.compile(options)


def _param_shapes(model: Transformer, devices: Devices) -> PyTree:
    flat = traverse_util.flatten_dict(jax.eval_shape(lambda: shapes.random_params(model)), sep="/")
    for path, leaf in flat.items():
        flat[path] = _there(devices, leaf, shards.weight_spec(path, leaf.shape, devices.shards))
    return traverse_util.unflatten_dict(flat, sep="/")


def _there(devices: Devices, value: PyTree, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    like = jax.eval_shape(lambda own: own, value)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=devices.sharding(spec))


def _absent_devices(count: int) -> Sequence[jax.Device]:
    from jax._src import xla_bridge  # JAX has no public way to add a plugin without starting it

    folder = os.environ.get("CUDA_PJRT")
    plugin = next(Path(folder).rglob("xla_cuda_plugin.so"), None) if folder else None
    if plugin is None or not shutil.which("ptxas"):
        raise ValueError("this needs CUDA's ptxas on the PATH, and the plugin of `make h100`")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # only a real GPU could load it
    xla_bridge.register_plugin("cuda", library_path=str(plugin))
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    description = (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "H100" '
        "dnn_version_info {major: 9, minor: 12}"
    )
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology=topology
    ).devices
