"""How a Transformer's weights and cache are split over the devices of a team.

Each shard has some of the heads, some of the MLP's hidden units and some of the vocabulary. We only
say where the arrays lie, and XLA adds the sums and gathers between devices.
"""

import dataclasses

import jax
import numpy as np
from jax.sharding import PartitionSpec

from cpsbs_jax.engines.flax.devices import BY_TEAM, EVERYWHERE, HEADS, PARTS, TEAMS, Devices
from cpsbs_jax.models.attention import Memory
from cpsbs_jax.models.layers import Shape
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search.lanes import Lanes
from cpsbs_jax.types import PyTree

_BY_OUTPUT = PartitionSpec((HEADS, PARTS))
_BY_INPUT = PartitionSpec(None, (HEADS, PARTS))


def for_devices(decoder: Transformer, devices: Devices) -> Transformer:
    """The decoder for weights that `place_weight` has put on these devices."""
    shape, shards, heads = decoder.shape, devices.shards, devices.mesh.shape[HEADS]
    divided = {
        "width": shape.width,
        "MLP's hidden size": shape.hidden,
        "keys' size": heads * shape.head_size,
    }
    for name, size in divided.items():
        if size % shards:
            raise ValueError(f"model_shards = {shards} does not divide the model's {name}, {size}")
    grouped = dataclasses.replace(shape, head_groups=heads, hidden_groups=shards)
    return dataclasses.replace(decoder, shape=grouped)


def weight_spec(path: str, size: tuple[int, ...], shards: int) -> PartitionSpec:
    """How the parameter at a path, such as decoder/layer_0/qkv/kernel, is split."""
    names = set(path.split("/"))
    if names & {"qkv", "mlp_in", "cross_query", "cross_memory", "cross_bias"}:
        return _BY_OUTPUT
    if path.endswith("_out/kernel"):
        return _BY_INPUT
    if path == "head" or path.endswith("embedding"):
        return _BY_INPUT if size[0] % shards else _BY_OUTPUT
    return EVERYWHERE


def place_weight(shape: Shape, devices: Devices, path: str, value: np.ndarray) -> jax.Array:
    """Sends each device its own part of one parameter, so that none ever holds the whole."""
    names = set(path.split("/"))
    if "qkv" in names:
        value = _regrouped(value, shape.qkv_sizes, shape.head_groups)
    elif names & {"cross_memory", "cross_bias"}:
        value = _regrouped(value, shape.qkv_sizes[1:], shape.head_groups)
    elif "mlp_in" in names and shape.gated:
        value = _regrouped(value, [shape.hidden] * 2, shape.hidden_groups)
    sharding = devices.sharding(weight_spec(path, value.shape, devices.shards))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def _regrouped(fused: np.ndarray, sizes: list[int], groups: int) -> np.ndarray:
    """Parts that lie one after the other, in the order that `unfuse` takes apart."""
    parts = [np.split(part, groups) for part in np.split(fused, np.cumsum(sizes)[:-1])]
    return np.concatenate([piece for group in zip(*parts, strict=True) for piece in group])


def shared_specs(devices: Devices, shared: PyTree) -> PyTree:
    """How the `shared` of a batch is split."""

    def of_node(node: object) -> Memory | PartitionSpec:
        if devices.shards == 1 or not isinstance(node, Memory):
            return jax.tree.map(lambda _: BY_TEAM, node)
        keys, values = PartitionSpec(TEAMS, HEADS, PARTS), PartitionSpec(TEAMS, HEADS, None, PARTS)
        return Memory._make((keys, values))

    return jax.tree.map(of_node, shared, is_leaf=lambda node: isinstance(node, Memory))


def lane_specs(devices: Devices, lanes: Lanes) -> PyTree:
    """How a batch in flight is split. All shards of a team make the same selection."""
    specs = jax.tree.map(lambda _: BY_TEAM, lanes)
    if devices.shards == 1:
        return specs
    entry = PartitionSpec(*lanes.cache.axes(TEAMS, None, None, HEADS, PARTS))
    cache = specs.cache.replace(
        shared=shared_specs(devices, lanes.cache.shared),
        entries=jax.tree.map(lambda _: entry, lanes.cache.entries),
    )
    return specs._replace(cache=cache)
