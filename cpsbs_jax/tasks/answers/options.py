"""The options of `answers`."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.common.checked import listed, option
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.estimators.intervals.majority import MAX_VOTES
from cpsbs_jax.grading.metrics import Metric
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.records.saved import SavedOptions
from cpsbs_jax.tasks.spending.budget import MAX_BUDGET, MAX_REPEATS, BudgetOptions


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
    majority_at: int | Sequence[int] = option(
        (), list, "Each k of maj@k: the chance that the commonest of k answers is right."
    )
    temperature: float = option(1.0, float, "Divides the logits. 0 is greedy search.", 0, 1e6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.temperature < 1e-6:
            raise ValueError(f"temperature must be 0, or at least 1e-06; got {self.temperature}")
        if self.temperature == 0:
            for name in self.given & {"k", "repeats", "budget", "corpus_error", "stratify"}:
                raise ValueError(f"at temperature 0 there is one output, so leave {name} out")
            object.__setattr__(self, "k", 1)
        elif self.budget is None and self.samples is None and not self.given & {"k", "repeats"}:
            object.__setattr__(self, "budget", 64)
        self._check_counts("pass_at", MAX_REPEATS)
        self._check_counts("majority_at", MAX_VOTES)

    def _check_counts(self, name: str, most: int) -> None:
        given = getattr(self, name)
        ks = list(map(str, listed(given)))
        if not all(k.isascii() and k.isdecimal() and 0 < int(k[:20]) <= most for k in ks):
            raise ValueError(f"{name} must be whole numbers from 1 to {most:,}; got {given!r}")
        object.__setattr__(self, name, tuple(dict.fromkeys(map(int, ks))))
