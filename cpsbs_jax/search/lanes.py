"""A batch in flight: its runs and their cache, with a lane for each input.

Each lane counts its own steps, so a finished one can take a new input while the others go on.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common import kept
from cpsbs_jax.common.history import split_histories
from cpsbs_jax.search import batch
from cpsbs_jax.search.batch import Runs
from cpsbs_jax.search.cache import cache_kind
from cpsbs_jax.search.cache.base import Cache, Children, Stepper
from cpsbs_jax.search.cache.shared_rows import SharedRows
from cpsbs_jax.search.chunks import take, zeros
from cpsbs_jax.search.steps import Prediction, Rules
from cpsbs_jax.types import Decoder, PyTree


class Prefilled(NamedTuple):
    """What a decoder's `prefill` gives."""

    shared: PyTree
    cache: PyTree
    logits: Array

    def without_entries(self) -> "Prefilled":
        return self._replace(cache=split_histories(self.cache)[1])


class Starts(NamedTuple):
    """What starts the R runs of each of n inputs."""

    keys: Array  # [n, R]
    given: PyTree  # [n, R, ...]
    active: Array  # [n, R]


class Lanes(NamedTuple):
    runs: Runs
    cache: Cache
    # [lanes]: the tokens that the cache has. That is fewer than `steps` after `resume`, and −1 in a
    # lane that was crowded out.
    cached: Array

    @property
    def busy(self) -> Array:
        """Whether each lane has a live slot."""
        return self.runs.run.live.any(axis=(1, 2))

    @property
    def steps(self) -> Array:
        """How many steps each lane has taken."""
        return self.runs.run.hypotheses.step.max(axis=1)

    @property
    def room(self) -> int:
        return self.runs.run.hypotheses.tokens.shape[-1]

    @property
    def full(self) -> Array:
        """Whether some lane needs more room for its next step."""
        return (self.busy & (self.steps >= self.room)).any()

    @property
    def claims(self) -> Array:
        """The rows that each lane is likely to need: those of its slots that have not finished."""
        run = self.runs.run
        is_open = ~run.hypotheses.finished & run.live.any(axis=2, keepdims=True)
        return is_open.sum(axis=(1, 2), dtype=jnp.int32)

    @property
    def crowded_out(self) -> Array:
        """The lanes whose rows found no place. They must be paused before the next step."""
        return self.busy & (self.cached < 0)

    def has_space_for(self, count: Array) -> Array:
        """Whether so many more inputs could start."""
        has_lanes = (~self.busy).sum() >= count
        if self.cache.places is None:
            return has_lanes
        rows = self.runs.row[0].size
        return has_lanes & (self.claims.sum() + count * rows <= self.cache.places)


def prefill_shapes(decoder: Decoder, params: PyTree, inputs: PyTree, steps: int) -> Prefilled:
    """The shapes for one of inputs [B, ...]; `params` and `inputs` may be shapes alone."""
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    leaves, structure = jax.tree.flatten((params, one))
    return _prefill_shapes(cast(Hashable, decoder), structure, tuple(leaves), steps)


@functools.lru_cache(maxsize=64)
def _prefill_shapes(decoder: Decoder, structure: PyTree, leaves: tuple, steps: int) -> Prefilled:
    def trace() -> tuple[list[tuple], PyTree]:
        arguments = structure.unflatten(leaves)
        found = Prefilled(*jax.eval_shape(lambda p, x: decoder.prefill(p, x, steps), *arguments))
        return [(x.shape, x.dtype) for x in jax.tree.leaves(found)], jax.tree.structure(found)

    kinds, of_result = kept.recall(("prefill", decoder, structure, leaves, steps), trace)
    return of_result.unflatten(jax.ShapeDtypeStruct(*kind) for kind in kinds)


def shapes(
    stepper: Stepper,
    one: Prefilled,
    starts: Starts,
    count: int,
    room: int,
    places: int | None = None,
) -> Lanes:
    """The shapes of `count` lanes, for inputs like `one` and runs like `starts`.

    With `places`, only so many of their rows can be live at once.
    """
    entries, state = split_histories(one.cache)
    prediction, runs = _first_step.eval_shape(
        stepper.decoder, room, stepper.rules, one.logits, state, starts
    )
    rows = starts.active.shape[1] * stepper.rules.strategy.k
    sizes = Cache(one.shared, prediction, state, entries), count, rows, room
    cache = SharedRows.with_places(*sizes, places) if places else cache_kind().shapes(*sizes)
    runs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), runs)
    return Lanes(runs, cache, jax.ShapeDtypeStruct((count,), jnp.int32))  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_step(
    decoder: Decoder, room: int, rules: Rules, logits: Array, state: PyTree, starts: Starts
) -> tuple[Prediction, Runs]:
    """Only its shapes are used. It is jitted so that JAX remembers them from call to call."""
    prediction = Stepper(decoder, None, rules).predict(logits, state)
    return prediction, batch.init(rules, *starts, prediction, room)


def blank(like: Lanes) -> Lanes:
    """Lanes of these shapes. Each needs `admit`, or to be left out by `only`."""
    return Lanes(zeros(like.runs), like.cache.blank(like.cache), zeros(like.cached))


def admit(stepper: Stepper, lanes: Lanes, into: Array, read: Prefilled, starts: Starts) -> Lanes:
    """Starts n inputs in the lanes `into` [n]. An input whose lane is out of bounds is dropped."""
    prediction = jax.vmap(stepper.predict)(read.logits, read.cache)
    runs = batch.init(stepper.rules, *starts, take(prediction, 0), lanes.room)

    def put(tree: PyTree, place: object, values: PyTree) -> PyTree:
        return jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), tree, values)

    cache = lanes.cache.replace(
        shared=put(lanes.cache.shared, into, read.shared),
        prediction=put(lanes.cache.prediction, (into, 0), prediction),
        state=put(lanes.cache.state, (into, 0), read.cache),
    )
    return Lanes(put(lanes.runs, into, runs), cache, put(lanes.cached, into, 0))


def only(lanes: Lanes, held: Array) -> Lanes:
    """Ends whatever is in the lanes that are not `held` [lanes]."""
    run = lanes.runs.run
    return lanes._replace(runs=lanes.runs._replace(run=run._replace(cut=run.cut | ~held[:, None])))


def resume(lanes: Lanes, into: Array, paused: Runs) -> Lanes:
    """Puts runs [R] that have begun into a lane that has just been admitted for their input."""
    paused = paused._replace(row=jnp.zeros_like(paused.row))
    runs = jax.tree.map(
        lambda old, new: old.at[into].set(resized(new, old.shape[1:])), lanes.runs, paused
    )
    return lanes._replace(runs=runs)


def step(stepper: Stepper, lanes: Lanes) -> Lanes:
    """Chooses each live run's next beam, and runs the decoder on it.

    A lane whose cache is behind its runs chooses nothing, and is fed the tokens that it has.
    """
    predictions, t = lanes.cache.prediction, jnp.minimum(lanes.cached, lanes.room - 1)
    chooses = lanes.cached == lanes.steps
    runs = batch.advance(stepper.rules, lanes.runs, lambda *at: take(predictions, at), chooses)
    token = jax.vmap(lambda tokens, at: tokens[..., at])(runs.run.hypotheses.tokens, t)
    by_lane = (each.reshape(len(each), -1) for each in (runs.row, token, runs.run.live))
    parent_row, token, live = by_lane
    cached = lanes.cached + lanes.busy
    if lanes.cache.places is not None:
        # A fork can take a finished slot, so a lane may need more rows than it claimed.
        fits = _oldest_that_fit(live.sum(axis=1), lanes.steps, lanes.cache.places)
        live, cached = live & fits[:, None], jnp.where(fits, cached, -1)
    cache, row = lanes.cache.extend(stepper, Children(parent_row, token, live, t))
    return Lanes(runs._replace(row=row.reshape(runs.row.shape)), cache, cached)


def _oldest_that_fit(rows: Array, steps: Array, places: int) -> Array:
    """Whether each lane's `rows` get places, if those that have taken more steps come first."""
    order = jnp.argsort(-steps)
    return (jnp.cumsum(rows[order]) <= places)[jnp.argsort(order)]


def advance(stepper: Stepper, lanes: Lanes, goes_on: Callable[[Lanes], Array]) -> Lanes:
    """The one beam loop. `goes_on` must be False once the lanes are full, or none is busy.

    Where rows share their places, it must also be False once a lane is crowded out.
    """
    return lax.while_loop(goes_on, functools.partial(step, stepper), lanes)


def resized(array: Array, shape: tuple[int, ...]) -> Array:
    """An array of `Lanes` for another room: cut, or padded with zeros, at the end of each axis."""
    array = array[tuple(map(slice, shape))]
    if array.shape == shape:
        return array
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
