"""maj@k of one line, with how far its uncertain probabilities could move it."""

import numpy as np

from cpsbs_jax.estimators.intervals.majority import majority_at_k
from cpsbs_jax.records.kinds import Answer, Chance


def majority_chance(k: int, answers: list[Answer], correct: Chance) -> Chance:
    """It is worked out as if the estimated probabilities were exact, so it is biased.

    The interval takes the chance of a right answer to each end of its own. At the low end, all that
    is in doubt goes to the strongest wrong answer. At the high end it goes to the strongest right
    one, and wrong answers keep only the low ends of their intervals.
    """
    if k == 1:
        return correct
    chances = np.array([each["probability"] for each in answers])
    chances /= max(chances.sum(), 1)
    right = np.array([each.get("correct", False) for each in answers], bool)
    estimate = majority_at_k(k, chances, right)
    if correct["interval"] is None:
        return {"estimate": estimate, "interval": None, "variance": None}
    lows = np.array([(each["interval"] or [0])[0] for each in answers])
    lows, (least, most) = np.minimum(lows, chances), correct["interval"]
    # What is sure to cast no vote stays out. Outputs without an answer are never right.
    voting = min(chances.sum() + most - least, 1)
    worst = np.where(right, _scaled(chances * right, least), lows)
    best = np.where(right, chances, _scaled(lows * ~right, 1 - most))
    low = majority_at_k(k, *_with_more(worst, right, False, voting - worst.sum()))
    high = majority_at_k(k, *_with_more(best, right, True, most - best[right].sum()))
    interval = [min(low, estimate), max(high, estimate)]
    return {"estimate": estimate, "interval": interval, "variance": 0.0, "bracket": interval}


def _scaled(chances: np.ndarray, most: float) -> np.ndarray:
    """The chances, shrunk if they sum to more than `most`."""
    return chances * min(max(most, 0) / max(chances.sum(), 1e-300), 1)


def _with_more(
    chances: np.ndarray, right: np.ndarray, side: bool, more: float
) -> tuple[np.ndarray, np.ndarray]:
    """With `more` on the strongest answer of one side, or on a new one if that side has none."""
    chances, right = np.append(chances, 0), np.append(right, side)
    chances[np.where(right == side, chances, -1).argmax()] += max(more, 0)
    return chances / max(chances.sum(), 1), right
