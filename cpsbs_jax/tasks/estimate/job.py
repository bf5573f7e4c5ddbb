"""From examples, or from saved samples, to estimates with error bars."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.loading import load_like
from cpsbs_jax.engines.model import Model
from cpsbs_jax.estimators.intervals import error_bars
from cpsbs_jax.records.kinds import Estimate
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.strategies.named import DEFAULT_METHOD, build_strategies
from cpsbs_jax.tasks.estimate.controls import Controls
from cpsbs_jax.tasks.estimate.divergence import Divergence
from cpsbs_jax.tasks.estimate.measuring import Measured, Measuring, Scores
from cpsbs_jax.tasks.estimate.options import DrawingOptions, EstimateOptions
from cpsbs_jax.tasks.estimate.plan import Plan
from cpsbs_jax.tasks.estimate.recording import Recorder, half_width
from cpsbs_jax.tasks.job import Job, as_begun
from cpsbs_jax.tasks.spending.budget import spent
from cpsbs_jax.tasks.spending.spender import MAIN, PILOT, Portion, Spender
from cpsbs_jax.tasks.spending.thrift import Thrift

# A first round's interval is itself uncertain, so the second gets this many times what it asks for.
_MARGIN = 2


class Estimating(Job[Estimate]):
    command, kind = "estimate", Estimate
    options: EstimateOptions

    def __init__(
        self, model: Model | None, examples: Sequence[Example] | None, options: EstimateOptions
    ):
        self._against: Model | None = None
        self._origin: Inputs | Saved
        if options.samples is not None:
            options.refuse_with_samples(DrawingOptions.names_for_sampling())
            self.options = options
            self._origin = self.saved = Saved(options.samples, options.encoding)
            self._origin.check_for_grading(model)
            self._origin.pair_with(examples)
            self._plan = Plan(options, self._origin.examples, self._origin.typical)
            self._recorder = Recorder(Scores(self._plan), options)
        else:
            self._origin = self.inputs = self._prepare(*as_begun(model, examples, options), options)
        self.examples, self.records_per_input = self._origin.examples, len(self._plan.rows)
        self.warnings = [*self._plan.skipped, *self._origin.warnings]

    def _prepare(self, model: Model, examples: Sequence[Example], asked: EstimateOptions) -> Inputs:
        if "method" not in asked.given and listed(asked.method) == [DEFAULT_METHOD]:
            asked = dataclasses.replace(asked, method=[model.default_method])
        plan = self._plan = Plan(asked, examples)
        inputs, controls, divergence = Inputs(model, examples, asked), None, None
        inputs.needs_log_probs = "entropy" in plan.metrics.values()
        if asked.budget is not None and not plan.constrained and model.has_logits:
            controls = Controls(inputs, plan, asked)
        self.options = options = spent(asked, examples, controls.least_runs if controls else 1)
        if against := options.against:
            if not (model.has_logits and getattr(against, "has_logits", True)):
                raise ValueError("kl needs full logits, which a server does not give")
            if isinstance(against, str | os.PathLike):
                against = load_like(inputs.model, against)
            self._against, divergence = against, Divergence(inputs, against)
        scores = Scores(plan, divergence)
        self._recorder = Recorder(scores, options, controls)
        thrift = Thrift(inputs, options, plan.metrics.values())

        @functools.cache
        def measurings(k: int, repeats: int) -> dict[str, Measuring]:
            own = dataclasses.replace(options, k=k, repeats=repeats)
            return {
                method: Measuring(inputs, scores, method, strategy, own, controls, thrift)
                for method, strategy in build_strategies(listed(own.method), own).items()
            }

        self._measurings = measurings
        self._measuring = measurings(options.k, options.repeats)  # refuses what cannot fit
        if options.corpus_error is not None:
            counts = functools.partial(plan.graders.can_grade, next(iter(plan.metrics)))
            least_runs = controls.least_runs if controls else 1
            self.spender = Spender(inputs, options, counts, self._records_of, least_runs)
        return inputs

    def describe(self, notes: Notes) -> None:
        notes.has_graded(self._origin, self.options, DrawingOptions.names_for_sampling())
        notes.settings |= {"estimator": listed(self.options.estimator)}
        notes.settings |= {"metric": list(self._plan.metrics)}
        if isinstance(self._origin, Inputs):
            notes.settings["method"] = list(self._plan.strategies)
        if self._against:
            notes.reads_model(self._against)
            notes.settings["against_revision"] = self._against.fingerprint
        notes.settings["tokenize"] = tokenize = self._plan.graders.tokenize
        notes.has_signatures(list(self._plan.metrics), tokenize, self.examples)

    def close(self) -> None:
        self._plan.graders.close()

    def records(self, skip: int = 0) -> Iterator[list[Estimate]]:
        if isinstance(self._origin, Saved):
            (method,) = self._plan.strategies
            found = self._origin.outputs(skip, self.options.cut)
            work = ((example, own.texts if own else [], own) for example, own in found)
            for example, outputs in self._plan.graders.ahead(work):
                own = self._recorder.scores.measure(example, outputs, method) if outputs else None
                yield self._recorder.records(example, {method: own})
            return
        if self.spender:
            yield from self.spender.records(skip)
            return
        widest = max(self._measuring.values(), key=lambda measuring: measuring.strategy.k)
        for window in widest.sampler.windows(skip):
            by_method = {method: self._measure(method, window) for method in self._measuring}
            for example in (each for each in window if each.line > skip):
                measured = {method: own.get(example.line) for method, own in by_method.items()}
                yield self._recorder.records(example, measured)

    def _records_of(
        self, width: int, portions: Mapping[int, Portion], stream: int
    ) -> dict[int, list[Estimate]]:
        ((method, measure),) = self._measurings(width, 1).items()
        found = measure(portions, stream)
        return {
            line: self._recorder.records(self.examples[line - 1], {method: found.get(line)})
            for line in portions
        }

    def _measure(self, method: str, window: Sequence[Example]) -> dict[int, Measured]:
        options, measure = self.options, self._measuring[method]
        repeats = {example.line: Portion(options.repeats) for example in window}
        if options.target_error is not None:
            # The pilot is set aside: repeats that had chosen their own number would be biased.
            for line, pilot in measure(repeats, PILOT).items():
                needed = self._repeats_needed(line, method, pilot, options.target_error)
                repeats[line] = Portion(needed)
        return measure(repeats, MAIN)

    def _repeats_needed(self, line: int, method: str, pilot: Measured, goal: float) -> int:
        options, plan = self.options, self._plan
        if options.budget is None and not plan.constrained:
            return max(
                error_bars.repeats_needed(values, goal, options.max_repeats)
                if error_bars.has_spread(values) or pilot.evidence.is_exhaustive
                else options.max_repeats
                for values in pilot.values.values()
            )
        found = (self._recorder.finding(line, pilot, r) for r in plan.rows if r.method == method)
        widest = np.max([np.max(half_width(each)) if each else np.inf for each in found])
        ratio = min(np.nan_to_num(widest / goal, nan=np.inf), options.max_repeats)
        needed = math.ceil(_MARGIN * options.repeats * ratio**2)
        return max(min(needed, options.max_repeats), options.repeats)
