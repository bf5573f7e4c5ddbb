"""The rounds of `versus` under a margin. Each doubles the work so far, and ends with a look.

All are planned before any decoding, and they share the 5% out, so a verdict at any of them holds.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cpsbs_jax.estimators.intervals.gaps import RISK

_FEWEST_ROWS, _LEAST_BUDGET, _MOST_HALVINGS = 32, 4, 4
# A clear fail shows on fewer rows than a pass needs, so the first look has at most this share.
_FIRST_SHARE = 1 / 4
# The last look has most of the risk, so that a close call loses little by the earlier ones.
_LAST_SHARE = 0.8


class Round(NamedTuple):
    lines: list[int]
    budget: int  # that each of them gets in this round
    visit: int = 0  # how often they have been drawn on before
    risk: float = RISK  # the chance that the interval after it misses


def planned(lines: Sequence[int], budgets: Sequence[int], to_pass: float, seed: int) -> list[Round]:
    """First the rows double at the least budget, and then the budget does.

    Args:
        lines: The rows. They are taken in a random order, as tables come sorted by subject.
        budgets: What a row has had after each visit.
        to_pass: How many rows a pass takes at the least.
        seed: It fixes the order.
    """
    order = sorted(lines, key=lambda line: hashlib.sha256(f"{seed} {line}".encode()).digest())
    counts = [len(order)]
    least = max(min(to_pass, _FIRST_SHARE * len(order)), _FEWEST_ROWS)
    while math.ceil(counts[0] / 2) >= least:
        counts.insert(0, math.ceil(counts[0] / 2))
    rounds = [
        Round(sorted(order[start:end]), budgets[0])
        for start, end in itertools.pairwise([0, *counts])
    ]
    for visit, (before, after) in enumerate(itertools.pairwise(budgets), 1):
        rounds.append(Round(sorted(order), after - before, visit))
    *early, last = rounds
    if not early:
        return rounds
    early_risk = (1 - _LAST_SHARE) * RISK / len(early)
    return [
        *(each._replace(risk=early_risk) for each in early),
        last._replace(risk=_LAST_SHARE * RISK),
    ]


def doubling_to(budget: int) -> list[int]:
    halves = (budget >> times for times in range(_MOST_HALVINGS, 0, -1))
    return [*(half for half in halves if half >= _LEAST_BUDGET), budget]
