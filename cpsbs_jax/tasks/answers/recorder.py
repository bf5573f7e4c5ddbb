"""From one example's graded runs to its distribution over answers.

An answer's probability is the mean of a metric, which is 1 for the outputs that give that answer.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import scipy

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example
from cpsbs_jax.estimators.intervals.finding import Finding
from cpsbs_jax.estimators.intervals.mean import Values, estimate_mean
from cpsbs_jax.grading.metrics import metric_name
from cpsbs_jax.grading.of_options import ACC_NORM, scores_texts
from cpsbs_jax.records.kinds import Answer, Answers, Sample, WeightedText, as_figure
from cpsbs_jax.tasks.answers.chances import as_chance, majority_chance, passing_chance
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.pipeline.metrics import Metrics, is_built_in
from cpsbs_jax.tasks.pipeline.recorder import Recorder
from cpsbs_jax.types import ErrorBars

Key = TypeVar("Key")
MOST_LISTED = 1000  # answers, and samples, in one record
_ANSWERS_AT_ONCE = 64
_CHANCE = 0.0, 1.0
# Unbiased weights make a field unbiased only if it is linear in them.
_LINEAR = ["answers", "correct", "no_answer_mass", "unfinished_mass"]
_NOT_LINEAR = ["majority", "entropy", "pass_at"]


class AnswersRecorder(Recorder[Answers]):
    command, kind, keeps_texts = "answers", Answers, True

    def __init__(self, options: AnswersOptions, examples: Sequence[Example], saved: Sample | None):
        (metric,) = listed(options.grading.metric)
        if is_built_in(metric) and metric not in ("exact_match", "contains"):
            raise ValueError(f"answers needs a metric that is 0 or 1; for {metric}, use estimate")
        self._tries, self._name = options.tries, metric_name(metric)
        grading = dataclasses.replace(options.grading, metric_range=_CHANCE)
        named = {self._name: metric} | ({ACC_NORM: ACC_NORM} if scores_texts(examples) else {})
        self.metrics = Metrics(named, grading, examples)
        self.metrics.complaint = "must give 0 or 1 for answers"

    def records(self, example: Example, graded: Mapping[str, Graded | None]) -> list[Answers]:
        (only,) = graded.values()
        record = Answers(
            example.line,
            example.text,
            [],
            id=example.id,
            group=example.group,
            cluster=example.cluster,
            prompt_sha256=example.prompt_sha256,
        )
        if only is None:
            return [record]
        record = dataclasses.replace(record, references=example.golds)
        if only.runs.valid.any():
            return [self._filled(record, example, only)]
        is_left_out = only.why_empty == ["no_texts"] and self._name not in only.values
        return [dataclasses.replace(record, warnings=[] if is_left_out else only.why_empty)]

    def _filled(self, record: Answers, example: Example, graded: Graded) -> Answers:
        assert graded.texts is not None
        runs = graded.runs
        texts, shares = graded.texts[runs.valid].tolist(), runs.shares[runs.valid]
        answers = self._answers(example, texts, graded.is_wrong[runs.valid], shares)
        mass = _totals(answers, shares)
        no_answer = mass.pop(None, 0.0)
        warnings = {
            "one_repeat": _probability(graded, graded.cut).bar.std_error is None,
            "hidden_tokens": graded.hides_tokens.any(),
            "no_answer": not mass,
            "unusable_weights": runs.error_bars is ErrorBars.ONLY_BOUNDS,
            "dead_end": runs.mean_lost_mass,
        }
        record = dataclasses.replace(
            record,
            answers=_listed_answers(mass, answers, graded),
            majority=mass.most_common(1)[0][0] if mass else None,
            entropy=float(
                scipy.special.entr(np.array([*mass.values(), no_answer]) / shares.sum()).sum()
            ),
            no_answer_mass=no_answer,
            unfinished_mass=graded.cut_mass,
            unseen_mass=runs.unseen_mass,
            unfinished=int(graded.cut.sum()),
            lost_mass=runs.mean_lost_mass or None,
            biased=self._biased(graded, len(mass)),
            samples=_listed_texts(texts, graded.cut[runs.valid].tolist(), shares),
            warnings=[code for code, applies in warnings.items() if applies],
        )
        is_judged = self._name in graded.values
        return self._judged(record, example, graded, answers) if is_judged else record

    def _answers(
        self, example: Example, texts: list[str], is_wrong: np.ndarray, shares: np.ndarray
    ) -> list[str | None]:
        """Of each text. Answers that mean the same go by the name of the likeliest."""
        reader = self.metrics.graders.reader
        of_text = {text: reader.answer(text, example) for text in set(texts)}
        answers = [None if wrong else of_text[t] for t, wrong in zip(texts, is_wrong, strict=True)]
        ranked = (answer for answer, _ in _totals(answers, shares).most_common())
        groups = reader.grouped(answer for answer in ranked if answer is not None)
        return [None if answer is None else groups[answer] for answer in answers]

    def _judged(
        self, record: Answers, example: Example, graded: Graded, answers: list[str | None]
    ) -> Answers:
        runs, values = graded.runs, graded.values[self._name]
        right = values.taken
        if right.ndim != 2 or not np.isin(right, _CHANCE).all():
            raise ValueError(f"line {example.line}: {self._name} {self.metrics.complaint}")
        right_mass = _totals(answers, (runs.shares * right)[runs.valid])
        for entry in record.answers:
            entry["correct"] = right_mass[entry["answer"]] > entry["probability"] / 2
        correct = as_chance(estimate_mean(runs, values))
        timed_out = self.metrics.graders.timed_out(self._name, example)
        tries, votes = listed(self._tries.pass_at), listed(self._tries.majority_at)
        per_character = graded.values.get(ACC_NORM)
        return dataclasses.replace(
            record,
            metric=self._name,
            acc_norm=None if per_character is None else float(per_character.taken.max()),
            correct=correct,
            pass_at={str(k): passing_chance(k, correct, runs, right) for k in tries},
            majority_at={str(k): majority_chance(k, record.answers, correct) for k in votes},
            timed_out=timed_out,
            warnings=[*record.warnings, "metric_timeout"] if timed_out else record.warnings,
        )

    def _biased(self, graded: Graded, answers: int) -> list[str]:
        """The names of the biased fields, for a line with so many distinct answers."""
        votes = ["majority_at"] if self._tries.majority_at else []
        if graded.runs.is_exact and not graded.is_skewed:
            return votes if answers > MOST_LISTED else []  # only listed answers vote
        is_ratio = graded.runs.constrained
        return (_LINEAR if graded.is_skewed or is_ratio else []) + _NOT_LINEAR + votes


def _probability(graded: Graded, events: np.ndarray) -> Finding:
    """Of each event [R, K, ...]. An output that is in doubt could have ended in any of them."""
    values = Values.known(events.astype(float), _CHANCE).doubting(graded.in_doubt, *_CHANCE)
    return estimate_mean(graded.runs, values)


def _totals(keys: Iterable[Key], shares: np.ndarray) -> Counter:
    totals: Counter = Counter()
    for key, share in zip(keys, shares.tolist(), strict=True):
        totals[key] += share
    return totals


def _listed_texts(texts: list[str], is_cut: list[bool], shares: np.ndarray) -> list[WeightedText]:
    """A text that was cut is another output than the same text finished."""
    likeliest = _totals(zip(texts, is_cut, strict=True), shares).most_common(MOST_LISTED)
    return [
        {"text": text, "weight": share, "cut": True} if cut else {"text": text, "weight": share}
        for (text, cut), share in likeliest
    ]


def _listed_answers(mass: Counter, answers: list[str | None], graded: Graded) -> list[Answer]:
    ranked = [answer for answer, _ in mass.most_common(MOST_LISTED)]
    place_of, valid = {answer: place for place, answer in enumerate(ranked)}, graded.runs.valid
    places = np.full(valid.shape, -1)
    places[valid] = [place_of.get(answer, -1) for answer in answers]
    intervals: list[list[float] | None] = []
    for start in range(0, len(ranked), _ANSWERS_AT_ONCE):
        some = np.arange(start, min(start + _ANSWERS_AT_ONCE, len(ranked)))
        ends = _probability(graded, places[..., None] == some).bar.interval
        pairs: list = [[None]] * len(some) if ends is None else as_figure(np.transpose(ends))
        intervals += [None if None in pair else pair for pair in pairs]
    return [
        {"answer": answer, "probability": mass[answer], "interval": interval}
        for answer, interval in zip(ranked, intervals, strict=True)
    ]
