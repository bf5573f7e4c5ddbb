"""A run's result in a plain sentence or two."""

import math
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.records import gap_words, words
from cpsbs_jax.records.by_input import (
    AnyRecord,
    OfInput,
    RunNotes,
    by_input,
    comparisons_in,
    is_skipped,
    is_unfinished,
)
from cpsbs_jax.records.kinds import (
    Answers,
    Decision,
    Estimate,
    Gap,
    Rescored,
    Sample,
    Score,
)
from cpsbs_jax.records.notices import cut_count
from cpsbs_jax.records.terms import MAJORITY_CORRECT, range_of
from cpsbs_jax.records.words import ELSEWHERE, HERE, counted, number, percent, span, subject

TO_FINISH = "give the same command or call again to finish it"
_LAST_DIGIT = 1e-3  # as a part of a figure, which is shown to about three digits


def headline(records: Sequence[AnyRecord], means: Sequence[Estimate], notes: RunNotes) -> str:
    inputs = by_input(records)
    if is_unfinished(notes):
        return (
            f"This run is unfinished: it has records for only {counted(len(inputs), 'input')}, so "
            f"there is no figure over all of them. {TO_FINISH.capitalize()}."
        )
    if not records:
        return "There are no records."
    if comparisons := comparisons_in(records, notes):
        return gap_words.headline(comparisons)
    used = [of_input for of_input in inputs if not is_skipped(of_input)]
    if means and means[0].method != "mbr":
        return of_mean(means[0])
    if not used:
        return "No input has a result."
    # The corpus score of chosen outputs does not know what was cut.
    opening = _estimated(means[0]) if means else _without_means(used)
    every = [record for of_input in used for record in of_input]
    cut = float(np.mean([cut_share(of_input) for of_input in used]))
    if cut:
        return f"{opening}{_but_cut(cut) if cut >= _LAST_DIGIT else ''}."
    return f"{opening}{_but_some_cut(sum(map(cut_count, every)))}."


def _without_means(inputs: list[list[OfInput]]) -> str:
    records = [record for of_input in inputs for record in of_input]
    over = f"Over {counted(len(inputs), 'input')}"
    if samples := [record for record in records if isinstance(record, Sample)]:
        drawn = [sample for sample in samples if sample.hypotheses]
        count = np.mean([len(sample.hypotheses) for sample in drawn] or [0])
        mass = percent(float(np.mean([found_mass(sample) for sample in drawn] or [0])))
        sets = f"{over}, a set has on average" if len(samples) > 1 else "The set has"
        return (
            f"{sets} {count:.3g} outputs, which have {mass} of the model's probability between them"
        )
    if answers := [record.answers for record in records if isinstance(record, Answers)]:
        chance = _mean([listed[0]["probability"] for listed in answers if listed])
        return f"{over}, the likeliest answer has a probability of {chance} on average"
    if log_probs := [record.log_prob for record in records if isinstance(record, Score)]:
        return f"{over}, the given output has a log p of {_mean(log_probs)} on average"
    if utilities := [record.expected_utility for record in records if isinstance(record, Decision)]:
        return f"{over}, the chosen output has an expected utility of {_mean(utilities)} on average"
    if scores := [record.score for record in records if isinstance(record, Rescored)]:
        return f"{over}, the best output has a score of {_mean(scores)} on average"
    if any(isinstance(record, Gap) for record in records):
        return "These gaps came without the notes of their run, which have the verdict"
    return "No input has an estimate"


def found_mass(sample: Sample) -> float:
    """The probability of a run's distinct outputs, or the least that it can be."""
    lows = {tuple(h.tokens): h.least_log_prob or h.log_prob for h in sample.hypotheses}
    return min(sum(map(math.exp, lows.values())), 1.0)


def cut_share(of_input: Sequence[OfInput]) -> float:
    """The share of one input's outputs that the length limit cut, by their weights; 0 if unsaid."""
    drawn = [h for record in of_input for h in getattr(record, "hypotheses", ())]
    if not drawn:
        return getattr(of_input[0], "unfinished_mass", None) or 0.0
    log_weights = np.array([h.log_prob if h.log_weight is None else h.log_weight for h in drawn])
    weights = np.exp(log_weights - log_weights.max())
    return float(np.average([not h.finished for h in drawn], weights=weights))


def of_mean(mean: Estimate) -> str:
    cut = _but_some_cut(mean.unfinished)
    if mean.unfinished_mass:
        cut = _but_cut(mean.unfinished_mass) if _could_change(mean) else ""
    return f"{_estimated(mean)}{cut}.{' It is a biased estimate.' * (not mean.unbiased)}"


def _estimated(mean: Estimate) -> str:
    name = words.metric_name(mean.metric, mean.method == "mbr")
    opening = f"{subject(name)} is {number(mean.estimate)}"
    both = ((HERE, mean.interval), (ELSEWHERE, mean.interval_over_inputs))
    intervals = {where: interval for where, interval in both if interval}
    if not intervals:
        return opening
    if all(span(interval) == words.UNBOUNDED for interval in intervals.values()):
        return f"{opening}, with no interval, as unknown values could move it either way"
    spans = ", and ".join(f"{span(interval)} {where}" for where, interval in intervals.items())
    if all(end is not None for interval in intervals.values() for end in interval):
        return f"{opening}, with a 95% interval of {spans}"
    return f"{opening}, and with 95% confidence it is {spans}"


def _could_change(mean: Estimate) -> bool:
    """Whether other values for the cut outputs could show in the figure's digits."""
    within = range_of(mean.metric, mean)
    if within is None or not all(map(words.is_known, within)):
        return True
    reach = (mean.unfinished_mass or 0) * (within[1] - within[0])
    return not reach < _LAST_DIGIT * np.abs(np.array(mean.estimate, float)).min()


def _but_cut(share: float) -> str:
    return f", but the length limit cut {percent(share)} of the outputs"


def _but_some_cut(count: int) -> str:
    """For records that have a count and no share."""
    return f", but the length limit cut {counted(count, 'output')}" if count else ""


def unsettled(means: Sequence[Estimate]) -> list[str]:
    """A sentence for each figure whose interval is wide for want of budget."""
    sentences = []
    for mean in means:
        if not mean.unsettled or mean.group is not None:
            continue
        inputs = counted(mean.unsettled, "input")
        if mean.metric == MAJORITY_CORRECT:
            cause = f"The likeliest answer is not settled on {inputs}"
        else:
            cause = f"{mean.metric} is not settled on {inputs}, as it reaches far past the samples"
        sentences.append(f"{cause}. That widens the interval, and more budget settles it.")
    return sentences


def _mean(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return number(np.mean(known) if known else None)
