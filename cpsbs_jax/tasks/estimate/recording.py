"""From what was measured on a line to its records."""

import dataclasses
import functools

import numpy as np
from scipy import special

from cpsbs_jax.data.example import Example
from cpsbs_jax.estimators import weighted
from cpsbs_jax.estimators.intervals import constrained, evidence, repeats
from cpsbs_jax.estimators.intervals.evidence import Finding
from cpsbs_jax.estimators.intervals.single_run import assumed_range
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.grading.metrics import RANGES, reference_words
from cpsbs_jax.records.figures import limits_of
from cpsbs_jax.records.kinds import Estimate, as_figure
from cpsbs_jax.tasks.estimate.controls import Controls
from cpsbs_jax.tasks.estimate.measuring import Measured, Scores
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.plan import Wanted
from cpsbs_jax.types import ErrorBars


@dataclasses.dataclass(frozen=True)
class Recorder:
    scores: Scores
    options: EstimateOptions
    controls: Controls | None = None

    def records(self, example: Example, measured: dict[str, Measured | None]) -> list[Estimate]:
        """`measured` is by method, and None for a blank line."""
        return [self._record(example, measured[row.method], row) for row in self.scores.plan.rows]

    def finding(self, line: int, measured: Measured, wanted: Wanted) -> Finding | None:
        """None if there is no output to take the metric of."""
        found, runs = self._with_doubts(line, measured, wanted), measured.evidence
        if found is None or not measured.lost_mass.any():
            return found
        seen = measured.slots[wanted.metric][runs.log_weight > -np.inf]
        within = self.scores.plan.range_of(wanted.metric) or assumed_range(seen)
        return evidence.with_lost_mass(found, runs, measured.lost_mass, within)

    def _with_doubts(self, line: int, measured: Measured, wanted: Wanted) -> Finding | None:
        plan, runs, values = self.scores.plan, measured.evidence, measured.slots[wanted.metric]
        if plan.metrics[wanted.metric] == "probability":
            return constrained.of_constraint(runs)
        found = runs.log_weight > -np.inf
        if not found.any():
            return None
        find = functools.partial(self._finding_of, line, measured, wanted)
        if (is_bounded := self._is_bounded(measured, wanted.metric)).any():
            most = np.where(is_bounded, -runs.log_prob, values)
            return evidence.with_doubt(find, values, is_bounded, (values, most))
        if not measured.in_doubt.any():
            return find(values)
        within = plan.range_of(wanted.metric) or (
            values[found].min(axis=0),
            values[found].max(axis=0),
        )
        return evidence.with_doubt(find, values, measured.in_doubt, within)

    def _is_bounded(self, measured: Measured, metric: str) -> np.ndarray:
        """The slots whose entropy a server's figures leave in doubt."""
        if self.scores.plan.metrics[metric] != "entropy":
            return np.zeros(1, bool)
        runs = measured.evidence
        return (runs.log_weight > -np.inf) & (-runs.log_prob > measured.slots[metric] + 1e-6)

    def _finding_of(
        self, line: int, measured: Measured, wanted: Wanted, values: np.ndarray
    ) -> Finding:
        """As if the slots had these values."""
        (_, estimator, metric), plan, runs = wanted, self.scores.plan, measured.evidence
        within, offered = plan.range_of(metric), measured.offer.error_bars
        if plan.constrained:
            is_entropy = plan.metrics[metric] == "entropy"
            return constrained.given_constraint(runs, values, within, plus_log_total=is_entropy)
        if offered is ErrorBars.ONLY_BOUNDS:
            return evidence.from_bounds(runs, values, within)
        if self.options.budget is not None:
            corrected = None
            if self.controls is not None:
                corrected = self.controls.correct(line, metric, values, runs.draws, measured.sums)
            draws = evidence.draws_of(runs, offered)
            return evidence.from_single_runs(runs, values, within, corrected, draws)
        if plan.saved and len(values) == 1 and (draws := evidence.draws_of(runs, offered)):
            return evidence.from_single_runs(runs, values, within, draws=draws)
        change, log_weight = values - measured.slots[metric], measured.log_weights[estimator]
        by_run = measured.values[estimator, metric]
        if change.any():
            by_run = by_run + weighted_estimate(log_weight, change, estimator == "normalized")
        return repeats.from_repeats(runs._replace(log_weight=log_weight), values, within, by_run)

    def _record(self, example: Example, measured: Measured | None, wanted: Wanted) -> Estimate:
        plan, (method, estimator, metric) = self.scores.plan, wanted
        is_probability = plan.metrics[metric] == "probability"
        unbiased = estimator in ("ht", "stepwise") and plan.strategies[method].unbiased
        unbiased &= is_probability or not plan.constrained
        if self.controls is not None and metric in self.controls.corrected:
            estimator = "controlled"
        record = Estimate(example.line, method, estimator, metric, unbiased, id=example.id)
        record = dataclasses.replace(
            record, source=example.text or None, references=example.golds, group=example.group
        )
        if measured is None or not plan.graders.can_grade(metric, example):
            return record
        finding = self.finding(example.line, measured, wanted)
        own_range = None if metric in RANGES else plan.range_of(metric)
        lost = float(measured.lost_mass.mean()) or None
        record = dataclasses.replace(
            record, metric_range=own_range and list(own_range), lost_mass=lost
        )
        if finding is None:
            codes = ["no_survivor"] if lost is None else ["no_survivor", "dead_end"]
            return dataclasses.replace(record, warnings=codes)
        log_weight, dropped = measured.log_weights[wanted.estimator], measured.dropped_mass
        survives, timed_out = (
            bool((log_weight > -np.inf).any()),
            plan.graders.timed_out(metric, example),
        )
        is_mended = measured.offer.error_bars is ErrorBars.ONLY_BOUNDS
        unbiased &= not self._is_bounded(measured, metric).any()
        warnings = self._warnings(finding, log_weight, is_mended) | {
            "no_survivor": not survives,
            "hidden_tokens": metric in plan.text_metrics and measured.hides_tokens.any(),
            "metric_timeout": timed_out,
        }
        if lost:  # that is why the weights do not sum to 1
            warnings |= {"dead_end": True, "uneven_weights": False, "unusable_weights": False}
        estimate, std_error, interval = map(as_figure, finding.bar)
        if finding.bar.interval is not None:
            interval = as_figure(np.clip(finding.bar.interval, *limits_of(record)))
        return dataclasses.replace(
            record,
            unbiased=unbiased and not is_mended and not (plan.saved and dropped is not None),
            estimate=estimate,
            std_error=std_error,
            interval=interval,
            values=finding.values.tolist(),
            effective_sample_size=weighted.effective_sample_size(log_weight) if survives else 0.0,
            dropped_mass=None if dropped is None else float(dropped.mean()),
            unfinished=int(measured.cut.sum()),
            warnings=[code for code, applies in warnings.items() if applies],
            bounds=as_figure(finding.bounds),
            variance=as_figure(finding.variance),
            log_estimate=measured.evidence.log_mean_total if is_probability and survives else None,
            unfinished_mass=_cut_mass(measured),
            bracket=as_figure(finding.bracket),
            unseen_mass=measured.evidence.unseen_mass,
            bias=as_figure(finding.bias),
            timed_out=timed_out,
            reference_words=reference_words(example) if plan.metrics[metric] == "wer" else None,
        )

    def _warnings(
        self, finding: Finding, log_weight: np.ndarray, is_mended: bool
    ) -> dict[str, object]:
        bar, goal = finding.bar, self.options.target_error
        if is_mended:
            return {"unusable_weights": True}
        meets_goal = bar.interval is not None and np.all(half_width(finding) <= (goal or 0))
        sums_to_one = not self.scores.plan.constrained
        return {
            "one_repeat": bar.std_error is None,
            "uneven_weights": sums_to_one and weighted.weights_are_uneven(log_weight),
            "unusable_weights": sums_to_one and weighted.weights_are_unusable(log_weight),
            "target_missed": goal is not None and not meets_goal,
            "assumed_range": finding.assumes_range,
        }


def _cut_mass(measured: Measured) -> float | None:
    """The share of the weight that is on cut outputs, if there are any."""
    if not measured.cut.any():
        return None
    return float(special.softmax(measured.evidence.log_weight)[measured.cut].sum())


def half_width(finding: Finding) -> np.ndarray:
    """The longer side of the interval; NaN where there is none."""
    low, high = finding.bar.interval or (np.nan, np.nan)
    return np.maximum(high - finding.bar.estimate, finding.bar.estimate - low)
