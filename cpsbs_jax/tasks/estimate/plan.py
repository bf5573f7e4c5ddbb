"""Which of the methods, estimators and metrics that were asked for go together."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example, have_references
from cpsbs_jax.grading.metrics import REFERENCE_METRICS, Metric, metric_name
from cpsbs_jax.grading.of_options import ACC_NORM, scores_texts
from cpsbs_jax.records import plain_samples
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.records.saved import strategy_of
from cpsbs_jax.strategies import CPSBS, Pivotal
from cpsbs_jax.strategies.named import build_strategies
from cpsbs_jax.strategies.options import DEFAULT_METHOD, SERVER_METHOD
from cpsbs_jax.tasks.estimate.options import ESTIMATORS, EstimateOptions
from cpsbs_jax.tasks.pipeline.drawing import STEPWISE_METRICS
from cpsbs_jax.tasks.pipeline.metrics import OF_PROBABILITIES, refuse_unheeded
from cpsbs_jax.types import Strategy


class Wanted(NamedTuple):
    """What one record of each line is about."""

    method: str
    estimator: str
    metric: str


class Plan:
    """`rows` are the combinations that exist, and `skipped` says why the others do not."""

    def __init__(self, options: EstimateOptions, examples: Sequence[Example], saved: Sample | None):
        """With a `saved` sample, the plan is for the samples of its job."""
        self._is_saved, self._is_greedy = saved is not None, options.distribution.is_greedy
        self.constrained = (
            bool(saved.constraint) if saved else options.distribution.constrains(examples)
        )
        self.constrained &= not self._is_greedy  # that output is certain, whatever steered it
        is_plain = saved is not None and saved.method == plain_samples.METHOD
        self.metrics = self._named(options.grading.metric, have_references(examples), is_plain)
        is_scored = scores_texts(examples) and have_references(examples) and not saved
        if ACC_NORM in self.metrics.values() and not is_scored:
            raise ValueError(
                f"{ACC_NORM} needs a model, references, and choices_field with no letters"
            )
        refuse_unheeded(list(self.metrics.values()), options.grading, options.distribution.cut)
        self.strategies = self._strategies(options, saved)
        estimators = dict.fromkeys(listed(options.estimators.estimator))
        for unknown in estimators.keys() - ESTIMATORS:
            choices = ", ".join(ESTIMATORS)
            raise ValueError(f"there is no estimator {unknown!r}; choose from {choices}")
        every = itertools.product(self.strategies, estimators, self.metrics)
        reasons = {Wanted(*row): self._objection(*row) for row in every}
        self.rows = [row for row, reason in reasons.items() if not reason]
        self.skipped = list(dict.fromkeys(filter(None, reasons.values())))
        # Something that was named and goes with nothing is a mistake.
        for row, reason in reasons.items():
            if any(all(kept[i] != name for kept in self.rows) for i, name in enumerate(row)):
                raise ValueError(reason)
        if not self.rows:
            raise ValueError("name at least one method, estimator and metric")
        if ("kl" in self.metrics.values()) != (options.estimators.against is not None):
            raise ValueError("the metric kl and against, its second model, go together")

    def _named(
        self, asked: object, has_references: bool, is_plain: bool
    ) -> dict[str, str | Metric]:
        metrics: list[str | Metric] = ["bleu"] if has_references else []
        if not ((is_plain or self._is_greedy) and metrics):
            metrics.append("probability" if self.constrained else "entropy")
        metrics = metrics if asked is None else listed(asked)
        named = {metric_name(metric): metric for metric in metrics}
        if any(named[metric_name(metric)] != metric for metric in metrics):
            raise ValueError("two of the metrics have the same name")
        for metric in metrics:
            if metric in REFERENCE_METRICS and not has_references:
                raise ValueError(f"{metric} needs references")
            if metric in OF_PROBABILITIES and is_plain:
                raise ValueError(
                    f"{metric} needs tokens and probabilities, which plain samples lack"
                )
            if metric in ("kl", "probability") and self._is_greedy:
                raise ValueError(f"{metric} needs a temperature above 0")
            if metric == "probability" and not self.constrained:
                raise ValueError("probability needs a regex, choices, a json_schema or a potential")
        return named

    def _strategies(self, options: EstimateOptions, saved: Sample | None) -> dict[str, Strategy]:
        if saved:
            return {saved.method: strategy_of(saved)}
        if self._is_greedy:  # its one output stands as a sample that was sure to be drawn
            return {"greedy": Pivotal(1)}
        methods, estimators = listed(options.method.method), listed(options.estimators.estimator)
        is_default = methods in ([DEFAULT_METHOD], [SERVER_METHOD]) and estimators == ["ht"]
        if options.spending.budget is not None and not is_default:
            raise ValueError("budget chooses the method and the estimator; leave them out")
        return build_strategies(methods, options.method)

    def _objection(self, method: str, estimator: str, metric: str) -> str | None:
        strategy, culprit = self.strategies[method], "kl" if metric == "kl" else estimator
        if not strategy.weighted:
            return f"{method} is a search, and gives no estimate"
        if self._is_greedy and estimator != "ht":
            return f"at temperature 0 there is one output, so leave {estimator} out"
        if self._is_saved and culprit not in ("ht", "normalized"):
            return f"{culprit} needs the model, not saved samples"
        if self.constrained and culprit != "ht":
            return f"{culprit} does not go with a constraint"
        if estimator == "hindsight" and type(strategy) is not CPSBS:
            return "hindsight is for cpsbs alone"
        if estimator == "frequency" and not strategy.distinct:
            return f"frequency needs distinct samples, which {method} does not give"
        if estimator == "stepwise" and metric not in STEPWISE_METRICS:
            cause = "is scored after the run" if metric == "kl" else "does not add over steps"
            return f"{metric} {cause}, so it has no stepwise estimate"
        return None
