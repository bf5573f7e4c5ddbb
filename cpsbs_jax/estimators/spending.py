"""How a budget of N sequences' worth of steps is divided into runs."""

import math
from typing import NamedTuple

# The width must not follow the memory at hand, or results would.
_WIDEST = 256
# A constraint's weights do not sum to 1, so its error can only come from independent runs.
_CONSTRAINED_RUNS = 4


class Split(NamedTuple):
    width: int
    runs: int


def split(budget: int, constrained: bool, least_runs: int = 1) -> Split:
    """As few runs as can be: at a low temperature the error falls much faster than width^−½."""
    least_runs = min(_CONSTRAINED_RUNS if constrained else least_runs, budget)
    runs = max(math.ceil(budget / _WIDEST), least_runs)
    return Split(math.ceil(budget / runs), runs)
