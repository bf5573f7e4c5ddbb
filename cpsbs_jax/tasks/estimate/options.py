"""The options of `estimate`."""

import dataclasses
import math
import os
from collections.abc import Sequence

from cpsbs_jax.common.checked import option
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.model import Model
from cpsbs_jax.estimators.controls.features import Features
from cpsbs_jax.grading.metrics import REFERENCE_METRICS, Metric
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.records.saved import SavedOptions
from cpsbs_jax.strategies.named import DEFAULT_METHOD, METHODS, Method
from cpsbs_jax.tasks.spending.budget import MAX_REPEATS, BudgetOptions

ESTIMATORS = ("ht", "normalized", "hindsight", "frequency", "stepwise")
_SAMPLERS = [name for name, strategy in METHODS.items() if strategy.weighted]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrawingOptions(BudgetOptions):
    """Those that mean nothing for saved samples."""

    method: Method | Sequence[Method] = option(
        (DEFAULT_METHOD,), list, f"A list of {', '.join(_SAMPLERS)}."
    )
    against: Model | str | os.PathLike[str] | None = option(
        None, str, "The second model of kl: a hub name or a folder."
    )
    inclusion_runs: int = option(10, int, "M of the hindsight and frequency estimators.", 1, 10_000)
    target_error: float | None = option(
        None, float, "Aim at a 95% interval of ± this, sized by a pilot of --repeats.", above=0
    )
    max_repeats: int = option(
        1000, int, "The most runs that target_error gives an input.", 2, MAX_REPEATS
    )
    features: str | Features | None = option(
        None, str, "With --budget: module:function, your own features for control variates."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimateOptions(GradingOptions, DrawingOptions, TableOptions, SavedOptions):
    estimator: str | Sequence[str] = option(("ht",), list, f"A list of {', '.join(ESTIMATORS)}.")
    metric: str | Metric | Sequence[str | Metric] | None = option(
        None,
        list,
        f"A list of {', '.join(REFERENCE_METRICS)}, entropy, length, kl, probability, "
        "module:function. By default entropy, and bleu if there are references; "
        "under a constraint, probability.",
    )
    metric_range: Sequence[float] | None = option(
        None, list, "LOW,HIGH: what your own metric stays within, which gives bounds."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        has_pilot = self.target_error is not None and self.budget is None
        if has_pilot and not 2 <= self.repeats <= self.max_repeats:
            raise ValueError("target_error needs a pilot of 2 to max_repeats repeats")
        if self.metric_range is not None:
            try:
                low, high = map(float, self.metric_range)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low < high < math.inf:
                raise ValueError(f"metric_range must be LOW,HIGH; got {self.metric_range!r}")
            object.__setattr__(self, "metric_range", (low, high))
