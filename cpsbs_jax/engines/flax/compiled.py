"""The jitted programs that the host calls on a running batch. Each runs in every team."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding

from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.common.kept import program
from cpsbs_jax.engines.batched import Units
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices
from cpsbs_jax.engines.flax.shards import lane_specs
from cpsbs_jax.engines.keys import keys_from
from cpsbs_jax.search import batch, lanes
from cpsbs_jax.search.batch import Runs
from cpsbs_jax.search.cache.base import Stepper
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.lanes import Lanes, Prefilled, Starts
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams, Decoder, PyTree


class LaneStatus(NamedTuple):
    """Of each lane, when the loop stops."""

    busy: Array
    steps: Array
    claims: Array
    crowded_out: Array
    results: Beams  # they count where the lane is not busy


def starts_of(seed: Array, stream: Array, units: Units) -> Starts:
    line, first, active = map(jnp.asarray, units[:3])
    return Starts(keys_from(seed, stream, line, first, active.shape[1]), units.given, active)


def blank(devices: Devices, shapes: Lanes) -> Lanes:
    """Lanes of these shapes, with nothing in them."""
    if not (tuning().piecewise and devices.is_one_cpu and shapes.cache.entries):
        return _blank(devices, *_described(shapes))
    # Most of a pool is never written, and filling it with zeros would take seconds and gigabytes.
    leaves, structure = jax.tree.flatten(shapes.cache.entries)
    entries = jax.tree.unflatten(structure, [_unwritten(leaf.shape, leaf.dtype) for leaf in leaves])
    rest = _blank(devices, *_described(shapes._replace(cache=shapes.cache.replace(entries=[]))))
    return rest._replace(cache=rest.cache.replace(entries=devices.place(entries, BY_TEAM)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unwritten(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Memory as the system hands it out. On a CPU, `lax.empty` gives zeros."""
    return buffer_callback(lambda context, array: None, jax.ShapeDtypeStruct(shape, dtype))()


def _described(shapes: Lanes) -> tuple[jax.tree_util.PyTreeDef, tuple]:
    leaves, structure = jax.tree.flatten(shapes)
    return structure, tuple(leaves)


@program(static=3)
def _blank(devices: Devices, structure: jax.tree_util.PyTreeDef, leaves: tuple) -> Lanes:
    return _in_place(devices, lanes.blank(jax.tree.unflatten(structure, leaves)))


@program(static=2, donated=2)
def admit(
    decoder: Decoder,
    devices: Devices,
    state: Lanes,
    rules: Rules,
    seed_and_stream: tuple[Array, Array],
    into: Array,
    read: Prefilled,
    units: Units,
) -> Lanes:
    """Starts units whose prompts have been `read`, in the lanes `into` of their teams."""

    def in_team(common: tuple, by_team: tuple) -> Lanes:
        (rules, seed, stream), (state, into, read, units) = common, by_team
        starts = starts_of(seed, stream, units)
        return lanes.admit(Stepper(decoder, None, rules), state, into, read, starts)

    common, by_team = (rules, *seed_and_stream), (state, into, read, units)
    return _in_place(devices, devices.in_each_team(in_team, common, by_team))


@program(static=2, donated=2)
def advance(
    decoder: Decoder,
    devices: Devices,
    state: Lanes,
    params: PyTree,
    rules: Rules,
    held: Array,
    enough_free: Array,
) -> tuple[Lanes, LaneStatus]:
    """Runs the `held` lanes, until a team has enough free ones, needs more room, or is done."""

    def in_team(common: tuple, by_team: tuple) -> tuple[Lanes, LaneStatus]:
        (params, rules, enough_free), (state, held) = common, by_team

        def goes_on(state: Lanes) -> Array:
            needs_the_host = state.full | state.has_space_for(enough_free)
            if state.cache.places is not None:
                needs_the_host |= state.crowded_out.any()
            return state.busy.any() & ~needs_the_host

        stepper = Stepper(decoder, params, rules, devices.whole_in_team)
        state = lanes.advance(stepper, lanes.only(state, held), goes_on)
        results = batch.finish(rules, state.runs)
        return state, LaneStatus(state.busy, state.steps, state.claims, state.crowded_out, results)

    state, status = devices.in_each_team(in_team, (params, rules, enough_free), (state, held))
    return _in_place(devices, state), status


@jax.jit
def copied(runs: Runs) -> Runs:
    """Runs that outlive their batch's next step, which writes over its own."""
    return jax.tree.map(jnp.copy, runs)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def resume(devices: Devices, state: Lanes, into: Array, paused: Runs, lane: Array) -> Lanes:
    """Gives the lane `into`, which has just been admitted, the runs that were paused in `lane`."""
    return _in_place(devices, lanes.resume(state, into, take(paused, lane)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def resize(
    devices: Devices, shape: tuple[int, ...], sharding: NamedSharding, array: Array, kept: Array
) -> Array:
    """One array of `Lanes` in another shape, with the lanes `kept` [lanes] of each team.

    With `kept` [lanes, rows], it keeps single rows, which are counted over all of a team's lanes.
    """

    def in_team(_: None, by_team: tuple[Array, Array]) -> Array:
        array, kept = by_team
        array = array.reshape(-1, *array.shape[kept.ndim :])
        return lanes.resized(array[kept], (len(kept), *shape[1:]))

    resized = devices.in_each_team(in_team, None, (array, kept))
    return lax.with_sharding_constraint(resized, sharding)


def _in_place(devices: Devices, state: Lanes) -> Lanes:
    """Pins where the arrays lie, so that every program can write over those of the last."""
    shardings = jax.tree.map(devices.sharding, lane_specs(devices, state))
    return lax.with_sharding_constraint(state, shardings)
