"""From runs to one value of each estimator and metric for each repeat."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.backends.runner import Request, Runner
from cpsbs_jax.estimators import stepwise
from cpsbs_jax.estimators.error_bars import ROUNDING
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.tasks import reweighting
from cpsbs_jax.tasks.estimate_plan import ADDITIVE_METRICS, Plan
from cpsbs_jax.tasks.outputs import Outputs
from cpsbs_jax.types import Beams, PyTree

# Each of these takes the next random stream after the run's own.
_REWEIGHTED = {
    "hindsight": reweighting.hindsight_weights,
    "frequency": reweighting.frequency_weights,
}


class Measured(NamedTuple):
    """One line under one method. Every array has the leading axis [repeats]."""

    log_weights: dict[str, np.ndarray]  # by estimator, [K]
    values: dict[tuple[str, str], np.ndarray]  # by estimator and metric
    exhaustive: np.ndarray  # it holds all the probability, to rounding, each sequence once
    unfinished: np.ndarray
    hides_tokens: np.ndarray
    dropped_mass: np.ndarray | None


def additive(log_probs: Array, cache: PyTree) -> Array:
    """The ADDITIVE_METRICS, as a `per_token`."""
    return jnp.stack(
        [stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)], axis=1
    )


class Scores:
    """f(y) of a line's outputs, for the metrics of a plan."""

    def __init__(self, plan: Plan, sources: Sequence[str], references: Sequence[list[str]]):
        self._plan, self._sources, self.references = plan, sources, references

    def __call__(self, line: int, outputs: Outputs, metric: str) -> np.ndarray:
        """[repeats, K, ...]"""
        if metric not in self._plan.text_metrics:
            beams = outputs.beams
            return np.asarray(-beams.log_prob if metric == "entropy" else beams.length, np.float64)
        function = self._plan.text_metrics[metric]
        references, source = self.references[line - 1], self._sources[line - 1]
        complaint = f"line {line}: {metric} must give finite numbers, always as many"
        return outputs.values(lambda text: function(text, references, source), complaint)


class Measuring:
    """Independent repeats of one method."""

    def __init__(
        self, runner: Runner, plan: Plan, scores: Scores, method: str, options: EstimateOptions
    ):
        self._runner, self._scores, self._options = runner, scores, options
        self._strategy = plan.strategies[method]
        self._wanted = [(row.estimator, row.metric) for row in plan.rows if row.method == method]
        self._estimators = list(dict.fromkeys(estimator for estimator, _ in self._wanted))
        self._batch = runner.batch(self._strategy.k, options.repeats)

    def __call__(self, repeats: dict[int, int], stream: int) -> dict[int, Measured]:
        """So many repeats of each non-blank line. Their tokens are dropped piece by piece."""
        per_token = additive if "stepwise" in self._estimators else None
        parts: dict[int, list[Measured]] = {}
        for piece in self._runner.pieces(self._strategy.k, max(repeats.values()), self._batch):
            requests = {
                line: Request(line, min(count, piece.stop) - piece.start, first=piece.start)
                for line, count in repeats.items()
                if count > piece.start
            }
            found = self._runner.run(
                self._strategy, list(requests.values()), self._batch, stream, per_token
            )
            for line, beams in found.items():
                parts.setdefault(line, []).append(self._reduce(requests[line], beams, stream))
        return {line: _joined(line, own) for line, own in parts.items()}

    def _reduce(self, request: Request, beams: Beams, stream: int) -> Measured:
        log_weights = dict.fromkeys(self._estimators, np.asarray(beams.log_weight, np.float64))
        for offset, (estimator, reweight) in enumerate(_REWEIGHTED.items(), 1):
            if estimator in log_weights:
                runs = self._options.inclusion_runs
                log_weights[estimator] = reweight(
                    self._runner, self._strategy, request, beams, runs, stream + offset
                )
        outputs = Outputs(self._runner.model, self._options.stops, beams)
        scores = functools.cache(functools.partial(self._scores, request.line, outputs))

        def value(estimator: str, metric: str) -> np.ndarray:
            if estimator == "stepwise":
                return np.asarray(beams.stepwise, np.float64)[:, ADDITIVE_METRICS.index(metric)]
            normalized = estimator == "normalized"
            return weighted_estimate(log_weights[estimator], scores(metric), normalized)

        return Measured(
            log_weights=log_weights,
            values={wanted: value(*wanted) for wanted in self._wanted},
            exhaustive=_exhaustive(beams),
            unfinished=np.asarray(beams.valid & ~beams.finished).sum(axis=1),
            hides_tokens=outputs.hides_tokens,
            dropped_mass=jax.tree.map(np.asarray, beams.report.get("dropped_mass")),
        )


def _joined(line: int, parts: list[Measured]) -> Measured:
    try:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    except ValueError:
        raise ValueError(f"line {line}: a metric must always give as many numbers") from None


def _exhaustive(beams: Beams) -> np.ndarray:
    whole = np.exp(np.asarray(beams.log_prob, np.float64)).sum(axis=1) > 1 - ROUNDING
    for run in np.flatnonzero(whole):
        found = beams.tokens[run][beams.valid[run]]
        whole[run] = len(np.unique(found, axis=0)) == len(found)
    return whole
