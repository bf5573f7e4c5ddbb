"""The figures that a record of `estimate` or `answers` has, each as one term of a corpus mean."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.grading.metrics import RANGES
from cpsbs_jax.records.kinds import Answers, Chance, Estimate, Figure

CORRECT, MAJORITY_CORRECT, POOLED_WER = "correct", "majority_correct", "pooled_wer"
_NEVER_NEGATIVE = ("entropy", "length", "kl", "probability", "wer", POOLED_WER)


class Name(NamedTuple):
    """What a figure is an estimate of, and how it was made."""

    method: str
    estimator: str
    metric: str
    unbiased: bool


def range_of(metric: str, record: object = None) -> Range | None:
    """What a metric's values lie within, by its name or as one of its records says."""
    if isinstance(record, Estimate) and record.metric_range:
        return record.metric_range[0], record.metric_range[1]
    is_chance = metric in (CORRECT, MAJORITY_CORRECT) or metric.startswith(("pass@", "maj@"))
    return (0.0, 1.0) if is_chance else RANGES.get(metric)


def limits_of(record: Estimate) -> Range:
    """What no interval for its metric may pass. Either end may be infinite."""
    least = 0.0 if record.metric in _NEVER_NEGATIVE else -math.inf
    return range_of(record.metric, record) or (least, math.inf)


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
        unbiased = _field_of(metric) not in record.biased
        doubts = chance.get("variance"), chance.get("interval")
        term = _term(chance["estimate"], *doubts, chance.get("bounds"), chance.get("bracket"))
        yield Name("answers", "ht", metric, unbiased), term._replace(bias=chance.get("bias", 0.0))
    if record.correct is not None:
        name = Name("answers", "ht", MAJORITY_CORRECT, "majority" not in record.biased)
        yield name, _of_likeliest(record, record.correct)


def _field_of(metric: str) -> str:
    """The field of `Answers` whose bias a chance shares. With one try, it is `correct` itself."""
    if metric in (CORRECT, "pass@1", "maj@1"):
        return CORRECT
    return "pass_at" if metric.startswith("pass@") else "majority_at"


def _of_estimate(record: Estimate) -> Term:
    freedom, known = (
        max(len(record.values) - 1, 1),
        (record.interval, record.bounds, record.bracket),
    )
    if record.variance is None:  # the error is that of independent repeats
        variance = np.array(record.std_error, float) ** 2 + np.zeros(np.shape(record.estimate))
        if record.interval is None and "no_spread" not in record.warnings:
            variance += np.nan
        term = _term(record.estimate, variance, *known, freedom)
        return term._replace(by_run=np.array(record.values, float) if freedom > 1 else None)
    term = _term(record.estimate, record.variance, *known, math.inf if record.unbiased else freedom)
    return term._replace(bias=np.array(record.bias or 0.0))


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
    estimate: Figure,
    variance: Figure,
    interval: Figure,
    bounds: Figure,
    bracket: Figure,
    freedom: float = math.inf,
) -> Term:
    estimate, variance = np.array(estimate, float), np.array(variance, float)
    bracket = np.array([estimate, estimate] if bracket is None else bracket, float)
    low, high = bracket if interval is None else np.array(interval, float)
    sides = np.maximum([bracket[0] - low, high - bracket[1]], 0)
    excess = np.fmax(sides**2 - special.stdtrit(min(freedom, 1e9), 0.975) ** 2 * variance, 0)
    return Term(estimate, variance, freedom, excess, bracket, bounds)
