"""From sources to estimates with error bars."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cpsbs_jax.backends.model import Model, Source
from cpsbs_jax.estimators import error_bars, weighted
from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.records.kinds import Estimate
from cpsbs_jax.tasks.corpus import bar_warnings, plain
from cpsbs_jax.tasks.estimate_plan import Plan, Wanted
from cpsbs_jax.tasks.inputs import References, references_by_line, source_warnings
from cpsbs_jax.tasks.measuring import Measured, Measuring, Scores
from cpsbs_jax.text import metrics

# Random streams.
MAIN, PILOT = 0, 8


class Estimating:
    """A job whose arguments have all been checked, and which has decoded nothing yet."""

    def __init__(
        self,
        model: Model,
        sources: Sequence[Source],
        references: References | None,
        plan: Plan,
        options: EstimateOptions,
    ):
        self._plan, self._options = plan, options
        if options.target_error is not None and not 2 <= options.repeats <= options.max_repeats:
            raise ValueError("target_error needs a pilot of 2 to max_repeats repeats")
        self.inputs = model.encode_sources(sources, options.max_new_tokens)
        self._references = references_by_line(references, len(sources))
        self._runner = model.runner(self.inputs, options)
        scores = Scores(plan, list(map(model.source_text, sources)), self._references)
        self._measuring = {
            method: Measuring(self._runner, plan, scores, method, options)
            for method in plan.strategies
        }
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.warnings = source_warnings(model, sources, self.inputs)
        self.records_per_input = len(plan.rows)

    def __call__(self, skip: int = 0) -> Iterator[list[Estimate]]:
        widest = max(strategy.k for strategy in self._plan.strategies.values())
        for window in self._runner.windows(widest, self._options.repeats, skip):
            measured = {method: self._measure(method, window) for method in self._measuring}
            for line in range(max(window.start, skip + 1), window.stop):
                records = [
                    self._record(measured[w.method].get(line), line, w) for w in self._plan.rows
                ]
                self.check_shapes(records)
                yield records

    def check_shapes(self, records: Iterable[Estimate]) -> None:
        """Refuses a vector metric whose length differs from that on an earlier line."""
        for record in (record for record in records if record.estimate is not None):
            shape = np.shape(record.estimate)
            if (before := self._shapes.setdefault(record.metric, shape)) != shape:
                raise ValueError(
                    f"line {record.line}: {record.metric} gave {np.prod(shape, dtype=int)} "
                    f"numbers, and {np.prod(before, dtype=int)} on earlier lines"
                )

    def _measure(self, method: str, window: range) -> dict[int, Measured]:
        options, measure = self._options, self._measuring[method]
        repeats = dict.fromkeys(window, options.repeats)
        if options.target_error is not None:
            # The pilot is set aside: repeats that had chosen their own number would be biased.
            for line, pilot in measure(repeats, PILOT).items():
                repeats[line] = max(
                    error_bars.repeats_needed(values, options.target_error, options.max_repeats)
                    if error_bars.has_spread(values) or pilot.exhaustive.all()
                    else options.max_repeats
                    for values in pilot.values.values()
                )
        return measure(repeats, MAIN)

    def _record(self, measured: Measured | None, line: int, wanted: Wanted) -> Estimate:
        method, estimator, metric = wanted
        unbiased = estimator in ("ht", "stepwise") and self._plan.strategies[method].unbiased
        if measured is None:
            return Estimate(line, *wanted, unbiased)
        values, log_weight = measured.values[estimator, metric], measured.log_weights[estimator]
        bar = error_bars.error_bar(values, exact=bool(measured.exhaustive.all()))
        goal = self._options.target_error
        meets_goal = bar.interval is not None and np.all(
            bar.interval[1] - bar.estimate <= (goal or 0)
        )
        warnings = bar_warnings(bar) | {
            "uneven_weights": weighted.weights_are_uneven(log_weight),
            "unusable_weights": weighted.weights_are_unusable(log_weight),
            "target_missed": goal is not None and not meets_goal,
        }
        warnings |= self._text_warnings(line, metric, bool(measured.hides_tokens.any()))
        dropped = measured.dropped_mass
        return Estimate(
            line,
            *wanted,
            unbiased,
            *plain(bar),
            values=values.tolist(),
            effective_sample_size=weighted.effective_sample_size(log_weight),
            dropped_mass=None if dropped is None else float(dropped.mean()),
            unfinished=int(measured.unfinished.sum()),
            warnings=[code for code, applies in warnings.items() if applies],
        )

    def _text_warnings(self, line: int, name: str, hides_tokens: bool) -> dict[str, bool]:
        metric, references = self._plan.metrics[name], self._references[line - 1]
        compared = metric in metrics.REFERENCE_METRICS
        on_words = metrics.splits_at_spaces(metric, self._options.tokenize)
        return {
            "blank_reference": compared and not references,
            "decomposed_reference": compared and metrics.is_decomposed(references),
            "unspaced_script": on_words and metrics.is_unspaced(references),
            "hidden_tokens": hides_tokens and name in self._plan.text_metrics,
        }
