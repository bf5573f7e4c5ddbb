"""How a budget of N sequences' worth of steps is divided into runs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from cpsbs_jax.common.checked import option
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.records.store import OutputOptions, stored_notes

MAX_BUDGET, MAX_REPEATS = 65_536, 1_000_000
# The width must not follow the memory at hand, or results would.
_WIDEST = 256
_MOST_BY_DEFAULT = 1024
# A constraint's weights do not sum to 1, so its error can only come from independent runs.
LEAST_CONSTRAINED_RUNS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetOptions(DecodeOptions, OutputOptions):
    budget: int | None = option(
        None, int, "Sequences' worth of steps for each input. Chooses k and repeats.", 2, MAX_BUDGET
    )
    repeats: int = option(20, int, "Independent runs for each input.", 1, MAX_REPEATS)
    corpus_error: float | None = option(
        None,
        float,
        "Sample enough to give the first metric's corpus mean an interval of ± this. --budget "
        f"is then the most for one input, {_MOST_BY_DEFAULT:,} by default.",
        above=0,
    )

    excludes = {"budget": ("k", "repeats"), "corpus_error": ("k", "repeats", "target_error")}  # noqa: RUF012

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus_error is not None and self.budget is None:
            object.__setattr__(self, "budget", _MOST_BY_DEFAULT)


Budgeted = TypeVar("Budgeted", bound=BudgetOptions)


class Split(NamedTuple):
    width: int
    runs: int


def split(budget: int, constrained: bool, least_runs: int = 1) -> Split:
    """As few runs as can be: at a low temperature the error falls much faster than width^−½."""
    least_runs = min(LEAST_CONSTRAINED_RUNS if constrained else least_runs, budget)
    runs = max(math.ceil(budget / _WIDEST), least_runs)
    return Split(math.ceil(budget / runs), runs)


def spent(options: Budgeted, examples: Sequence[Example], least_runs: int = 1) -> Budgeted:
    """The options with the k and the repeats of their budget. These are what runs and is stored."""
    if options.budget is None:
        return options
    k, repeats = split(options.budget, options.constrains(examples), least_runs)
    if counts := [len(example.choices.labels) for example in examples if example.choices]:
        k, repeats = max(counts) * (1 + len(options.stops)), 1  # one run holds every option
    begun = stored_notes(options).get("settings", {})
    if begun.get("budget") == options.budget:
        k, repeats = begun["k"], begun["repeats"]
    return dataclasses.replace(options, k=k, repeats=repeats)
