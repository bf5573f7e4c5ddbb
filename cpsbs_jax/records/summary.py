"""A run's result in a plain sentence or two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpsbs_jax.records import words
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Sample, Score
from cpsbs_jax.records.words import ELSEWHERE, HERE, counted, number, span

_WITHIN_NOISE = "That is within the noise."


def headline(records: Sequence[Any], means: Sequence[Estimate]) -> str:
    if not records:
        return "There are no records."
    first, inputs = records[0], len({getattr(record, "line", None) for record in records})
    if isinstance(first, Comparison):
        return verdict(first)
    if isinstance(first, Estimate) and first.line is None:  # they are means already
        return of_mean(first)
    if means:
        return of_mean(means[0])
    over = f"Over {counted(inputs, 'input')}"
    if isinstance(first, Sample):
        count = np.mean([len(own.hypotheses) for own in records if own.hypotheses] or [0])
        mass = np.mean([found_mass(own) for own in records if own.hypotheses] or [0])
        found = f"{count:.3g} outputs, which have {_percent(float(mass))}"
        sets = f"{over}, a set has on average" if len(records) > 1 else "The set has"
        return f"{sets} {found} of the model's probability between them."
    if isinstance(first, Answers):
        tops = [own.answers[0]["probability"] for own in records if own.answers]
        return f"{over}, the likeliest answer has a probability of {_mean(tops)} on average."
    if isinstance(first, Score):
        log_prob = _mean([own.log_prob for own in records])
        return f"{over}, the given output has a log p of {log_prob} on average."
    if isinstance(first, Decision):
        utility = _mean([own.expected_utility for own in records])
        return f"{over}, the chosen output has an expected utility of {utility} on average."
    if isinstance(first, Estimate):
        return "No input has an estimate."
    return f"{over}, the best output has a score of {_mean([r.score for r in records])} on average."


def found_mass(sample: Sample) -> float:
    """The probability of a run's distinct outputs, or the least that it can be."""
    lows = {tuple(h.tokens): h.least_log_prob or h.log_prob for h in sample.hypotheses}
    return min(sum(map(math.exp, lows.values())), 1.0)


def of_mean(mean: Estimate) -> str:
    name = words.metric_name(mean.metric, mean.method == "mbr")
    sentence = f"{_subject(name)} is {number(mean.estimate)}"
    spans = ((HERE, mean.interval), (ELSEWHERE, mean.interval_over_inputs))
    known = [f"{span(interval)} {where}" for where, interval in spans if interval]
    intervals = f", with a 95% interval of {', and '.join(known)}" if known else ""
    return f"{sentence}{intervals}.{' It is a biased estimate.' * (not mean.unbiased)}"


def verdict(found: Comparison) -> str:
    """Which run is ahead, by how much, and whether that is more than noise."""
    a, b = found.names or ("a", "b")
    name = words.metric_name(found.metric, found.of_choices or False)
    if isinstance(found.difference, list):
        return f"{_subject(name)} is {number(found.a)} for {a}, and {number(found.b)} for {b}."
    if not found.difference:
        return f"{a} and {b} have the same {name}: {number(found.a)}."
    if noise(found) == _WITHIN_NOISE:
        return (
            f"Neither run is clearly ahead. {_subject(name)} is {number(found.a)} for {a} and "
            f"{number(found.b)} for {b}, and the gap of {number(abs(found.difference))} is within "
            "the noise."
        )
    sign = words.better_sign(found.metric)
    runs = [(a, found.a), (b, found.b)][:: 1 if found.difference * (sign or 1) > 0 else -1]
    (ahead, own), (behind, other) = runs
    return (
        f"{ahead} scores {'better' if sign else 'higher'} than {behind} by "
        f"{number(abs(found.difference))}: its {name} is {number(own)}, against {number(other)}. "
        f"{noise(found)}"
    )


def noise(found: Comparison) -> str:
    def is_clear(interval: list | None) -> bool:
        return interval is not None and None not in interval and np.prod(interval) > 0

    if isinstance(found.difference, list):
        return ""
    if found.interval is None and found.interval_over_inputs is None:
        return "There is no interval, so it is not known whether that is more than noise."
    if is_clear(found.interval_over_inputs):
        return "That is more than noise, and should hold on other inputs like these."
    if is_clear(found.interval):
        return f"That is more than noise {HERE}, but {ELSEWHERE} it could go either way."
    return _WITHIN_NOISE


def _subject(name: str) -> str:
    return name if "@" in name else f"The {name}"


def _mean(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return number(np.mean(known) if known else None)


def _percent(share: float) -> str:
    """Rounded down, so that only all of it is 100%."""
    return f"{math.floor(1000 * share + 1e-3) / 10:g}%" if share >= 0.001 else "less than 0.1%"
