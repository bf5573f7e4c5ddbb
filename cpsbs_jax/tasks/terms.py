"""Records of `estimate` and `answers` as the terms of a corpus mean."""

import math
from collections.abc import Iterable

import numpy as np

from cpsbs_jax.estimators.bounds import Range
from cpsbs_jax.estimators.pooling import Term
from cpsbs_jax.estimators.wide import NORMAL_QUANTILE
from cpsbs_jax.records.kinds import Answers, Chance, Estimate, Figure
from cpsbs_jax.text.metrics import RANGES

# A method, an estimator, a metric, and whether the estimate is unbiased.
Name = tuple[str, str, str, bool]
CORRECT = "correct"


def range_of(metric: str) -> Range | None:
    is_chance = metric == CORRECT or metric.startswith("pass@")
    return (0.0, 1.0) if is_chance else RANGES.get(metric)


def terms_of(record: Estimate | Answers) -> Iterable[tuple[Name, Term | None]]:
    """Each metric that a record is about. A blank line has no term."""
    if isinstance(record, Estimate):
        name = record.method, record.estimator, record.metric, record.unbiased
        return [(name, None if record.estimate is None else _of_estimate(record))]
    chances = {CORRECT: record.correct} | {f"pass@{k}": v for k, v in record.pass_at.items()}
    return [
        (("answers", "ht", metric, _is_unbiased(record, metric)), _of_chance(chance))
        for metric, chance in chances.items()
        if chance is not None
    ]


def bounds_of(record: Estimate | Answers, metric: str) -> list[Figure] | None:
    if isinstance(record, Estimate):
        return record.bounds
    chance = record.correct if metric == CORRECT else record.pass_at[metric.removeprefix("pass@")]
    return chance.get("bounds") if chance else None


def _is_unbiased(record: Answers, metric: str) -> bool:
    return CORRECT not in record.biased and metric in (CORRECT, "pass@1")


def _of_estimate(record: Estimate) -> Term:
    estimate = np.array(record.estimate, float)
    if record.variance is not None:
        freedom = math.inf if record.unbiased else max(len(record.values) - 1, 1)
        return _term(estimate, record.variance, record.interval, freedom)
    variance = np.broadcast_to(np.array(record.std_error, float) ** 2, estimate.shape)
    return _term(estimate, variance, None, max(len(record.values) - 1, 1))


def _of_chance(chance: Chance) -> Term:
    term = _term(np.array(chance["estimate"], float), chance["variance"], chance["interval"])
    return term._replace(bracket=np.array(chance.get("bracket", term.bracket), float))


def _term(
    estimate: np.ndarray, variance: Figure, interval: Figure, freedom: float = math.inf
) -> Term:
    variance, both = np.array(variance, float), np.array([estimate, estimate])
    sides = np.zeros(both.shape) if interval is None else np.array(interval, float) - both
    excess = np.maximum(sides**2 - NORMAL_QUANTILE**2 * variance, 0)
    return Term(estimate, variance, freedom, excess, both)
