"""A line's chance of a right answer as a record holds it, and pass@k and maj@k from that."""

import numpy as np

from cpsbs_jax.estimators.intervals.finding import Finding
from cpsbs_jax.estimators.intervals.majority import majority_at_k
from cpsbs_jax.estimators.intervals.pass_at_k import pass_at_k
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.records.kinds import Answer, Chance, allowed_by_draws, as_figure


def as_chance(finding: Finding) -> Chance:
    estimate, error, interval = finding.bar
    is_from_repeats = finding.variance is None and error is not None
    chance: Chance = {
        "estimate": as_figure(estimate),
        "interval": as_figure(interval and np.clip(interval, 0, 1)),
        "variance": as_figure(np.square(error) if is_from_repeats else finding.variance),  # type: ignore[arg-type]
        "bounds": as_figure(finding.bounds),
    }
    if finding.bracket is not None:
        chance["bracket"] = as_figure(finding.bracket)
    if finding.bias is not None:
        chance["bias"] = as_figure(finding.bias)
    if finding.interval_of_draws is not None:
        chance["interval_of_draws"] = as_figure(finding.interval_of_draws)
    if is_from_repeats or finding.bias is not None:
        chance["runs"] = len(finding.values)
    return chance


def passing_chance(k: int, correct: Chance, runs: WeightedRuns, right: np.ndarray) -> Chance:
    """pass@k = 1 − (1 − p)^k, from whether each slot is `right` [R, K]."""
    if k == 1:
        return correct

    def at_least_once(chances: list[float]) -> list[float]:
        return (1 - (1 - np.clip(chances, 0, 1)) ** k).tolist()

    peak = runs.log_weight.max()
    draws = Draws.of(runs.log_prob - peak, runs.log_weight - peak)
    draws = runs.draws if runs.has_own_error_bar else draws
    if runs.is_whole:
        draws = draws._replace(unseen=np.zeros_like(draws.unseen))
    estimate, too_low, too_high, variance = pass_at_k(k, draws, right)
    chance: Chance = {
        "estimate": estimate,
        "interval": None,
        "variance": None if correct["variance"] is None else variance,
        "bounds": at_least_once(correct["bounds"]),
        "bracket": [too_low, too_high],
    }
    if correct["interval"]:
        low, high = at_least_once(correct["interval"])
        chance["interval"] = [min(low, estimate), max(high, estimate)]
    if "interval_of_draws" in correct:
        low, high = at_least_once(correct["interval_of_draws"])
        chance["interval_of_draws"] = [min(low, estimate), max(high, estimate)]
    if "bracket" in correct:
        low, high = at_least_once(correct["bracket"])
        chance["bracket"] = [min(low, too_low), max(high, too_high)]
    if "bias" in correct:  # it moves pass@k as it moves the chance
        plain, mended = at_least_once([correct["estimate"], correct["estimate"] - correct["bias"]])
        chance["bias"] = plain - mended
    return chance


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
    lows = np.minimum(lows, chances)
    # This is also the room for wrong answers that were not found, which no ceiling narrows.
    least, most = allowed_by_draws(correct)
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
