"""From runs to one value of each estimator and metric for each repeat."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.backends.runner import Request, Runner
from cpsbs_jax.estimators import stepwise
from cpsbs_jax.estimators.controls import GROUPS
from cpsbs_jax.estimators.error_bars import ROUNDING
from cpsbs_jax.estimators.evidence import Evidence
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.tasks import reweighting
from cpsbs_jax.tasks.divergence import Divergence
from cpsbs_jax.tasks.estimate_plan import ADDITIVE_METRICS, Plan
from cpsbs_jax.tasks.outputs import Outputs
from cpsbs_jax.types import Beams, PyTree, Strategy

# Each of these takes the next random stream after the run's own.
_REWEIGHTED = {
    "hindsight": reweighting.hindsight_weights,
    "frequency": reweighting.frequency_weights,
}


class Measured(NamedTuple):
    """One line under one method. Every array has the leading axis [repeats]."""

    evidence: Evidence
    log_weights: dict[str, np.ndarray]  # by estimator, [K]
    values: dict[tuple[str, str], np.ndarray]  # by estimator and metric
    slots: dict[str, np.ndarray]  # by metric, [K, ...]
    sums: dict[str, np.ndarray]  # of the control variates, [K, D]
    unfinished: np.ndarray
    hides_tokens: np.ndarray
    dropped_mass: np.ndarray | None

    @property
    def exhaustive(self) -> bool:
        """Whether every run holds all the probability, to rounding, and each sequence once."""
        log_prob, _, identity, _ = self.evidence
        if (np.exp(log_prob).sum(axis=1) <= 1 - ROUNDING).any():
            return False
        found = (own[held] for own, held in zip(identity, log_prob > -np.inf, strict=True))
        return all(len(np.unique(own)) == len(own) for own in found)


def additive(log_probs: Array, cache: PyTree) -> Array:
    """The ADDITIVE_METRICS, as a `per_token`."""
    return jnp.stack(
        [stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)], axis=1
    )


class Scores:
    """f(y) of a line's outputs, for the metrics of a plan. Both mappings are by line."""

    def __init__(
        self,
        plan: Plan,
        sources: Mapping[int, str],
        references: Mapping[int, list[str]],
        divergence: Divergence | None = None,
    ):
        self.plan, self.references = plan, references
        self._sources, self._divergence = sources, divergence

    def __call__(self, line: int, outputs: Outputs, metric: str) -> np.ndarray:
        """[repeats, K, ...], zero in empty slots."""
        if metric not in self.plan.text_metrics:
            if metric == "kl" and self._divergence:
                return self._divergence(line, outputs)
            known = {
                "entropy": -outputs.evidence.log_prob,
                "length": np.asarray(outputs.beams.length),
            }
            return np.where(outputs.valid, known.get(metric, 1), 0).astype(np.float64)
        function, within = self.plan.text_metrics[metric], self.plan.range_of(metric)
        context = self.references[line], self._sources[line]
        complaint = f"line {line}: {metric} must give finite numbers, always as many"
        values = outputs.values(lambda texts: function(texts, *context), complaint)
        found = values[outputs.valid]
        # sacrebleu's perfect score is a hair above 100.
        if within and (np.abs(np.clip(found, *within) - found) > 1e-9).any():
            raise ValueError(f"line {line}: {metric} gave a value outside its range, {within}")
        return values

    def measure(
        self,
        line: int,
        outputs: Outputs,
        method: str,
        reweighted: Mapping[str, np.ndarray] = MappingProxyType({}),
    ) -> Measured:
        """`reweighted` has the log-weights of the estimators that do not use the run's own."""
        beams, evidence = outputs.beams, outputs.evidence
        wanted = [(row.estimator, row.metric) for row in self.plan.rows if row.method == method]
        log_weights = {name: reweighted.get(name, evidence.log_weight) for name, _ in wanted}
        slots = {
            metric: self(line, outputs, metric) for metric in dict.fromkeys(m for _, m in wanted)
        }

        def value(estimator: str, metric: str) -> np.ndarray:
            if estimator == "stepwise":
                return np.asarray(beams.stepwise, np.float64)[:, ADDITIVE_METRICS.index(metric)]
            normalized = estimator == "normalized"
            return weighted_estimate(log_weights[estimator], slots[metric], normalized)

        return Measured(
            evidence=evidence,
            log_weights=log_weights,
            values={each: value(*each) for each in wanted},
            slots=slots,
            sums={name: np.asarray(beams.report[name]) for name in GROUPS if name in beams.report},
            unfinished=np.asarray(beams.valid & ~beams.finished).sum(axis=1),
            hides_tokens=outputs.hides_tokens,
            dropped_mass=jax.tree.map(np.asarray, beams.report.get("dropped_mass")),
        )


class Measuring:
    """Independent repeats of one method. `given(line, runs)` is what its strategy starts from."""

    def __init__(
        self,
        runner: Runner,
        scores: Scores,
        method: str,
        strategy: Strategy,
        options: EstimateOptions,
        given: Callable[[int, int], PyTree] = lambda line, runs: None,
    ):
        self._runner, self._scores, self._options, self._given = runner, scores, options, given
        self._method, self._strategy = method, strategy
        self._estimators = {row.estimator for row in scores.plan.rows if row.method == method}
        self._batch = runner.batch(strategy.k, options.repeats)

    def __call__(self, repeats: dict[int, int], stream: int) -> dict[int, Measured]:
        """So many repeats of each non-blank line. Their tokens are dropped piece by piece."""
        per_token = additive if "stepwise" in self._estimators else None
        parts: dict[int, list[Measured]] = {}
        for piece in self._runner.pieces(self._strategy.k, max(repeats.values()), self._batch):
            counts = {n: min(count, piece.stop) - piece.start for n, count in repeats.items()}
            requests = {
                line: Request(line, count, self._given(line, count), piece.start)
                for line, count in counts.items()
                if count > 0
            }
            found = self._runner.run(
                self._strategy, list(requests.values()), self._batch, stream, per_token
            )
            for line, beams in found.items():
                parts.setdefault(line, []).append(self._reduce(requests[line], beams, stream))
        return {line: _joined(line, own) for line, own in parts.items()}

    def _reduce(self, request: Request, beams: Beams, stream: int) -> Measured:
        arguments = self._runner, self._strategy, request, beams, self._options.inclusion_runs
        reweighted = {
            estimator: reweight(*arguments, stream + offset)
            for offset, (estimator, reweight) in enumerate(_REWEIGHTED.items(), 1)
            if estimator in self._estimators
        }
        outputs = Outputs(self._runner.model, self._options.stops, beams)
        return self._scores.measure(request.line, outputs, self._method, reweighted)


def _joined(line: int, parts: list[Measured]) -> Measured:
    try:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    except ValueError:
        raise ValueError(f"line {line}: a metric must always give as many numbers") from None
