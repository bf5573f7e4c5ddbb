"""From runs to one value of each estimator and metric for each repeat."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.estimators import stepwise
from cpsbs_jax.estimators.intervals.evidence import Evidence
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.tasks.estimate.controls import Controls
from cpsbs_jax.tasks.estimate.divergence import Divergence
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.plan import ADDITIVE_METRICS, Plan
from cpsbs_jax.tasks.estimate.reweighting import REWEIGHTINGS
from cpsbs_jax.tasks.spending.spender import Portion
from cpsbs_jax.tasks.spending.thrift import Thrift
from cpsbs_jax.types import ErrorBars, PyTree, Strategy


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Offer:
    """What the sampler offers. It is the same for every piece of a line's runs."""

    error_bars: ErrorBars


class Measured(NamedTuple):
    """One line under one method. Every array has the leading axis [repeats]."""

    evidence: Evidence
    log_weights: dict[str, np.ndarray]  # by estimator, [K]
    values: dict[tuple[str, str], np.ndarray]  # by estimator and metric
    slots: dict[str, np.ndarray]  # by metric, [K, ...]
    sums: dict[str, np.ndarray]  # of the control variates, [K, D]
    cut: np.ndarray  # [K]
    in_doubt: np.ndarray  # [K]
    offer: Offer
    hides_tokens: np.ndarray
    dropped_mass: np.ndarray | None
    lost_mass: np.ndarray


def additive(log_probs: Array, cache: PyTree) -> Array:
    """The ADDITIVE_METRICS, as a `per_token`."""
    return jnp.stack(
        [stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)], axis=1
    )


class Scores:
    """f(y) of an example's outputs, for the metrics of a plan."""

    def __init__(self, plan: Plan, divergence: Divergence | None = None):
        self.plan, self._divergence = plan, divergence

    def __call__(self, example: Example, outputs: Outputs, metric: str) -> np.ndarray:
        """[repeats, K, ...], zero in empty slots."""
        if metric not in self.plan.text_metrics:
            if metric == "kl" and self._divergence:
                return self._divergence(example.line, outputs)
            known = {
                "entropy": -outputs.log_mass,
                "length": np.asarray(outputs.beams.length),
            }
            return np.where(outputs.valid, known.get(metric, 1), 0).astype(np.float64)
        function, within = self.plan.text_metrics[metric], self.plan.range_of(metric)
        line = example.line
        complaint = f"line {line}: {metric} must give finite numbers, always as many"
        values = outputs.values(lambda texts: function(texts, example), complaint)
        # A word error rate has no worst value, so a cut output counts as one with no words.
        values[outputs.counts_as_wrong] = within[0] if within else 1
        found = values[outputs.valid]
        # sacrebleu's perfect score is a hair above 100.
        if within and (np.abs(np.clip(found, *within) - found) > 1e-9).any():
            raise ValueError(f"line {line}: {metric} gave a value outside its range, {within}")
        return values

    def measure(
        self,
        example: Example,
        outputs: Outputs,
        method: str,
        reweighted: Mapping[str, np.ndarray] = MappingProxyType({}),
    ) -> Measured:
        """`reweighted` has the log-weights of the estimators that do not use the run's own."""
        beams, evidence = outputs.beams, outputs.evidence
        wanted = [(row.estimator, row.metric) for row in self.plan.rows if row.method == method]
        log_weights = {name: reweighted.get(name, evidence.log_weight) for name, _ in wanted}
        slots = {
            metric: self(example, outputs, metric) for metric in dict.fromkeys(m for _, m in wanted)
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
            sums=jax.tree.map(np.asarray, beams.report.get("own", {})),
            cut=outputs.cut,
            in_doubt=outputs.in_doubt,
            offer=Offer(outputs.error_bars),
            hides_tokens=outputs.hides_tokens,
            dropped_mass=jax.tree.map(np.asarray, beams.report.get("dropped_mass")),
            lost_mass=outputs.lost_mass,
        )


class Measuring:
    """Independent repeats of one method."""

    def __init__(
        self,
        inputs: Inputs,
        scores: Scores,
        method: str,
        strategy: Strategy,
        options: EstimateOptions,
        controls: Controls | None,
        thrift: Thrift,
    ):
        self._examples, self._scores, self._method = inputs.examples, scores, method
        self._controls, self._thrift = controls if controls and controls.corrected else None, thrift
        self.strategy = (self._controls or thrift).around(strategy)
        estimators = {row.estimator for row in scores.plan.rows if row.method == method}
        per_token = additive if "stepwise" in estimators else None
        self.sampler = sampler_for(inputs, self.strategy, options.repeats, per_token)
        self._reweightings = {
            name: kind(inputs, strategy, options.repeats, options.inclusion_runs)
            for name, kind in REWEIGHTINGS.items()
            if name in estimators
        }

    def __call__(self, portions: Mapping[int, Portion], stream: int) -> dict[int, Measured]:
        """So many repeats of each non-blank line. Their tokens are dropped piece by piece."""
        parts: dict[int, list[Measured]] = {}
        for piece in self.sampler.pieces(max(own.runs for own in portions.values())):
            counts = {n: min(own.runs, piece.stop) - piece.start for n, own in portions.items()}
            requests = {
                line: Request(line, count, self._given(line, count, portions[line]), piece.start)
                for line, count in counts.items()
                if count > 0
            }
            drawn = self.sampler.draw(list(requests.values()), stream).items()
            work = ((self._examples[line - 1], own.texts, own) for line, own in drawn)
            for example, outputs in self._scores.plan.graders.ahead(work):
                line = example.line
                reweighted = {
                    name: reweight(requests[line], outputs, stream)
                    for name, reweight in self._reweightings.items()
                }
                measured = self._scores.measure(example, outputs, self._method, reweighted)
                parts.setdefault(line, []).append(measured)
        return {line: _joined(line, own) for line, own in parts.items()}

    def _given(self, line: int, runs: int, portion: Portion) -> PyTree:
        if self._controls:
            allowance = self._thrift.allowance(line, runs, portion.floor)
            return allowance, self._controls.given(line, runs)
        return self._thrift.given(line, runs, portion.floor)


def _joined(line: int, parts: list[Measured]) -> Measured:
    try:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    except ValueError:
        raise ValueError(f"line {line}: a metric must always give as many numbers") from None
