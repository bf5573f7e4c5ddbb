"""The options of `estimate`."""

import dataclasses
import os
from collections.abc import Sequence

from cpsbs_jax.common.checked import Checked, Option, option
from cpsbs_jax.common.composed import group
from cpsbs_jax.engines.model import Model
from cpsbs_jax.integrations.lm_eval.options import TaskOptions
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.strategies.options import DEFAULT_METHOD, MethodOptions
from cpsbs_jax.tasks.pipeline.options import EvaluationOptions

ESTIMATORS = ("ht", "normalized", "hindsight", "frequency", "stepwise")
_SAMPLERS = [name for name, strategy in METHODS.items() if strategy.weighted]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimatorOptions(Checked):
    title = "Estimators"
    estimator: str | Sequence[str] = option(("ht",), list, f"A list of {', '.join(ESTIMATORS)}.")
    inclusion_runs: int = option(10, int, "M of the hindsight and frequency estimators.", 1, 10_000)
    against: Model | str | os.PathLike[str] | None = option(
        None, str, "The second model of kl: a hub name or a folder."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimateOptions(EvaluationOptions):
    method: MethodOptions = group(
        method=Option((DEFAULT_METHOD,), list, f"A list of {', '.join(_SAMPLERS)}.")
    )
    estimators: EstimatorOptions = group()
    task: TaskOptions = group()

    @property
    def names_for_drawing(self) -> set[str]:
        return super().names_for_drawing | {"inclusion_runs", "against"}
