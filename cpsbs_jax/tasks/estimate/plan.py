"""Which of the methods, estimators and metrics that were asked for go together."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example, have_references
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.grading.answers import ANSWER_METRICS
from cpsbs_jax.grading.graders import Graders
from cpsbs_jax.grading.metrics import (
    RANGES,
    REFERENCE_METRICS,
    Metric,
    metric_name,
)
from cpsbs_jax.records import plain_samples
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.records.saved import strategy_of
from cpsbs_jax.strategies import CPSBS
from cpsbs_jax.strategies.named import DEFAULT_METHOD, SERVER_METHOD, build_strategies
from cpsbs_jax.tasks.estimate.options import ESTIMATORS, EstimateOptions

ADDITIVE_METRICS = ("entropy", "length")
# These are not functions of an output's text.
_OF_PROBABILITIES = (*ADDITIVE_METRICS, "kl", "probability")


class Wanted(NamedTuple):
    """What one record of each line is about."""

    method: str
    estimator: str
    metric: str


class Plan:
    """`rows` are the combinations that exist, and `skipped` says why the others do not."""

    def __init__(
        self, options: EstimateOptions, examples: Sequence[Example], saved: Sample | None = None
    ):
        """With a `saved` sample, the plan is for the samples of its run."""
        methods, estimators = listed(options.method), listed(options.estimator)
        self.constrained = bool(saved.constraint) if saved else options.constrains(examples)
        is_plain = saved is not None and saved.method == plain_samples.METHOD
        self.metrics = _named(options, have_references(examples), self.constrained, is_plain)
        self.graders = _graders(self.metrics, options, examples)
        self.text_metrics = self.graders.functions
        self.saved, self._options = saved is not None, options
        is_default = methods in ([DEFAULT_METHOD], [SERVER_METHOD]) and estimators == ["ht"]
        if options.budget is not None and not is_default:
            raise ValueError("budget chooses the method and the estimator; leave them out")
        if options.features is not None and (options.budget is None or self.constrained):
            raise ValueError("features needs a budget, and no constraint")
        if saved:
            self.strategies = {saved.method: strategy_of(saved)}
        else:
            self.strategies = build_strategies(methods, options)
        for estimator in set(estimators) - set(ESTIMATORS):
            raise ValueError(
                f"there is no estimator {estimator!r}; choose from {', '.join(ESTIMATORS)}"
            )
        every = itertools.product(self.strategies, dict.fromkeys(estimators), self.metrics)
        reasons = {Wanted(*row): self._objection(*row) for row in every}
        self.rows = [row for row, reason in reasons.items() if not reason]
        self.skipped = list(dict.fromkeys(filter(None, reasons.values())))
        # Something that was named and goes with nothing is a mistake.
        for row, reason in reasons.items():
            if any(all(kept[i] != name for kept in self.rows) for i, name in enumerate(row)):
                raise ValueError(reason)
        if not self.rows:
            raise ValueError("name at least one method, estimator and metric")
        if ("kl" in self.metrics.values()) != (options.against is not None):
            raise ValueError("the metric kl and against, its second model, go together")

    def range_of(self, name: str) -> Range | None:
        """What a metric's values are known to lie within."""
        metric = self.metrics[name]
        if metric == "length":
            return None if self.saved else (1.0, float(self._options.max_new_tokens))
        if is_built_in(metric):
            return RANGES.get(name)
        low, high = self._options.metric_range or (None, None)
        return None if low is None or high is None else (low, high)

    def _objection(self, method: str, estimator: str, metric: str) -> str | None:
        strategy = self.strategies[method]
        if not strategy.weighted:
            return f"{method} is a search, and gives no estimate"
        if self.saved and (estimator not in ("ht", "normalized") or metric == "kl"):
            return f"{'kl' if metric == 'kl' else estimator} needs the model, not saved samples"
        if self.constrained and (estimator != "ht" or metric == "kl"):
            return f"{'kl' if metric == 'kl' else estimator} does not go with a constraint"
        if estimator == "hindsight" and type(strategy) is not CPSBS:
            return "hindsight is for cpsbs alone"
        if estimator == "frequency" and not strategy.distinct:
            return f"frequency needs distinct samples, which {method} does not give"
        if estimator == "stepwise" and metric not in ADDITIVE_METRICS:
            cause = "is scored after the run" if metric == "kl" else "does not add over steps"
            return f"{metric} {cause}, so it has no stepwise estimate"
        return None


def is_built_in(metric: str | Metric) -> bool:
    return metric in (*REFERENCE_METRICS, *_OF_PROBABILITIES)


def _named(
    options: EstimateOptions, has_references: bool, constrained: bool, is_plain: bool
) -> dict[str, str | Metric]:
    metrics: list[str | Metric] = ["bleu"] if has_references else []
    if not (is_plain and metrics):
        metrics.append("probability" if constrained else "entropy")
    if options.metric is not None:
        metrics = listed(options.metric)
    named = {metric_name(metric): metric for metric in metrics}
    if any(named[metric_name(metric)] != metric for metric in metrics):
        raise ValueError("two of the metrics have the same name")
    for metric in metrics:
        if metric in REFERENCE_METRICS and not has_references:
            raise ValueError(f"{metric} needs references")
        if metric in _OF_PROBABILITIES and is_plain:
            raise ValueError(f"{metric} needs tokens and probabilities, which plain samples lack")
        if metric == "probability" and not constrained:
            raise ValueError("probability needs a regex, choices, a json_schema or a potential")
    return named


def _graders(
    named: dict[str, str | Metric], options: EstimateOptions, examples: Sequence[Example]
) -> Graders:
    metrics = list(named.values())
    for name in ("extract", "normalize", "same_answer"):
        if getattr(options, name) is not None and not any(m in ANSWER_METRICS for m in metrics):
            raise ValueError(f"{name} goes with the metrics {', '.join(ANSWER_METRICS)}")
    has_own = not all(map(is_built_in, metrics))
    if options.metric_range is not None and not has_own:
        raise ValueError("metric_range goes with a metric of your own")
    if options.cut == "wrong" and has_own and options.metric_range is None:
        raise ValueError("cut=wrong needs metric_range, whose low end a cut output then gets")
    on_text = {name: metric for name, metric in named.items() if metric not in _OF_PROBABILITIES}
    return Graders(
        on_text, options, examples, options.metric_range[0] if options.metric_range else 0
    )
