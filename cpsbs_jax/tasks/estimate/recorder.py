"""From one example's graded runs to the records of `estimate`."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators import weighted
from cpsbs_jax.estimators.intervals import constrained
from cpsbs_jax.estimators.intervals.finding import Finding
from cpsbs_jax.estimators.intervals.mean import estimate_mean
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.grading.metrics import RANGES, reference_words
from cpsbs_jax.records.kinds import Estimate, Sample, as_figure, as_pair
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.terms import limits_of
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.plan import Plan, Wanted
from cpsbs_jax.tasks.estimate.second_model import SecondModel
from cpsbs_jax.tasks.pipeline.controls import controlled
from cpsbs_jax.tasks.pipeline.drawing import STEPWISE_METRICS
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.pipeline.metrics import Metrics
from cpsbs_jax.tasks.pipeline.recorder import Recorder
from cpsbs_jax.types import ErrorBars


class EstimateRecorder(Recorder[Estimate]):
    command, kind = "estimate", Estimate

    def __init__(self, options: EstimateOptions, examples: Sequence[Example], saved: Sample | None):
        self._options, self._examples, self._is_saved = options, examples, saved is not None
        self._plan, distribution = Plan(options, examples, saved), options.distribution
        # Our own limit says nothing of how long an output could be.
        longest = distribution.max_new_tokens if distribution.cut and not saved else None
        self.metrics = Metrics(self._plan.metrics, options.grading, examples, longest)
        self.records_per_input, self.warnings = len(self._plan.rows), self._plan.skipped
        self.inclusion_runs = options.estimators.inclusion_runs
        self._controlled: set[str] = set()
        self._second: SecondModel | None = None

    def estimators(self, method: str) -> set[str]:
        return {row.estimator for row in self._plan.rows if row.method == method}

    def use(self, system: System, examples: Sequence[Example]) -> None:
        options, has_logits = self._options, system.model.has_logits
        if not has_logits and {row.estimator for row in self._plan.rows} - {"ht", "normalized"}:
            raise ValueError("through a server, the estimator is ht or normalized")
        if options.spending.budget is not None and has_logits and not self._plan.constrained:
            self._controlled = controlled(self.metrics.named)
        if options.estimators.against is not None:
            self._second = SecondModel(system, options.estimators.against, examples)
            self.metrics.log_probs_against = self._second.log_probs

    def describe(self, notes: Notes) -> None:
        names, tokenize = list(self.metrics.named), self.metrics.graders.tokenize
        estimators = listed(self._options.estimators.estimator)
        notes.settings |= {"estimator": estimators, "metric": names, "tokenize": tokenize}
        if not self._is_saved:
            notes.settings["method"] = list(self._plan.strategies)
        if self._second:
            notes.reads_model(self._second.model)
            notes.settings["against_revision"] = self._second.model.fingerprint
        notes.has_signatures(names, tokenize, self._examples)

    def records(self, example: Example, graded: Mapping[str, Graded | None]) -> list[Estimate]:
        rows = (row for row in self._plan.rows if row.method in graded)
        return [self._record(example, graded[row.method], row) for row in rows]

    def _record(self, example: Example, graded: Graded | None, wanted: Wanted) -> Estimate:
        record, name = self._blank(example, wanted), wanted.metric
        if graded is None or name not in graded.values:
            return record
        runs, metric, within = graded.runs, self.metrics.named[name], self.metrics.range_of(name)
        runs = runs._replace(log_weight=graded.other_weights.get(wanted.estimator, runs.log_weight))
        timed_out = self.metrics.graders.timed_out(name, example)
        record = dataclasses.replace(
            record,
            metric_range=list(within) if within and name not in RANGES else None,
            lost_mass=runs.mean_lost_mass or None,
            timed_out=timed_out,
        )
        values, has_outputs = graded.values[name], bool(runs.valid.any())
        if not has_outputs and metric != "probability":
            return dataclasses.replace(record, warnings=graded.why_empty)
        if timed_out and np.isinf(values.least[runs.valid]).all() and not graded.cut.any():
            return dataclasses.replace(record, warnings=["metric_timeout"])
        finding = self._finding(graded, runs, wanted)
        estimate, std_error, interval = finding.bar
        warnings = self._warnings(finding, runs) | {
            "no_survivor": not has_outputs,
            "hidden_tokens": name in self.metrics.graders.functions and graded.hides_tokens.any(),
            "metric_timeout": timed_out,
        }
        return dataclasses.replace(
            record,
            unbiased=self._is_unbiased(graded, wanted),
            estimate=as_figure(estimate),
            std_error=as_figure(std_error),
            interval=as_pair(interval and np.clip(interval, *limits_of(record))),
            interval_of_draws=as_pair(finding.interval_of_draws),
            values=finding.values.tolist(),
            effective_sample_size=weighted.effective_sample_size(runs.log_weight)
            if has_outputs
            else 0.0,
            dropped_mass=None if graded.dropped_mass is None else float(graded.dropped_mass.mean()),
            unfinished=int(graded.cut.sum()),
            unfinished_mass=graded.cut_mass or None,
            warnings=[code for code, applies in warnings.items() if applies],
            bounds=as_pair(finding.bounds),
            variance=as_figure(finding.variance),
            log_estimate=runs.log_mean_total if metric == "probability" and has_outputs else None,
            bracket=as_figure(finding.bracket),
            unseen_mass=runs.unseen_mass,
            bias=as_figure(finding.bias),
            reference_words=reference_words(example) if metric == "wer" else None,
        )

    def _blank(self, example: Example, wanted: Wanted) -> Estimate:
        method, estimator, metric = wanted
        return Estimate(
            example.line,
            method,
            "controlled" if metric in self._controlled else estimator,
            metric,
            self._is_unbiased(None, wanted),
            id=example.id,
            source=example.text or None,
            references=example.golds,
            group=example.group,
            cluster=example.cluster,
            prompt_sha256=example.prompt_sha256,
        )

    def _finding(self, graded: Graded, runs: WeightedRuns, wanted: Wanted) -> Finding:
        metric, values = self.metrics.named[wanted.metric], graded.values[wanted.metric]
        if metric == "probability":
            return constrained.of_constraint(runs)
        if wanted.estimator == "ht":
            return estimate_mean(runs, values, plus_log_total=metric == "entropy")

        def by_run(exact: np.ndarray) -> np.ndarray:
            if wanted.estimator == "stepwise" and graded.stepwise is not None:
                as_drawn = graded.stepwise[:, STEPWISE_METRICS.index(wanted.metric)]
                return as_drawn + weighted_estimate(runs.log_weight, exact - values.taken)
            return weighted_estimate(runs.log_weight, exact, wanted.estimator == "normalized")

        return estimate_mean(runs, values, by_run)

    def _is_unbiased(self, graded: Graded | None, wanted: Wanted) -> bool:
        """With nothing `graded`, whether the estimator is unbiased as such."""
        is_ratio = self._plan.constrained and self.metrics.named[wanted.metric] != "probability"
        if wanted.estimator not in ("ht", "stepwise"):
            return False
        if not self._plan.strategies[wanted.method].unbiased:
            return False
        if graded is None:
            return not is_ratio
        values = graded.values[wanted.metric]
        if graded.is_skewed or (values.is_in_doubt and values.within is None):
            return False
        return not is_ratio or graded.runs.is_exact

    def _warnings(self, finding: Finding, runs: WeightedRuns) -> dict[str, object]:
        if runs.error_bars is ErrorBars.ONLY_BOUNDS:
            return {"unusable_weights": True}
        goal = self._options.spending.target_error
        sums_to_one = not runs.constrained and not runs.mean_lost_mass
        return {
            "one_repeat": finding.bar.std_error is None,
            "uneven_weights": sums_to_one and weighted.weights_are_uneven(runs.log_weight),
            "unusable_weights": sums_to_one and weighted.weights_are_unusable(runs.log_weight),
            "target_missed": goal is not None and not np.all(finding.half_width <= goal),
            "assumed_range": finding.assumes_range,
            "dead_end": runs.mean_lost_mass,
        }
