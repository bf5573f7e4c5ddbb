"""Weights from the paper's estimates of inclusion, for which a line is decoded again."""

from collections import Counter
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Seeds, Stream
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.samplers import sampler_for
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.inclusion import hindsight_of, mean_log_inclusion
from cpsbs_jax.types import Strategy

# Runs in one request, which bounds what is held on the host.
_RUNS_AT_ONCE = 4096
# For the stream of the runs that are weighed, that of the runs which weigh them.
_HINDSIGHT = {Stream.MAIN: Stream.HINDSIGHT, Stream.PILOT: Stream.PILOT_HINDSIGHT}
_FREQUENCY = {Stream.MAIN: Stream.FREQUENCY, Stream.PILOT: Stream.PILOT_FREQUENCY}


class HindsightWeights:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (17) from `runs` forced runs for each y.

    Under keep_mass every forced run can give 0; then y keeps the weight from its own run.
    """

    def __init__(
        self,
        system: System,
        examples: Sequence[Example],
        strategy: Strategy,
        repeats: int,
        runs: int,
    ):
        at_once = min(repeats * strategy.k * runs, _RUNS_AT_ONCE)
        self._sampler = sampler_for(system, hindsight_of(strategy), examples, at_once)
        self._k, self._runs, self._limit = strategy.k, runs, system.distribution.max_new_tokens

    def __call__(self, asked: Request, outputs: Outputs, seeds: Seeds) -> np.ndarray:
        beams, runs, parts = outputs.beams.with_width(self._limit), self._runs, []
        forced = np.asarray(beams.tokens[beams.valid])
        seeds = Seeds(seeds.seed, _HINDSIGHT[seeds.stream])
        for group in _groups(len(forced), runs):
            given = np.repeat(forced[group], runs, axis=0)
            first = (asked.first * self._k + group[0]) * runs
            request = Request(asked.example, len(given), given, first)
            held = self._sampler.draw([request], seeds)[asked.example.line].beams
            by_sequence = jax.tree.map(lambda x: x.reshape(-1, runs, *x.shape[1:]), held)
            parts.append(mean_log_inclusion(by_sequence))
        log_weight = np.array(beams.log_weight, np.float64)
        fresh = beams.log_prob[beams.valid] - np.concatenate(parts, dtype=np.float64)
        log_weight[beams.valid] = np.where(np.isfinite(fresh), fresh, log_weight[beams.valid])
        return log_weight


class FrequencyWeights:
    """log p(y)/π̂(y) [repeats, K], with π̂ of (13) from `runs` fresh runs for each repeat.

    The run that drew y counts as one more, so π̂ = (1 + count)/(1 + runs) is never 0.
    """

    def __init__(
        self,
        system: System,
        examples: Sequence[Example],
        strategy: Strategy,
        repeats: int,
        runs: int,
    ):
        self._sampler = sampler_for(system, strategy, examples, min(repeats * runs, _RUNS_AT_ONCE))
        self._runs = runs

    def __call__(self, asked: Request, outputs: Outputs, seeds: Seeds) -> np.ndarray:
        runs, seeds = self._runs, Seeds(seeds.seed, _FREQUENCY[seeds.stream])
        seen: Counter[tuple[int, tuple[int, ...]]] = Counter()  # by repeat and sequence
        for group in _groups(asked.runs, runs):
            first = (asked.first + group[0]) * runs
            request = Request(asked.example, len(group) * runs, first=first)
            fresh = self._sampler.draw([request], seeds)[asked.example.line]
            repeats = group[np.nonzero(fresh.valid)[0] // runs].tolist()
            seen.update(zip(repeats, fresh.tokens, strict=True))
        repeats = np.nonzero(outputs.valid)[0].tolist()
        counts = outputs.table_of(
            [seen[key] for key in zip(repeats, outputs.tokens, strict=True)], 0
        )
        return np.asarray(outputs.beams.log_prob) - np.log((1 + counts) / (1 + runs))


REWEIGHTINGS: dict[str, type[HindsightWeights | FrequencyWeights]] = {
    "hindsight": HindsightWeights,
    "frequency": FrequencyWeights,
}


def _groups(count: int, runs: int) -> Iterator[np.ndarray]:
    size = max(_RUNS_AT_ONCE // runs, 1)
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))
