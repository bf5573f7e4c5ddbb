"""How many steps an accelerator takes on long outputs, with and without sharing its rows.

The model is a stand-in that only decides when an output ends. The steps are counts, and no timings.
"""

import dataclasses
import warnings
from unittest import mock

import jax.numpy as jnp
import numpy as np
import scipy
import tokenizers
from jax import Array

import cpsbs_jax
from benchmarks.measuring import Row, in_fresh_process
from benchmarks.settings import Settings
from cpsbs_jax.common import hardware
from cpsbs_jax.common.history import History
from cpsbs_jax.engines.flax import compiled
from cpsbs_jax.search.lanes import Lanes
from cpsbs_jax.types import PyTree

_INPUTS, _K, _ROWS, _LIMIT, _WORDS = 512, 16, 512, 1024, 15
_MEDIAN, _SPREADS = 200, (0.25, 0.5)  # of the lengths, and of their logarithms


@dataclasses.dataclass(frozen=True)
class _Rambler:
    """Its parameters are the logits [T, V] of each step. Token 0 ends an output."""

    eos_ids: tuple[int, ...] = (0,)

    def prefill(self, params: Array, prompt: PyTree, steps: int) -> tuple[Array, History, Array]:
        return prompt.length, History(jnp.zeros((steps, 1))), params[0]

    def step(
        self, params: Array, shared: Array, cache: History, token: Array, t: Array
    ) -> tuple[History, Array]:
        return cache.write(t, jnp.zeros(1)), params[t + 1]


def run(settings: Settings) -> list[Row]:
    factors = 1, hardware.ACCELERATOR.lanes_for_long_outputs
    return [in_fresh_process(_count, spread, factor) for spread in _SPREADS for factor in factors]


def _model(spread: float) -> cpsbs_jax.Model:
    """Its lengths are log-normal."""
    goes_on = scipy.stats.lognorm(spread, scale=_MEDIAN).logsf(np.arange(_LIMIT + 2))
    ends = np.clip(-np.expm1(np.diff(goes_on)), 1e-12, 0.5)
    logits = np.log(np.column_stack([ends, *[(1 - ends) / _WORDS] * _WORDS])).astype(np.float32)
    words = {f"w{n}": n for n in range(_WORDS + 1)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    return cpsbs_jax.from_flax(_Rambler(), logits, tokenizer)


def _count(spread: float, factor: float) -> Row:
    hardware.chosen = hardware.ACCELERATOR._replace(rows=_ROWS, lanes_for_long_outputs=factor)
    warnings.simplefilter("ignore", UserWarning)
    steps, advance = [], compiled.advance

    def counted(*arguments: PyTree) -> tuple[Lanes, compiled.LaneStatus]:
        before = np.array(arguments[2].cached)
        state, status = advance(*arguments)
        steps.append(int((state.cached - before).max()))
        return state, status

    with mock.patch.object(compiled, "advance", side_effect=counted):
        inputs = [[1]] * _INPUTS
        found = cpsbs_jax.sample(_model(spread), inputs, k=_K, max_new_tokens=_LIMIT)
    return {
        "spread of log lengths": spread,
        "lanes for each whole one": factor,
        "steps": sum(steps),
        "share of rows in use": found.notes["model_rows"] / (sum(steps) * _ROWS),
    }
