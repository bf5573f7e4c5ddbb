"""From what was measured on a line to its records."""

import dataclasses

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.estimators import weighted
from cpsbs_jax.estimators.intervals import error_bars, evidence
from cpsbs_jax.estimators.intervals.evidence import Finding
from cpsbs_jax.grading import metrics
from cpsbs_jax.grading.answers import ANSWER_METRICS, AnswerReader
from cpsbs_jax.records.corpus import bar_warnings
from cpsbs_jax.records.kinds import Estimate, as_figure
from cpsbs_jax.tasks.estimate.controls import Controls
from cpsbs_jax.tasks.estimate.measuring import Measured, Scores
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.plan import Wanted
from cpsbs_jax.text.scripts import is_decomposed, is_unspaced


@dataclasses.dataclass(frozen=True)
class Recorder:
    scores: Scores
    options: EstimateOptions
    controls: Controls | None = None

    def records(self, example: Example, measured: dict[str, Measured | None]) -> list[Estimate]:
        """`measured` is by method, and None for a blank line."""
        return [self._record(example, measured[row.method], row) for row in self.scores.plan.rows]

    def finding(self, line: int, measured: Measured, wanted: Wanted) -> Finding | None:
        """None for a conditional metric with no survivor."""
        method, estimator, metric = wanted
        plan, runs, values = self.scores.plan, measured.evidence, measured.slots[metric]
        within = plan.range_of(metric)
        if plan.constrained:
            if plan.metrics[metric] == "probability":
                return evidence.of_constraint(runs)
            if not (runs.log_weight > -np.inf).any():
                return None
            is_entropy = plan.metrics[metric] == "entropy"
            return evidence.given_constraint(runs, values, within, plus_log_total=is_entropy)
        if self.controls is not None:
            corrected = self.controls.correct(line, metric, values, runs.draws, measured.sums)
            return evidence.from_single_runs(runs, values, within, corrected)
        draws = evidence.draws_of(runs, plan.strategies[method].error_bars)
        if plan.saved and len(values) == 1 and draws:
            return evidence.from_single_runs(runs, values, within, draws=draws)
        by_run = measured.values[estimator, metric]
        bar = error_bars.error_bar(by_run, measured.exhaustive)
        return Finding(bar, by_run, runs.bounds(values, within))

    def _record(self, example: Example, measured: Measured | None, wanted: Wanted) -> Estimate:
        plan, (method, estimator, metric) = self.scores.plan, wanted
        is_probability = plan.metrics[metric] == "probability"
        unbiased = estimator in ("ht", "stepwise") and plan.strategies[method].unbiased
        unbiased &= is_probability or not plan.constrained
        if self.controls is not None and metric in self.controls.corrected:
            estimator = "controlled"
        record = Estimate(example.line, method, estimator, metric, unbiased, id=example.id)
        if measured is None:
            return record
        finding = self.finding(example.line, measured, wanted)
        if finding is None:
            return dataclasses.replace(record, warnings=["no_survivor"])
        log_weight, dropped = measured.log_weights[wanted.estimator], measured.dropped_mass
        survives = bool((log_weight > -np.inf).any())
        warnings = self._warnings(finding, log_weight) | {"no_survivor": not survives}
        warnings |= self._text_warnings(example, metric, bool(measured.hides_tokens.any()))
        estimate, std_error, interval = map(as_figure, finding.bar)
        return dataclasses.replace(
            record,
            unbiased=unbiased and not (plan.saved and dropped is not None),
            estimate=estimate,
            std_error=std_error,
            interval=interval,
            values=finding.values.tolist(),
            effective_sample_size=weighted.effective_sample_size(log_weight) if survives else 0.0,
            dropped_mass=None if dropped is None else float(dropped.mean()),
            unfinished=int(measured.unfinished.sum()),
            warnings=[code for code, applies in warnings.items() if applies],
            bounds=as_figure(finding.bounds),
            variance=as_figure(finding.variance),
            log_estimate=measured.evidence.log_mean_total if is_probability and survives else None,
        )

    def _warnings(self, finding: Finding, log_weight: np.ndarray) -> dict[str, bool]:
        bar, goal = finding.bar, self.options.target_error
        meets_goal = bar.interval is not None and np.all(half_width(finding) <= (goal or 0))
        sums_to_one = not self.scores.plan.constrained
        return bar_warnings(bar) | {
            "uneven_weights": sums_to_one and weighted.weights_are_uneven(log_weight),
            "unusable_weights": sums_to_one and weighted.weights_are_unusable(log_weight),
            "target_missed": goal is not None and not meets_goal,
            "assumed_range": finding.assumes_range,
        }

    def _text_warnings(self, example: Example, name: str, hides_tokens: bool) -> dict[str, bool]:
        plan, references = self.scores.plan, example.golds
        metric, options = plan.metrics[name], self.options
        compared = metric in metrics.REFERENCE_METRICS
        on_words = metrics.splits_at_spaces(metric, options.tokenize)
        normal = AnswerReader(normalize=options.normalize).normal
        return {
            "blank_reference": compared and not references,
            "decomposed_reference": compared and is_decomposed(references),
            "unspaced_script": on_words and is_unspaced(references),
            "empty_gold": metric in ANSWER_METRICS and not all(map(normal, references)),
            "hidden_tokens": hides_tokens and name in plan.text_metrics,
        }


def half_width(finding: Finding) -> np.ndarray:
    """The longer side of the interval; NaN where there is none."""
    low, high = finding.bar.interval or (np.nan, np.nan)
    return np.maximum(high - finding.bar.estimate, finding.bar.estimate - low)
