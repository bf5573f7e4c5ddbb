"""`steps` for many runs at once, whose slots read their predictions from rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.search import steps
from cpsbs_jax.search.chunks import update_at_once, update_live, zeros
from cpsbs_jax.search.steps import Prediction, Rules, Run
from cpsbs_jax.types import Beams, PyTree

# (an input's number, rows [K]) -> the predictions in those rows
Lookup = Callable[[Array, Array], Prediction]
# A CPU selects among this many candidates at a time, so that they stay in its cache.
_CANDIDATES = 1 << 20


class Runs(NamedTuple):
    """The runs of B inputs, R for each. Every array has the leading axes [B, R]."""

    run: Run
    row: Array  # [K]: each prefix's row; after `advance`, its parent's
    token: Array  # [K]: the latest


def init(
    rules: Rules, keys: Array, given: PyTree, active: Array, like: Prediction, room: int
) -> Runs:
    """Runs for keys [B, R] that start in row 0. `like` has the shapes of one prediction."""

    def one(key: Array, given: PyTree, active: Array) -> Runs:
        run = steps.init(rules, key, given, active, zeros(like.expected), room)
        blank = jnp.zeros(rules.strategy.k, jnp.int32)
        return Runs(run, blank, blank)

    return jax.vmap(jax.vmap(one))(keys, given, active)


def advance(rules: Rules, runs: Runs, lookup: Lookup, chooses: Array | bool = True) -> Runs:
    """One step of the live runs, in the inputs [B] that `chooses` marks. Some run must be live."""
    inputs, repeats, k = runs.row.shape

    def one(number: Array, before: Runs) -> Runs:
        seen = jax.vmap(steps.or_idle)(lookup(number // repeats, before.row), before.run.live)
        run, move = steps.advance(rules, before.run, seen)
        return Runs(run, before.row[move.parent], move.token)

    flat = jax.tree.map(lambda leaf: leaf.reshape(inputs * repeats, *leaf.shape[2:]), runs)
    live = flat.run.live.any(axis=1)
    wanted = live & jnp.repeat(jnp.broadcast_to(chooses, inputs), repeats)
    if tuning().piecewise:
        vocabulary = jax.eval_shape(lookup, 0, flat.row[0]).log_probs.shape[1]
        flat = update_live(one, flat, wanted, _CANDIDATES // (k * max(vocabulary, 1024)))
    else:
        flat = update_at_once(one, flat, wanted, stand_in=live.argmax())
    return jax.tree.map(lambda leaf: leaf.reshape(inputs, repeats, *leaf.shape[1:]), flat)


def finish(rules: Rules, runs: Runs) -> Beams:
    """The results, with the leading axes [B, R]."""
    return jax.vmap(jax.vmap(functools.partial(steps.finish, rules)))(runs.run)
