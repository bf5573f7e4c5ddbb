"""`steps` for many runs at once, whose slots read their predictions from a table of rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.hardware import tuning
from cpsbs_jax.search import steps
from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.search.steps import Prediction, Rules, Run
from cpsbs_jax.types import Beams, PyTree


class Runs(NamedTuple):
    """The runs of B inputs, R for each, along one axis of B·R."""

    run: Run
    row: Array  # [K]: each prefix's row; after `advance`, its parent's
    token: Array  # [K]: the latest


def init(rules: Rules, keys: Array, given: PyTree, active: Array, table: Prediction) -> Runs:
    """Runs for keys [B, R]. Row b of `table` is input b's empty prefix, and its last is idle."""
    idle_row, repeats = table.log_probs.shape[0] - 1, keys.shape[1]
    expected = table.expected
    stepwise = None if expected is None else zeros(jax.eval_shape(lambda x: x[0], expected))

    def one(example: Array, key: Array, given: PyTree, active: Array) -> Runs:
        run = steps.init(rules, key, given, active, stepwise)
        return Runs(run, jnp.where(run.live, example, idle_row), run.hypotheses.length)

    flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (keys, given, active))
    return jax.vmap(one)(jnp.arange(keys.size, dtype=jnp.int32) // repeats, *flat)


def advance(rules: Rules, runs: Runs, table: Prediction) -> Runs:
    """One step of the runs that are still live, a chunk of them at a time."""

    def one(_: Array, own: Runs) -> Runs:
        run, move = steps.advance(rules, own.run, take(table, own.row))
        return Runs(run, own.row[move.parent], move.token)

    chunk = tuning().candidates // (rules.strategy.k * max(table.log_probs.shape[1], 1024))
    return update_live(one, runs, runs.run.live.any(axis=1), chunk)


def finish(rules: Rules, runs: Runs, examples: int) -> Beams:
    """The results, with the leading axes [B, R]."""
    beams = jax.vmap(functools.partial(steps.finish, rules))(runs.run)
    return jax.tree.map(lambda leaf: leaf.reshape(examples, -1, *leaf.shape[1:]), beams)
