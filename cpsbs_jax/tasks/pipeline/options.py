"""The options that every command on the pipeline has."""

import dataclasses

from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.integrations.lm_eval.options import task_options
from cpsbs_jax.records.saved import SavedOptions
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.tasks.spending.budget import Spending

# Each option on the left chooses those on the right.
_CHOOSES = {"budget": ("k", "repeats"), "corpus_error": ("k", "repeats", "target_error")}
_NEEDLESS_IF_GREEDY = {*Spending.options(), *MethodOptions.options()} - {"seed"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Composed):
    table: TableOptions = group()
    saved: SavedOptions = group()
    distribution: Distribution = group()
    grading: GradingOptions = group()
    spending: Spending = group()
    method: MethodOptions = group()
    resources: Resources = group()
    output: OutputOptions = group()

    def __post_init__(self) -> None:
        task_options(self)  # refuses what does not go with a task
        given = {name for name, value in self.given.items() if value is not None}
        for name in given & _CHOOSES.keys():
            for other in given.intersection(_CHOOSES[name]):
                raise ValueError(f"{name} and {other} do not go together: {name} chooses {other}")
        for name in given.intersection(_NEEDLESS_IF_GREEDY if self.distribution.is_greedy else ()):
            advice = (
                "" if "temperature" in given else ", or give a temperature in place of the task's"
            )
            raise ValueError(f"at temperature 0 there is one output, so leave {name} out{advice}")

    @property
    def has_task(self) -> bool:
        """Whether a task of lm-eval stands in place of the examples."""
        return bool(task_options(self).names)

    @property
    def names_for_drawing(self) -> set[str]:
        """Those that mean nothing for saved samples."""
        groups = Distribution, Spending, MethodOptions, Resources
        return {name for kind in groups for name in kind.options()} - {"cut"}
