"""From sources, or from saved samples, to estimates with error bars."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cpsbs_jax.backends.model import Model, Source
from cpsbs_jax.estimators import error_bars
from cpsbs_jax.estimators.spending import split
from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.records.kinds import Estimate
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.tasks.controls import Controls
from cpsbs_jax.tasks.divergence import Divergence
from cpsbs_jax.tasks.estimate_plan import DEFAULT_METHOD, Plan, is_built_in
from cpsbs_jax.tasks.estimate_records import Recorder, half_width
from cpsbs_jax.tasks.inputs import References, choice_warnings, references_by_line, source_warnings
from cpsbs_jax.tasks.measuring import Measured, Measuring, Scores
from cpsbs_jax.tasks.outputs import SavedOutputs
from cpsbs_jax.tasks.saved import Saved

# Random streams.
MAIN, PILOT = 0, 8
# A first round's interval is itself uncertain, so the second gets this many times what it asks for.
_MARGIN = 1.5


class Estimating:
    """A job whose arguments have all been checked, and which has decoded nothing yet."""

    def __init__(
        self,
        model: Model,
        sources: Sequence[Source],
        references: References | None,
        plan: Plan,
        options: EstimateOptions,
        against: Model | None = None,
    ):
        has_pilot = options.target_error is not None and options.budget is None
        if has_pilot and not 2 <= options.repeats <= options.max_repeats:
            raise ValueError("target_error needs a pilot of 2 to max_repeats repeats")
        if ("kl" in plan.metrics.values()) != (against is not None):
            raise ValueError("the metric kl and against, its second model, go together")
        self.inputs = model.encode_sources(sources, options.max_new_tokens)
        by_line = references_by_line(references, len(sources))
        texts = dict(enumerate(map(model.source_text, sources), 1))
        divergence = Divergence(model, against, sources, options) if against else None
        scores = Scores(plan, texts, dict(enumerate(by_line, 1)), divergence)
        strategies, controls = plan.strategies, None
        if options.budget is not None:
            controls = None if plan.constraint else _controls(model, by_line, plan, options)
            least_runs = controls.least_runs if controls else 1
            k, runs = split(options.budget, controls is None, least_runs)
            options = dataclasses.replace(options, k=k, repeats=runs)
            strategies = {DEFAULT_METHOD: controls.strategy(k) if controls else Pivotal(k)}
        self._runner, self._options = model.runner(self.inputs, options), options
        given = controls.given if controls else lambda line, runs: None
        self._measuring = {
            method: Measuring(self._runner, scores, method, strategy, options, given)
            for method, strategy in strategies.items()
        }
        self._widest = max(strategy.k for strategy in strategies.values())
        self.recorder = Recorder(scores, options, controls)
        self.warnings = source_warnings(model, sources, self.inputs)
        self.warnings += choice_warnings(model, sources, options)
        self.records_per_input = len(plan.rows)

    def __call__(self, skip: int = 0) -> Iterator[list[Estimate]]:
        for window in self._runner.windows(self._widest, self._options.repeats, skip):
            measured = {method: self._measure(method, window) for method in self._measuring}
            for line in range(max(window.start, skip + 1), window.stop):
                yield self.recorder.records(line, {m: own.get(line) for m, own in measured.items()})

    def _measure(self, method: str, window: range) -> dict[int, Measured]:
        options, measure = self._options, self._measuring[method]
        repeats = dict.fromkeys(window, options.repeats)
        if options.target_error is not None:
            # The pilot is set aside: repeats that had chosen their own number would be biased.
            for line, pilot in measure(repeats, PILOT).items():
                repeats[line] = self._repeats_needed(line, method, pilot, options.target_error)
        return measure(repeats, MAIN)

    def _repeats_needed(self, line: int, method: str, pilot: Measured, goal: float) -> int:
        options, plan = self._options, self.recorder.scores.plan
        if options.budget is None and not plan.constraint:
            return max(
                error_bars.repeats_needed(values, goal, options.max_repeats)
                if error_bars.has_spread(values) or pilot.exhaustive
                else options.max_repeats
                for values in pilot.values.values()
            )
        found = (self.recorder.finding(line, pilot, r) for r in plan.rows if r.method == method)
        widest = np.max([np.max(half_width(each)) if each else np.inf for each in found])
        ratio = min(np.nan_to_num(widest / goal, nan=np.inf), options.max_repeats)
        needed = math.ceil(_MARGIN * options.repeats * ratio**2)
        return max(min(needed, options.max_repeats), options.repeats)


class EstimatingSaved:
    """The same from the records of `sample`."""

    def __init__(self, saved: Saved, plan: Plan, options: EstimateOptions):
        self._saved, scores = saved, Scores(plan, saved.sources, saved.references)
        self.recorder = Recorder(scores, options, saved=True)
        self.warnings: list[str] = []
        self.records_per_input = len(plan.rows)

    def __call__(self, skip: int = 0) -> Iterator[list[Estimate]]:
        for samples in self._saved.lines[skip:]:
            line, method, measured = samples[0].line, samples[0].method, None
            if not Saved.is_blank(samples):
                measured = self.recorder.scores.measure(line, SavedOutputs(samples), method)
            yield self.recorder.records(line, {method: measured})


def _controls(
    model: Model, references: list[list[str]], plan: Plan, options: EstimateOptions
) -> Controls:
    built_in = [name for name, metric in plan.metrics.items() if is_built_in(metric)]
    users = [name for name in plan.metrics if name not in built_in]
    return Controls(model, references, built_in, users, options)
