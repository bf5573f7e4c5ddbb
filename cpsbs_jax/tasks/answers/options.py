"""The options of `answers`."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.common.checked import listed, option
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.grading.metrics import Metric
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.records.saved import SavedOptions
from cpsbs_jax.tasks.budget import MAX_BUDGET, MAX_REPEATS, BudgetOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswersOptions(GradingOptions, BudgetOptions, TableOptions, SavedOptions):
    metric: str | Metric = option(
        "exact_match", str, "What is right: exact_match, contains, or module:function with 0 or 1."
    )
    budget: int | None = option(
        None, int, "Sequences' worth of steps; 64 by default.", 2, MAX_BUDGET
    )
    repeats: int = option(1, int, "Runs of --k, in place of a budget.", 1, MAX_BUDGET)
    pass_at: int | Sequence[int] = option((1, 10), list, "Each k of pass@k.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is None and self.samples is None and not self.given & {"k", "repeats"}:
            object.__setattr__(self, "budget", 64)
        ks = list(map(str, listed(self.pass_at)))
        if not all(k.isascii() and k.isdecimal() and 0 < int(k[:20]) <= MAX_REPEATS for k in ks):
            raise ValueError(
                f"pass_at must be whole numbers from 1 to {MAX_REPEATS:,}; got {self.pass_at!r}"
            )
        object.__setattr__(self, "pass_at", tuple(dict.fromkeys(map(int, ks))))
