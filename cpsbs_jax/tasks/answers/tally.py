"""From one example's outputs to its distribution over answers."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import special

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.estimators.intervals import constrained, evidence, repeats
from cpsbs_jax.estimators.intervals.evidence import Evidence, Finding
from cpsbs_jax.estimators.intervals.pass_at_k import PassAtK, pass_at_k
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.grading.answers import ANSWER_METRICS
from cpsbs_jax.grading.graders import Graders
from cpsbs_jax.grading.metrics import REFERENCE_METRICS, metric_name
from cpsbs_jax.records.kinds import Answer, Answers, Chance, as_figure
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.answers.voting import majority_chance
from cpsbs_jax.types import ErrorBars

MOST_LISTED = 1000  # answers, and samples, in one record
_ANSWERS_AT_ONCE = 64
_CHANCE = 0.0, 1.0
# Unbiased weights make a field unbiased only if it is linear in them.
_LINEAR = ["answers", "correct", "no_answer_mass", "unfinished_mass"]
_NOT_LINEAR = ["majority", "entropy", "pass_at"]


class Tally:
    def __init__(self, options: AnswersOptions, examples: Sequence[Example] = ()):
        metric, self._options, self._name = options.metric, options, metric_name(options.metric)
        if metric in REFERENCE_METRICS and metric not in ("exact_match", "contains"):
            raise ValueError(f"answers needs a metric that is 0 or 1; for {metric}, use estimate")
        self.graders = Graders({self._name: metric}, options, examples)

    def record(self, example: Example, outputs: Outputs | None) -> Answers:
        """`outputs` is None for a blank line."""
        record = Answers(example.line, example.text, [], id=example.id, group=example.group)
        if outputs is None:
            return record
        record = dataclasses.replace(record, references=example.golds)
        if not outputs.valid.any():
            return dataclasses.replace(record, warnings=["no_survivor"])
        runs, valid, weight = outputs.evidence, outputs.valid, _shares(outputs.evidence)
        of_slot = self._answers_by_slot(example, outputs, weight[valid])
        mass = _totals(of_slot, weight[valid])
        no_answer = mass.pop(None, 0.0)
        shares = np.array([*mass.values(), no_answer]) / weight.sum()
        texts = _totals(outputs.texts, weight[valid]).most_common(MOST_LISTED)
        warnings = {"one_repeat": _find(outputs, outputs.cut * 1.0).bar.std_error is None}
        warnings |= {"hidden_tokens": bool(outputs.hides_tokens.any()), "no_answer": not mass}
        warnings["unusable_weights"] = outputs.error_bars is ErrorBars.ONLY_BOUNDS
        warnings["dead_end"] = bool(outputs.lost_mass.any())
        record = dataclasses.replace(
            record,
            answers=_listed_answers(mass, of_slot, outputs),
            majority=mass.most_common(1)[0][0] if mass else None,
            entropy=float(special.entr(shares).sum()),
            no_answer_mass=no_answer,
            unfinished_mass=float(weight[outputs.cut].sum()),
            unseen_mass=runs.unseen_mass,
            unfinished=int(outputs.cut.sum()),
            lost_mass=float(outputs.lost_mass.mean()) or None,
            biased=self._biased(outputs, len(mass)),
            samples=[{"text": text, "weight": share} for text, share in texts],
            warnings=[code for code, applies in warnings.items() if applies],
        )
        return self._judged(record, example, outputs, of_slot) if self.judges(example) else record

    def judges(self, example: Example) -> bool:
        """Whether its outputs can be called right or wrong."""
        has_judge = example.references is not None or self._options.metric not in ANSWER_METRICS
        return has_judge and self.graders.can_grade(self._name, example)

    def _answers_by_slot(
        self, example: Example, outputs: Outputs, weights: np.ndarray
    ) -> list[str | None]:
        """Of each valid slot. Answers that mean the same go by the name of the likeliest."""
        reader = self.graders.reader
        of_text = {text: reader.answer(text, example) for text in set(outputs.texts)}
        pairs = zip(outputs.texts, outputs.counts_as_wrong[outputs.valid], strict=True)
        answers = [None if is_wrong else of_text[text] for text, is_wrong in pairs]
        ranked = (own for own, _ in _totals(answers, weights).most_common() if own is not None)
        groups = reader.grouped(ranked)
        return [None if own is None else groups[own] for own in answers]

    def _judged(
        self, record: Answers, example: Example, outputs: Outputs, of_slot: list[str | None]
    ) -> Answers:
        complaint = f"line {example.line}: {self._name} must give 0 or 1 for answers"
        is_right = self.graders.functions[self._name]
        right = outputs.values(lambda texts: is_right(texts, example), complaint)
        if right.ndim != 2 or not np.isin(right, _CHANCE).all():
            raise ValueError(complaint)
        right[outputs.counts_as_wrong] = 0
        right_mass = _totals(of_slot, (_shares(outputs.evidence) * right)[outputs.valid])
        for entry in record.answers:
            entry["correct"] = right_mass[entry["answer"]] > entry["probability"] / 2
        correct, timed_out = (
            _chance(_doubting(outputs, right)),
            self.graders.timed_out(self._name, example),
        )
        tries, votes = listed(self._options.pass_at), listed(self._options.majority_at)
        return dataclasses.replace(
            record,
            metric=self._name,
            correct=correct,
            pass_at={str(k): _passing(k, correct, outputs, right) for k in tries},
            majority_at={str(k): majority_chance(k, record.answers, correct) for k in votes},
            timed_out=timed_out,
            warnings=[*record.warnings, "metric_timeout"] if timed_out else record.warnings,
        )

    def _biased(self, outputs: Outputs, answers: int) -> list[str]:
        """The names of the biased fields, for a line with so many distinct answers."""
        runs, votes = outputs.evidence, ["majority_at"] if self._options.majority_at else []
        is_mended = outputs.error_bars is ErrorBars.ONLY_BOUNDS
        is_skewed = is_mended or "dropped_mass" in outputs.beams.report
        if runs.is_exact and not is_skewed:
            return votes if answers > MOST_LISTED else []  # only listed answers vote
        is_ratio = runs.constrained
        return (_LINEAR if is_skewed or is_ratio else []) + _NOT_LINEAR + votes


def _find(outputs: Outputs, indicators: np.ndarray) -> Finding:
    """From indicators [R, K, ...] to their probabilities."""
    runs = outputs.evidence
    if runs.constrained:
        return constrained.given_constraint(runs, indicators, _CHANCE)
    if outputs.error_bars is ErrorBars.ONLY_BOUNDS:
        return evidence.from_bounds(runs, indicators, _CHANCE)
    if draws := evidence.draws_of(runs, outputs.error_bars):
        return evidence.from_single_runs(runs, indicators, _CHANCE, draws=draws)
    return repeats.from_repeats(runs, indicators, _CHANCE)


def _doubting(outputs: Outputs, indicators: np.ndarray) -> Finding:
    found = evidence.with_doubt(
        lambda own: _find(outputs, own), indicators, outputs.in_doubt, _CHANCE
    )
    return evidence.with_lost_mass(found, outputs.evidence, outputs.lost_mass, _CHANCE)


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


def _listed_answers(mass: Counter, of_slot: list, outputs: Outputs) -> list[Answer]:
    ranked = [answer for answer, _ in mass.most_common(MOST_LISTED)]
    place, index = {answer: i for i, answer in enumerate(ranked)}, np.full(outputs.valid.shape, -1)
    index[outputs.valid] = [place.get(answer, -1) for answer in of_slot]
    intervals: list = []
    for start in range(0, len(ranked), _ANSWERS_AT_ONCE):
        columns = np.arange(start, min(start + _ANSWERS_AT_ONCE, len(ranked)))
        found = _doubting(outputs, (index[..., None] == columns) * 1.0).bar.interval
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
    chance: Chance = {
        "estimate": as_figure(estimate),
        "interval": as_figure(interval),
        "variance": as_figure(variance),
        "bounds": as_figure(finding.bounds),
    }
    if finding.bracket is not None:
        chance["bracket"] = as_figure(finding.bracket)
    if finding.bias is not None:
        chance["bias"] = as_figure(finding.bias)
    return chance


def _passing(k: int, correct: Chance, outputs: Outputs, right: np.ndarray) -> Chance:
    if k == 1:
        return correct

    def at_least_once(chances: list[float]) -> list[float]:
        return (1 - (1 - np.clip(chances, 0, 1)) ** k).tolist()

    runs = outputs.evidence
    peak = runs.log_weight.max()
    draws = None if runs.constrained else evidence.draws_of(runs, outputs.error_bars)
    draws = draws or Draws.of(runs.log_prob - peak, runs.log_weight - peak)
    if runs.is_whole:
        draws = draws._replace(unseen=np.zeros_like(draws.unseen))
    found: PassAtK = pass_at_k(k, draws, right)
    bracket, more = [found.plug_in, found.hopeful], {}
    if "bracket" in correct:
        low, high = at_least_once(correct["bracket"])
        bracket = [min(low, found.plug_in), max(high, found.hopeful)]
    if "bias" in correct:  # it moves pass@k as it moves the chance
        plain, mended = at_least_once([correct["estimate"], correct["estimate"] - correct["bias"]])
        more = {"bias": plain - mended}
    interval = correct["interval"] and at_least_once(correct["interval"])
    return {
        **more,  # type: ignore[typeddict-item]
        "estimate": found.estimate,
        "interval": interval
        and [min(interval[0], found.estimate), max(interval[1], found.estimate)],
        "variance": None if correct["variance"] is None else found.variance,
        "bounds": at_least_once(correct["bounds"]),
        "bracket": bracket,
    }
