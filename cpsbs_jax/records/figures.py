"""The figures that a record of `estimate` or `answers` has, each as one term of a corpus mean."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from cpsbs_jax.grading.metrics import RANGES
from cpsbs_jax.records.kinds import Answers, Chance, Estimate, Figure

CORRECT, MAJORITY_CORRECT, POOLED_WER = "correct", "majority_correct", "pooled_wer"


class Name(NamedTuple):
    """What a figure is an estimate of, and how it was made."""

    method: str
    estimator: str
    metric: str
    unbiased: bool


def range_of(metric: str) -> Range | None:
    is_chance = metric in (CORRECT, MAJORITY_CORRECT) or metric.startswith(("pass@", "maj@"))
    return (0.0, 1.0) if is_chance else RANGES.get(metric)


def chances_of(record: Answers) -> dict[str, Chance]:
    chances = {} if record.correct is None else {CORRECT: record.correct}
    chances |= {f"pass@{k}": chance for k, chance in record.pass_at.items()}
    return chances | {f"maj@{k}": chance for k, chance in record.majority_at.items()}


def terms_of(record: Estimate | Answers) -> Iterator[tuple[Name, Term | None]]:
    """A blank line has no term."""
    if isinstance(record, Estimate):
        name = Name(record.method, record.estimator, record.metric, record.unbiased)
        term = None if record.estimate is None else _of_estimate(record)
        yield name, term
        if term is not None and record.reference_words is not None:
            yield name._replace(metric=POOLED_WER), term._replace(weight=record.reference_words)
        return
    for metric, chance in chances_of(record).items():
        unbiased = CORRECT not in record.biased and metric in (CORRECT, "pass@1", "maj@1")
        parts = (chance.get(part) for part in ("variance", "interval", "bounds", "bracket"))
        yield Name("answers", "ht", metric, unbiased), _term(chance["estimate"], *parts)
    if record.correct is not None:
        yield Name("answers", "ht", MAJORITY_CORRECT, False), _of_likeliest(record, record.correct)


def _of_estimate(record: Estimate) -> Term:
    freedom, known = max(len(record.values) - 1, 1), (record.bounds, record.bracket)
    if record.variance is not None:
        term = _term(record.estimate, record.variance, record.interval, *known)
        return term if record.unbiased else term._replace(freedom=freedom)
    variance = np.broadcast_to(np.array(record.std_error, float) ** 2, np.shape(record.estimate))
    return _term(record.estimate, variance, None, *known)._replace(freedom=freedom)


def _of_likeliest(record: Answers, correct: Chance) -> Term:
    """Whether the likeliest answer is right. That is in doubt while the other side could lead."""
    if not record.answers:
        return _term(0, 0, None, None, None)
    top, *others = record.answers
    is_right, (least, most) = top.get("correct", False), correct["interval"] or (0, 1)
    rivals = [(own["interval"] or (0, 1))[1] for own in others if own.get("correct") != is_right]
    # An answer that was not found could hold what is left of the other side's chance.
    found = sum(own["probability"] for own in others if own.get("correct") != is_right)
    unfound = (1 - least - record.no_answer_mass if is_right else most) - found
    is_sure = (top["interval"] or (0, 1))[0] > max([*rivals, unfound])
    return _term(is_right, 0, None, None, None if is_sure else [0, 1])


def _term(
    estimate: Figure, variance: Figure, interval: Figure, bounds: Figure, bracket: Figure
) -> Term:
    estimate, variance = np.array(estimate, float), np.array(variance, float)
    bracket = np.array([estimate, estimate] if bracket is None else bracket, float)
    low, high = bracket if interval is None else np.array(interval, float)
    sides = np.maximum([bracket[0] - low, high - bracket[1]], 0)
    excess = np.maximum(sides**2 - NORMAL_QUANTILE**2 * variance, 0)
    return Term(estimate, variance, math.inf, excess, bracket, bounds)
