"""The figures that a record of `estimate` or `answers` has, each as one term of a corpus mean."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.single_run import ENOUGH_RUNS
from cpsbs_jax.grading.metrics import RANGES
from cpsbs_jax.grading.of_options import ACC_NORM
from cpsbs_jax.records.kinds import (
    Answers,
    Chance,
    Estimate,
    Figure,
    Gap,
    StoredTerm,
    allowed_by_draws,
    as_figure,
    ends_of,
)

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
    if isinstance(record, Estimate | Gap) and record.metric_range:
        return record.metric_range[0], record.metric_range[1]
    is_chance = metric in (CORRECT, MAJORITY_CORRECT) or metric.startswith(("pass@", "maj@"))
    return (0.0, 1.0) if is_chance else RANGES.get(metric)


def limits_of(record: Estimate) -> Range:
    """What no interval for its metric may pass. Either end may be infinite."""
    return range_of(record.metric, record) or least_and_most(record.metric)


def least_and_most(metric: str) -> Range:
    """For a metric with no known range."""
    return 0.0 if metric in _NEVER_NEGATIVE else -math.inf, math.inf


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
        yield Name("answers", "ht", metric, unbiased), _term(chance)
    if record.correct is not None:
        name = Name("answers", "ht", MAJORITY_CORRECT, "majority" not in record.biased)
        yield name, _of_likeliest(record, record.correct)
    if record.acc_norm is not None:
        exact = _term({"estimate": record.acc_norm, "variance": 0})
        yield Name("answers", "ht", ACC_NORM, True), exact


def _field_of(metric: str) -> str:
    """The field of `Answers` whose bias a chance shares. With one try, it is `correct` itself."""
    if metric in (CORRECT, "pass@1", "maj@1"):
        return CORRECT
    return "pass_at" if metric.startswith("pass@") else "majority_at"


def is_unknown(record: Estimate | Answers) -> bool:
    """Whether its line counts in a mean, although nothing is known of its figure."""
    has_figure = record.correct if isinstance(record, Answers) else record.estimate
    causes = "no_survivor", "no_texts", "no_score", "metric_timeout"
    return has_figure is None and any(cause in record.warnings for cause in causes)


def stored(term: Term) -> StoredTerm:
    """A term as a record holds it."""
    fields: StoredTerm = {
        "estimate": as_figure(term.estimate),
        "variance": as_figure(term.variance),
        "excess": as_figure(term.excess),
    }
    if math.isfinite(term.freedom):
        fields["freedom"] = float(term.freedom)
    if (term.bracket != term.estimate).any():
        fields["bracket"] = as_figure(term.bracket)
    if term.bounds is not None:
        fields["bounds"] = as_figure(term.bounds)
    if term.weight != 1:
        fields["weight"] = float(term.weight)
    if np.any(term.bias):
        fields["bias"] = as_figure(term.bias)
    return fields


def restored(fields: StoredTerm) -> Term:
    """The term that was `stored`."""
    estimate, excess = np.array(fields["estimate"], float), np.array(fields["excess"], float)
    return Term(
        estimate,
        np.array(fields["variance"], float),
        fields.get("freedom", math.inf),
        np.where(np.isnan(excess), np.inf, excess),
        ends_of(fields.get("bracket") or [estimate, estimate]),
        ends_of(fields["bounds"]) if "bounds" in fields else None,
        fields.get("weight", 1.0),
        np.array(fields.get("bias", 0.0)),
    )


def _of_estimate(record: Estimate) -> Term:
    is_from_repeats, runs = record.variance is None, len(record.values)
    variance = record.variance
    if is_from_repeats:
        variance = np.array(record.std_error, float) ** 2 + np.zeros(np.shape(record.estimate))
        if record.interval is None and "no_spread" not in record.warnings:
            variance += np.nan
    names = "estimate", "interval", "interval_of_draws", "bounds", "bracket"
    figures = {name: getattr(record, name) for name in names}
    figures |= {"variance": variance, "bias": record.bias}
    if is_from_repeats or record.bias is not None:
        figures["runs"] = runs
    has_spread = runs > 2 if is_from_repeats else runs >= ENOUGH_RUNS and record.bias is None
    return _term(figures)._replace(by_run=np.array(record.values, float) if has_spread else None)


def _of_likeliest(record: Answers, correct: Chance) -> Term:
    """Whether the likeliest answer is right. That is in doubt while the other side could lead."""
    if not record.answers:
        return _term({"estimate": 0, "variance": 0})
    top, *others = record.answers
    is_right = top.get("correct", False)
    least, most = allowed_by_draws(correct) or (0, 1)
    rivals = [answer for answer in others if answer.get("correct") != is_right]
    # An answer that was not found could hold what is left of the other side's chance.
    other_side = 1 - least - record.no_answer_mass if is_right else most
    unfound = other_side - sum(rival["probability"] for rival in rivals)
    strongest = max([unfound, *((rival["interval"] or (0, 1))[1] for rival in rivals)])
    is_sure = (top["interval"] or (0, 1))[0] > strongest
    return _term({"estimate": is_right, "variance": 0, "bracket": None if is_sure else [0, 1]})


def _term(figures: Mapping[str, Figure]) -> Term:
    """From the fields of a `Chance`."""
    estimate, variance = (np.array(figures.get(name), float) for name in ("estimate", "variance"))
    bracket = ends_of(figures.get("bracket") or [estimate, estimate])
    interval = allowed_by_draws(figures) or bracket
    low, high = np.array(interval, float)
    with np.errstate(invalid="ignore"):  # an open side has no excess
        sides = np.maximum([bracket[0] - low, high - bracket[1]], 0)
    freedom = max(figures.get("runs", math.inf) - 1, 1)
    student = scipy.special.stdtrit(min(freedom, 1e9), 0.975)
    excess = np.fmax(sides**2 - student**2 * variance, 0)
    bounds = ends_of(figures["bounds"]) if figures.get("bounds") else None
    bias = np.array(figures.get("bias") or 0.0)
    return Term(estimate, variance, freedom, excess, bracket, bounds, bias=bias)
