"""Which of the methods, estimators and metrics that were asked for go together."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cpsbs_jax.options import EstimateOptions
from cpsbs_jax.strategies import CPSBS
from cpsbs_jax.strategies.named import Method, build_strategies
from cpsbs_jax.text.metrics import REFERENCE_METRICS, Metric, metric_name, text_metric

DEFAULT_METHOD = "pivotal"
ESTIMATORS = ("ht", "normalized", "hindsight", "frequency", "stepwise")
ADDITIVE_METRICS = ("entropy", "length")


class Wanted(NamedTuple):
    """What one record of each line is about."""

    method: str
    estimator: str
    metric: str


class Plan:
    """`rows` are the combinations that exist, and `skipped` says why the others do not."""

    def __init__(
        self,
        methods: Sequence[Method],
        estimators: Sequence[str],
        metrics: Sequence[str | Metric] | None,
        has_references: bool,
        options: EstimateOptions,
    ):
        if metrics is None:
            metrics = ["bleu", "entropy"] if has_references else ["entropy"]
        named = {metric_name(metric): metric for metric in metrics}
        if any(named[metric_name(metric)] != metric for metric in metrics):
            raise ValueError("two of the metrics have the same name")
        for metric in metrics:
            if metric in REFERENCE_METRICS and not has_references:
                raise ValueError(f"{metric} needs references")
        self.metrics = named
        self.text_metrics = {
            name: text_metric(metric, options.tokenize)
            for name, metric in named.items()
            if metric not in ADDITIVE_METRICS
        }
        self.strategies = build_strategies(methods, vars(options))
        for estimator in set(estimators) - set(ESTIMATORS):
            raise ValueError(
                f"there is no estimator {estimator!r}; choose from {', '.join(ESTIMATORS)}"
            )
        every = itertools.product(self.strategies, dict.fromkeys(estimators), named)
        reasons = {Wanted(*row): self._objection(*row) for row in every}
        self.rows = [row for row, reason in reasons.items() if not reason]
        self.skipped = list(dict.fromkeys(filter(None, reasons.values())))
        # Something that was named and goes with nothing is a mistake.
        for row, reason in reasons.items():
            if any(all(kept[i] != name for kept in self.rows) for i, name in enumerate(row)):
                raise ValueError(reason)
        if not self.rows:
            raise ValueError("name at least one method, estimator and metric")

    def _objection(self, method: str, estimator: str, metric: str) -> str | None:
        strategy = self.strategies[method]
        if not strategy.weighted:
            return f"{method} is a search, and gives no estimate"
        if estimator == "hindsight" and type(strategy) is not CPSBS:
            return "hindsight is for cpsbs alone"
        if estimator == "frequency" and not strategy.distinct:
            return f"frequency needs distinct samples, which {method} does not give"
        if estimator == "stepwise" and metric in self.text_metrics:
            return f"{metric} does not add over steps, so it has no stepwise estimate"
        return None
