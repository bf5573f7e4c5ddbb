"""The paper's estimators, which decode again to estimate each result's inclusion probability."""

from collections import Counter

import numpy as np

from cpsbs_jax.estimators.inclusion import hindsight_of
from cpsbs_jax.pipeline.engine import Engine, Request
from cpsbs_jax.types import Beams, Strategy

# Runs in one call of the engine, which bounds what is held on the host.
_RUNS_AT_ONCE = 4096


def hindsight_weights(
    engine: Engine, strategy: Strategy, line: int, beams: Beams, runs: int, stream: int
) -> np.ndarray:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (17) from `runs` forced runs for each y.

    Under keep_mass every forced run can give 0; then y keeps the weight from its own run.
    """
    forced, proposal = beams.tokens[beams.valid], hindsight_of(strategy)
    batch = engine.batch(strategy.k, min(beams.valid.size * runs, _RUNS_AT_ONCE))
    products = []
    for first in range(0, len(forced) * runs, _RUNS_AT_ONCE):
        numbers = np.arange(first, min(first + _RUNS_AT_ONCE, len(forced) * runs))
        request = Request(line, len(numbers), forced[numbers // runs], first)
        products.append(
            engine.run(proposal, [request], batch, stream)[line].report["log_inclusion"]
        )
    log_products = np.concatenate(products).astype(np.float64).reshape(-1, runs)
    log_inclusion = np.logaddexp.reduce(log_products, axis=1) - np.log(runs)
    log_weight = np.array(beams.log_weight, np.float64)
    fresh = beams.log_prob[beams.valid] - log_inclusion
    log_weight[beams.valid] = np.where(np.isfinite(fresh), fresh, log_weight[beams.valid])
    return log_weight


def frequency_weights(
    engine: Engine, strategy: Strategy, line: int, beams: Beams, runs: int, stream: int
) -> np.ndarray:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (13) from `runs` fresh runs for each repeat.

    The run that found y counts as one more, so π̂ = (1 + count)/(1 + runs) is never 0.
    """
    total = len(beams.valid) * runs
    batch = engine.batch(strategy.k, min(total, _RUNS_AT_ONCE))
    held: Counter[tuple[int, bytes]] = Counter()
    for first in range(0, total, _RUNS_AT_ONCE):
        request = Request(line, min(total - first, _RUNS_AT_ONCE), first=first)
        fresh = engine.run(strategy, [request], batch, stream)[line]
        for run, slot in np.argwhere(fresh.valid).tolist():
            tokens = fresh.tokens[run, slot, : fresh.length[run, slot]]
            held[(first + run) // runs, tokens.tobytes()] += 1
    counts = np.zeros(beams.valid.shape)
    for repeat, slot in np.argwhere(beams.valid).tolist():
        tokens = beams.tokens[repeat, slot, : beams.length[repeat, slot]]
        counts[repeat, slot] = held[repeat, tokens.tobytes()]
    return np.asarray(beams.log_prob) - np.log((1 + counts) / (1 + runs))
