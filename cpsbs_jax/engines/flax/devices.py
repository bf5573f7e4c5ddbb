"""The devices of every host, as teams. A team holds one copy of the model, and has its own inputs.

A team is one device, unless the model is split into shards.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cpsbs_jax.types import PyTree

# The mesh's axes. Shards take whole key-value heads as far as those divide, and then parts of one.
TEAMS, HEADS, PARTS = "teams", "heads", "parts"
EVERYWHERE = PartitionSpec()
BY_TEAM = PartitionSpec(TEAMS)


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh

    @classmethod
    def of(
        cls, shards: int = 1, kv_heads: int = 1, devices: Sequence[jax.Device] | None = None
    ) -> Self:
        """Teams of `shards` devices, from `devices` or else from all that JAX has."""
        devices = devices or jax.devices()
        if len(devices) % shards:
            raise ValueError(
                f"model_shards = {shards} must divide the number of devices, "
                f"and JAX finds {len(devices)}"
            )
        heads = math.gcd(shards, kv_heads)
        grid = np.array(devices).reshape(-1, heads, shards // heads)
        # The parts of a head are passed between neighbours, which hangs as `whole_in_team` says.
        if len(grid) > 1 and heads < shards and devices[0].platform == "cpu":
            raise ValueError(
                f"model_shards = {shards} splits a key-value head, and on CPUs that needs all "
                f"{len(devices)} devices; give model_shards = {heads} or {len(devices)}"
            )
        return cls(Mesh(grid, (TEAMS, HEADS, PARTS)))

    @property
    def teams(self) -> int:
        return self.mesh.shape[TEAMS]

    @property
    def shards(self) -> int:
        return self.mesh.size // self.teams

    @property
    def is_one_cpu(self) -> bool:
        return self.mesh.size == 1 and self.mesh.devices.item().platform == "cpu"

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def in_each_team(self, function: Callable, common: PyTree, by_team: PyTree) -> PyTree:
        """`function(common, by_team)` in each team, on its share of the first axis of `by_team`.

        Each team runs a loop to its own end; automatic partitioning would join them at every step.
        """
        if self.teams == 1:
            return function(common, by_team)
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(EVERYWHERE, BY_TEAM),
            out_specs=BY_TEAM,
            axis_names={TEAMS} if self.shards > 1 else set(self.mesh.axis_names),
            check_vma=False,
        )(common, by_team)

    def whole_in_team(self, array: jax.Array) -> jax.Array:
        """Inside `in_each_team`, gives every shard of a team all of an array.

        To pad an array that is split, XLA passes parts between neighbours, and all teams must join
        in that. A team whose loop has ended never would.
        """
        if self.teams == 1 or self.shards == 1:
            return array
        return jax.lax.with_sharding_constraint(array, self.sharding(EVERYWHERE))

    def place(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        """Puts values that every host holds in full onto the devices."""
        sharding = self.sharding(spec)
        if jax.process_count() == 1:
            return jax.device_put(tree, sharding)

        def put(leaf: jax.Array | np.ndarray) -> jax.Array:
            if not isinstance(leaf, jax.Array) or not leaf.is_fully_addressable:
                leaf = np.asarray(leaf)
            # Weights that are on a device already stay there, uncopied.
            parts = [
                jax.device_put(leaf if spec == EVERYWHERE else leaf[index], device)
                for device, index in sharding.addressable_devices_indices_map(leaf.shape).items()
            ]
            return jax.make_array_from_single_device_arrays(leaf.shape, sharding, parts)

        return jax.tree.map(put, tree)

    def place_params(self, params: PyTree) -> PyTree:
        """Gives each team the parameters. Shards were put in their places as they were loaded."""
        return params if self.shards > 1 else self.place(params, EVERYWHERE)


def collect(tree: PyTree) -> PyTree:
    """The whole of a result that the teams made, as NumPy arrays on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)
