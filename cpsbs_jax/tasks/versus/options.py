"""The options of `versus`, and those of them that its variant may change."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Self

from cpsbs_jax.common.checked import Option, listed, refuse_unknown
from cpsbs_jax.common.composed import group
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.records.saved import SavedOptions
from cpsbs_jax.strategies.options import DEFAULT_METHOD, MethodOptions
from cpsbs_jax.tasks.estimate.options import EstimateOptions, EstimatorOptions
from cpsbs_jax.tasks.spending.budget import MAX_BUDGET, Spending
from cpsbs_jax.tasks.verdicts import VerdictOptions
from cpsbs_jax.types import Strategy

_BUDGET = Option(
    16,
    int,
    "Sequences' worth of steps for each input and side. With --margin, the most.",
    2,
    MAX_BUDGET,
)
_METRIC = Option(
    ("exact_match",),
    list,
    "A list of exact_match, contains, f1, bleu, chrf, wer, length, entropy, module:function. "
    "The first decides.",
)
_METHOD = Option(DEFAULT_METHOD, str, "A method of `cpsbs estimate`.")
_OF_PROMPT = "input_field", "template", "system", "shots", "num_fewshot"
_OF_FORM = "regex_field", "json_schema_field"
# `cut` says how an output is graded.
_VARIABLE = {*_OF_PROMPT, *_OF_FORM, *Distribution.options(), *Resources.options()} - {"cut"}
_REPLACES = {"template": "input_field", "input_field": "template"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VersusOptions(EstimateOptions):
    saved: SavedOptions = group(without=SavedOptions.options())
    grading: GradingOptions = group(metric=_METRIC)
    spending: Spending = group(only=("budget", "repeats"), budget=_BUDGET)
    method: MethodOptions = group(method=_METHOD)
    estimators: EstimatorOptions = group(without=EstimatorOptions.options())
    verdict: VerdictOptions = group()

    def __post_init__(self) -> None:
        """Unlike `estimate`, it takes a budget at temperature 0, as the variant may sample."""
        if "budget" in self.given and not self.goes_by_budget:
            raise ValueError("budget chooses k and repeats, so give one or the others")
        if len(listed(self.method.method)) != 1:
            raise ValueError("versus takes one method")
        if isinstance(listed(self.method.method)[0], Strategy) and self.goes_by_budget:
            raise ValueError("this strategy has its own k, so give repeats in place of a budget")
        if "kl" in listed(self.grading.metric):
            raise ValueError("versus gives kl beside every metric, so name another")

    @property
    def goes_by_budget(self) -> bool:
        return not {"k", "repeats"} & self.given.keys()

    def varied(self, changes: Mapping[str, object]) -> Self:
        """The options of b. A change to None puts an option back to its default."""
        refuse_unknown(changes, self.options())
        refuse_fixed(changes.keys() - _VARIABLE)
        replaced = {_REPLACES.get(name) for name, value in changes.items() if value is not None}
        given = {name: value for name, value in self.given.items() if name not in replaced}
        varied = self.of(overridden(given, changes))
        self.refuse_needless(varied)
        return varied

    def refuse_needless(self, varied: Self) -> None:
        """A task of lm-eval settles the temperature late, so the job asks again."""
        if self.distribution.is_greedy and varied.distribution.is_greedy:
            for name in {"budget", "k", "repeats", "method"} & self.given.keys():
                raise ValueError(f"at temperature 0 there is one output, so leave {name} out")


def overridden(given: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    kept = {name: value for name, value in given.items() if name not in changes}
    return kept | {name: value for name, value in changes.items() if value is not None}


def refuse_fixed(names: Collection[str]) -> None:
    for name in sorted(names):
        raise ValueError(
            f"the variant cannot change {name}: it may change the model, the prompt or the "
            "distribution, and the rows, the grading and the work are the same for both"
        )
