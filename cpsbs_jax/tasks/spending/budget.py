"""How much work an input gets, and how a budget of N sequences' worth is divided into runs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.options import Distribution

MAX_BUDGET, MAX_REPEATS = 65_536, 1_000_000
# The width must not follow the memory at hand, or results would.
_WIDEST = 256
_MOST_BY_DEFAULT = 1024
# A constraint's weights do not sum to 1, so its error can only come from independent runs.
LEAST_CONSTRAINED_RUNS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spending(Checked):
    title = "How much to sample"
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
    target_error: float | None = option(
        None, float, "Aim at an interval of ± this for each input, sized by a pilot.", above=0
    )
    max_repeats: int = option(
        1000, int, "The most runs that target_error gives an input.", 2, MAX_REPEATS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus_error is not None and self.budget is None:
            object.__setattr__(self, "budget", _MOST_BY_DEFAULT)
        has_pilot = self.target_error is not None and self.budget is None
        if has_pilot and not 2 <= self.repeats <= self.max_repeats:
            raise ValueError("target_error needs a pilot of 2 to max_repeats repeats")


class Split(NamedTuple):
    k: int
    repeats: int


class Portion(NamedTuple):
    """What one input gets."""

    runs: int
    floor: float = 0.0  # see `FloorPivotal`


def split(budget: int, constrained: bool) -> Split:
    """As few runs as can be: at a low temperature the error falls much faster than width^−½."""
    least_runs = min(LEAST_CONSTRAINED_RUNS, budget) if constrained else 1
    runs = max(math.ceil(budget / _WIDEST), least_runs)
    return Split(math.ceil(budget / runs), runs)


def split_for(budget: int, distribution: Distribution, examples: Sequence[Example]) -> Split:
    rows = [example.choices for example in examples if example.choices]
    if counts := [sum(len(row.spellings(label)) for label in row.labels) for row in rows]:
        return Split(max(counts) * (1 + len(distribution.stops)), 1)  # one run holds every option
    return split(budget, distribution.constrains(examples))
