"""Spreads the leading axis of a batch over every device of every host, with no collectives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

EVERYWHERE = PartitionSpec()
BY_INPUT = PartitionSpec("inputs")
BY_ROW = PartitionSpec(None, "inputs")


@functools.cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("inputs",))


def on_each_device(function: Callable, in_specs: Any, out_specs: Any) -> Callable:
    """Each device runs its loop to its own end; automatic partitioning would join every step."""
    return jax.shard_map(
        function, mesh=mesh(), in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def place(tree: Any, spec: PartitionSpec) -> Any:
    """Puts values that every host holds in full onto the devices."""
    sharding = NamedSharding(mesh(), spec)

    def put(leaf: Any) -> jax.Array:
        if jax.process_count() == 1:
            return jax.device_put(leaf, sharding)
        if not isinstance(leaf, jax.Array) or not leaf.is_fully_addressable:
            leaf = np.asarray(leaf)
        # Weights that are on a device already stay there, uncopied.
        parts = [
            jax.device_put(leaf if spec == EVERYWHERE else leaf[index], device)
            for device, index in sharding.addressable_devices_indices_map(leaf.shape).items()
        ]
        return jax.make_array_from_single_device_arrays(leaf.shape, sharding, parts)

    return jax.tree.map(put, tree)


def least_of_hosts(value: float) -> float:
    """Every host must call this, and all get the same answer."""
    if jax.process_count() == 1:
        return value
    return float(multihost_utils.process_allgather(np.float32(value)).min())


def collect(tree: Any) -> Any:
    """The whole of a result that was made BY_INPUT, as NumPy arrays on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)
