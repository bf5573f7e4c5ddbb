"""Weights from the paper's estimates of inclusion, for which a line is decoded again."""

from collections import Counter
from collections.abc import Callable, Iterator

import jax
import numpy as np

from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.estimators.inclusion import hindsight_of, mean_log_inclusion
from cpsbs_jax.types import Strategy

# Runs in one request, which bounds what is held on the host.
_RUNS_AT_ONCE = 4096


class HindsightWeights:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (17) from `runs` forced runs for each y.

    Under keep_mass every forced run can give 0; then y keeps the weight from its own run.
    """

    def __init__(self, inputs: Inputs, strategy: Strategy, repeats: int, runs: int):
        at_once = min(repeats * strategy.k * runs, _RUNS_AT_ONCE)
        self._sampler = sampler_for(inputs, hindsight_of(strategy), at_once)
        self._k, self._runs, self._limit = strategy.k, runs, inputs.options.max_new_tokens

    def __call__(self, own: Request, outputs: Outputs, stream: int) -> np.ndarray:
        beams, runs, parts = outputs.beams.with_width(self._limit), self._runs, []
        forced = np.asarray(beams.tokens[beams.valid])
        for group in _groups(len(forced), runs):
            given = np.repeat(forced[group], runs, axis=0)
            request = Request(own.line, len(given), given, (own.first * self._k + group[0]) * runs)
            found = self._sampler.draw([request], stream + 1)[own.line].beams
            by_sequence = jax.tree.map(lambda x: x.reshape(-1, runs, *x.shape[1:]), found)
            parts.append(mean_log_inclusion(by_sequence))
        log_weight = np.array(beams.log_weight, np.float64)
        fresh = beams.log_prob[beams.valid] - np.concatenate(parts, dtype=np.float64)
        log_weight[beams.valid] = np.where(np.isfinite(fresh), fresh, log_weight[beams.valid])
        return log_weight


class FrequencyWeights:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (13) from `runs` fresh runs for each repeat.

    The run that found y counts as one more, so π̂ = (1 + count)/(1 + runs) is never 0.
    """

    def __init__(self, inputs: Inputs, strategy: Strategy, repeats: int, runs: int):
        self._sampler = sampler_for(inputs, strategy, min(repeats * runs, _RUNS_AT_ONCE))
        self._runs = runs

    def __call__(self, own: Request, outputs: Outputs, stream: int) -> np.ndarray:
        runs = self._runs
        seen: Counter[tuple[int, tuple[int, ...]]] = Counter()  # by repeat and sequence
        for group in _groups(own.runs, runs):
            request = Request(own.line, len(group) * runs, first=(own.first + group[0]) * runs)
            fresh = self._sampler.draw([request], stream + 2)[own.line]
            repeats = group[np.nonzero(fresh.valid)[0] // runs].tolist()
            seen.update(zip(repeats, fresh.tokens, strict=True))
        counts, repeats = np.zeros(outputs.valid.shape), np.nonzero(outputs.valid)[0].tolist()
        counts[outputs.valid] = [seen[key] for key in zip(repeats, outputs.tokens, strict=True)]
        return np.asarray(outputs.beams.log_prob) - np.log((1 + counts) / (1 + runs))


# Each draws from a random stream of its own, after that of the run.
REWEIGHTINGS: dict[str, Callable] = {"hindsight": HindsightWeights, "frequency": FrequencyWeights}


def _groups(count: int, runs: int) -> Iterator[np.ndarray]:
    size = max(_RUNS_AT_ONCE // runs, 1)
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))
