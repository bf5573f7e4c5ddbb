"""Weights from the paper's estimates of inclusion, for which a line is decoded again."""

from collections.abc import Iterator

import jax
import numpy as np

from cpsbs_jax.backends.runner import Request, Runner
from cpsbs_jax.estimators.inclusion import frequency_inclusion, hindsight_of, mean_log_inclusion
from cpsbs_jax.types import Beams, Strategy

# Runs in one request, which bounds what is held on the host.
_RUNS_AT_ONCE = 4096


def hindsight_weights(
    runner: Runner, strategy: Strategy, own: Request, beams: Beams, runs: int, stream: int
) -> np.ndarray:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (17) from `runs` forced runs for each y.

    Under keep_mass every forced run can give 0; then y keeps the weight from its own run.
    """
    beams = beams.with_width(runner.options.max_new_tokens)
    forced, first = np.asarray(beams.tokens[beams.valid]), own.first * strategy.k
    batch = runner.batch(strategy.k, min(beams.valid.size * runs, _RUNS_AT_ONCE))
    parts = []
    for group in _groups(len(forced), runs):
        given = np.repeat(forced[group], runs, axis=0)
        request = Request(own.line, len(given), given, (first + group[0]) * runs)
        found = runner.run(hindsight_of(strategy), [request], batch, stream)[own.line]
        parts.append(mean_log_inclusion(_by_group(found, runs)))
    log_weight = np.array(beams.log_weight, np.float64)
    fresh = beams.log_prob[beams.valid] - np.concatenate(parts, dtype=np.float64)
    log_weight[beams.valid] = np.where(np.isfinite(fresh), fresh, log_weight[beams.valid])
    return log_weight


def frequency_weights(
    runner: Runner, strategy: Strategy, own: Request, beams: Beams, runs: int, stream: int
) -> np.ndarray:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (13) from `runs` fresh runs for each repeat.

    The run that found y counts as one more, so π̂ = (1 + count)/(1 + runs) is never 0.
    """
    batch = runner.batch(strategy.k, min(own.runs * runs, _RUNS_AT_ONCE))
    shares = np.zeros(beams.valid.shape)
    for group in _groups(own.runs, runs):
        request = Request(own.line, len(group) * runs, first=(own.first + group[0]) * runs)
        fresh = _by_group(runner.run(strategy, [request], batch, stream)[own.line], runs)
        width = max(fresh.tokens.shape[-1], beams.tokens.shape[-1])
        fresh, beams = fresh.with_width(width), beams.with_width(width)
        # One sequence at a time, as the comparison holds all that the fresh runs found.
        for slot in range(strategy.k):
            shares[group, slot] = frequency_inclusion(fresh, beams.tokens[group, slot, None])[:, 0]
    return np.asarray(beams.log_prob) - np.log((1 + shares * runs) / (1 + runs))


def _groups(count: int, runs: int) -> Iterator[np.ndarray]:
    size = max(_RUNS_AT_ONCE // runs, 1)
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def _by_group(beams: Beams, runs: int) -> Beams:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, runs, *leaf.shape[1:]), beams)
