"""From one line's outputs to its distribution over answers."""

import dataclasses
from collections import Counter
from collections.abc import Callable

import numpy as np
from scipy import special

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.estimators.intervals import evidence
from cpsbs_jax.estimators.intervals.evidence import Evidence, Finding
from cpsbs_jax.estimators.intervals.pass_at_k import pass_at_k
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.estimators.weighted import weights_are_unusable
from cpsbs_jax.grading.answers import AnswerReader
from cpsbs_jax.grading.metrics import metric_name, text_metric
from cpsbs_jax.records.corpus import bar_warnings
from cpsbs_jax.records.kinds import Answer, Answers, Chance, as_figure
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.text.scripts import is_decomposed
from cpsbs_jax.types import ErrorBars

MOST_LISTED = 1000  # answers, and samples, in one record
_ANSWERS_AT_ONCE = 64
_CHANCE = 0.0, 1.0
_UNBIASED_IF_FREE = ("answers", "correct", "no_answer_mass", "unfinished_mass")


class Tally:
    def __init__(self, options: AnswersOptions):
        metric = options.metric
        if metric in ("f1", "bleu", "chrf", "wer"):
            raise ValueError(f"answers needs a metric that is 0 or 1; for {metric}, use estimate")
        self._reader, self._options = AnswerReader(options.extract, options.normalize), options
        self._name, self._is_right = metric_name(metric), text_metric(metric, "13a", self._reader)

    def record(self, example: Example, outputs: Outputs | None) -> Answers:
        """`outputs` is None for a blank line."""
        blank = Answers(example.line, example.text, [], id=example.id)
        if outputs is None:
            return blank
        runs, valid = outputs.evidence, outputs.valid
        references = None if example.references is None else example.golds
        if not valid.any():
            return dataclasses.replace(blank, warnings=["no_survivor"], references=example.golds)
        find, weight = _finder(runs, outputs.error_bars), _shares(runs)
        answer_of = {text: self._reader.answer(text) for text in set(outputs.texts)}
        of_slot = [answer_of[text] for text in outputs.texts]
        mass = _totals(of_slot, weight[valid])
        no_answer = mass.pop(None, 0.0)
        answers = _answers(mass, of_slot, valid, find)
        correct, passing = None, {}
        if references is not None:
            right = self._right(example, outputs)
            correct = _chance(find(right))
            passing = {
                str(k): _passing(k, correct, outputs, right) for k in listed(self._options.pass_at)
            }
            right_mass = _totals(of_slot, (weight * right)[valid])
            for entry in answers:
                entry["correct"] = right_mass[entry["answer"]] > entry["probability"] / 2
        cut = valid & ~np.asarray(outputs.beams.finished)
        shares = np.array([*mass.values(), no_answer]) / weight.sum()
        texts = _totals(outputs.texts, weight[valid]).most_common(MOST_LISTED)
        skewed = runs.constrained or "dropped_mass" in outputs.beams.report
        warnings = bar_warnings(find(cut * 1.0).bar) | {"no_spread": False}
        warnings |= self._text_warnings(references, outputs) | {"no_answer": not answers}
        if not runs.constrained:
            warnings["unusable_weights"] = weights_are_unusable(runs.log_weight)
        return dataclasses.replace(
            blank,
            answers=answers,
            majority=answers[0]["answer"] if answers else None,
            entropy=float(special.entr(shares).sum()),
            no_answer_mass=no_answer,
            unfinished_mass=float(weight[cut].sum()),
            unseen_mass=float(max(1 - runs.found.sum(), 0)) if runs.log_total < np.inf else None,
            unfinished=int(cut.sum()),
            biased=[*_UNBIASED_IF_FREE * skewed, "majority", "entropy", "pass_at"],
            samples=[{"text": text, "weight": share} for text, share in texts],
            warnings=[code for code, applies in warnings.items() if applies],
            references=example.golds,
            correct=correct,
            pass_at=passing,
        )

    def _right(self, example: Example, outputs: Outputs) -> np.ndarray:
        complaint = f"line {example.line}: {self._name} must give 0 or 1 for answers"
        right = outputs.values(lambda texts: self._is_right(texts, example), complaint)
        if right.ndim != 2 or not np.isin(right, _CHANCE).all():
            raise ValueError(complaint)
        return right

    def _text_warnings(self, references: list[str] | None, outputs: Outputs) -> dict[str, bool]:
        return {
            "blank_reference": references == [],
            "decomposed_reference": is_decomposed(references or ()),
            "empty_gold": not all(map(self._reader.normal, references or ())),
            "hidden_tokens": bool(outputs.hides_tokens.any()),
        }


def _finder(runs: Evidence, offered: ErrorBars) -> Callable[[np.ndarray], Finding]:
    """From indicators [R, K, ...] to their probabilities."""
    if runs.constrained:
        return lambda values: evidence.given_constraint(runs, values, _CHANCE)
    if draws := evidence.draws_of(runs, offered):
        return lambda values: evidence.from_single_runs(runs, values, _CHANCE, draws=draws)
    return lambda values: evidence.from_repeats(runs, values, _CHANCE)


def _shares(runs: Evidence) -> np.ndarray:
    """What each slot [R, K] adds to a probability."""
    if runs.constrained:
        return special.softmax(runs.log_weight)
    return np.exp(runs.log_weight) / len(runs.log_weight)


def _totals(keys: list, weights: np.ndarray) -> Counter:
    totals: Counter = Counter()
    for key, weight in zip(keys, weights.tolist(), strict=True):
        totals[key] += weight
    return totals


def _answers(
    mass: Counter, of_slot: list, valid: np.ndarray, find: Callable[[np.ndarray], Finding]
) -> list[Answer]:
    ranked = [answer for answer, _ in mass.most_common(MOST_LISTED)]
    place, index = {answer: i for i, answer in enumerate(ranked)}, np.full(valid.shape, -1)
    index[valid] = [place.get(answer, -1) for answer in of_slot]
    intervals: list = []
    for start in range(0, len(ranked), _ANSWERS_AT_ONCE):
        columns = np.arange(start, min(start + _ANSWERS_AT_ONCE, len(ranked)))
        found = find((index[..., None] == columns) * 1.0).bar.interval
        intervals += [None] * len(columns) if found is None else as_figure(np.transpose(found))
    return [
        {
            "answer": answer,
            "probability": mass[answer],
            "interval": own if own and None not in own else None,
        }
        for answer, own in zip(ranked, intervals, strict=True)
    ]


def _chance(finding: Finding) -> Chance:
    estimate, error, interval = finding.bar
    variance = error**2 if finding.variance is None and error is not None else finding.variance
    return {
        "estimate": as_figure(estimate),
        "interval": as_figure(interval),
        "variance": as_figure(variance),
        "bounds": as_figure(finding.bounds),
    }


def _passing(k: int, correct: Chance, outputs: Outputs, right: np.ndarray) -> Chance:
    if k == 1:
        return correct

    def at_least_once(chances: list[float]) -> list[float]:
        return (1 - (1 - np.clip(chances, 0, 1)) ** k).tolist()

    runs = outputs.evidence
    peak = runs.log_weight.max()
    draws = None if runs.constrained else evidence.draws_of(runs, outputs.error_bars)
    found = pass_at_k(k, draws or Draws.of(runs.log_prob - peak, runs.log_weight - peak), right)
    interval = correct["interval"] and at_least_once(correct["interval"])
    return {
        "estimate": found.estimate,
        "interval": interval
        and [min(interval[0], found.estimate), max(interval[1], found.estimate)],
        "variance": None if correct["variance"] is None else found.variance,
        "bounds": at_least_once(correct["bounds"]),
        "bracket": [found.plug_in, found.hopeful],
    }
