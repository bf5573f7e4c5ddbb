"""The options of `answers`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

from cpsbs_jax.common.checked import Checked, Option, listed, option
from cpsbs_jax.common.composed import group
from cpsbs_jax.estimators.intervals.majority import MAX_VOTES
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.tasks.pipeline.options import EvaluationOptions
from cpsbs_jax.tasks.spending.budget import MAX_BUDGET, MAX_REPEATS, Spending

_DEFAULT_BUDGET = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tries(Checked):
    title = "Grading"
    pass_at: int | Sequence[int] = option((1, 10), list, "Each k of pass@k.")
    majority_at: int | Sequence[int] = option(
        (), list, "Each k of maj@k: the chance that the commonest of k answers is right."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("pass_at", MAX_REPEATS)
        self._check_counts("majority_at", MAX_VOTES)

    def _check_counts(self, name: str, most: int) -> None:
        given = getattr(self, name)
        ks = list(map(str, listed(given)))
        if not all(k.isascii() and k.isdecimal() and 0 < int(k[:20]) <= most for k in ks):
            raise ValueError(f"{name} must be whole numbers from 1 to {most:,}; got {given!r}")
        object.__setattr__(self, name, tuple(dict.fromkeys(map(int, ks))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswersOptions(EvaluationOptions):
    grading: GradingOptions = group(
        without=["metric_range"],
        metric=Option(
            "exact_match",
            str,
            "What is right: exact_match, contains, or module:function with 0 or 1.",
        ),
    )
    spending: Spending = group(
        only=["budget", "corpus_error", "repeats"],
        budget=Option(
            None, int, f"Sequences' worth of steps; {_DEFAULT_BUDGET} by default.", 2, MAX_BUDGET
        ),
        repeats=Option(1, int, "Runs of --k, in place of a budget.", 1, MAX_BUDGET),
    )
    method: MethodOptions = group(without=["method"])
    tries: Tries = group()

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        options = super().of(given)
        if options.method.k * options.spending.repeats > 2 * MAX_BUDGET:
            raise ValueError(f"k × repeats is past the limit of {2 * MAX_BUDGET:,}")
        says_how_much = options.spending.budget is not None or given.keys() & {"k", "repeats"}
        if says_how_much or options.saved.samples is not None:
            return options
        return options.settled(budget=_DEFAULT_BUDGET)
