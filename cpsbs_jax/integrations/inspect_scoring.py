"""Beneath `weighted`: from a scorer's value for each text to an expected score, and their mean."""

import copy
import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np
from inspect_ai.log import read_eval_log_async
from inspect_ai.log._samples import sample_active
from inspect_ai.scorer import SampleScore, Score, Scorer, Target
from inspect_ai.solver import TaskState
from inspect_ai.util import registry_info

from cpsbs_jax.common import storage
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.integrations.inspect_solving import NO_CHOICES, completion_of, output_of
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.records.logs import scores
from cpsbs_jax.records.logs.inspect_ai import KEY, as_number, packed, unpacked, weighted_rows
from cpsbs_jax.records.results import corpus_means
from cpsbs_jax.records.saved import outputs_of

_METRICS = "mean", "low", "high", "low_over_inputs", "high_over_inputs"
_GRADES = "C", "I", "P", "N"


class WeightedScorer:
    def __init__(self, scorer: Scorer, metric_range: Range | None):
        package, _, self._name = registry_info(scorer).name.rpartition("/")
        self._scorer, self._is_built_in = scorer, package == "inspect_ai"
        if self._is_built_in and self._name == "choice":
            raise ValueError(NO_CHOICES)
        checked = GradingOptions(metric_range=metric_range).metric_range
        self._given_range = (checked[0], checked[1]) if checked else None
        self._checked_logs: set[str] = set()

    async def score(self, state: TaskState, target: Target) -> Score:
        await self._refuse_other_reducers()
        sample = _drawn_for(state)
        texts = [completion_of(sample, hypothesis) for hypothesis in sample.hypotheses]
        graded: dict[str, Score] = {}
        for text, hypothesis in zip(texts, sample.hypotheses, strict=True):
            if text not in graded:
                score = await self._scorer(_as_if(state, sample, hypothesis), target)
                graded[text] = score or Score.unscored()
        outputs = outputs_of([sample], cut=None)
        values = self._values([graded[text] for text in texts], outputs)
        estimate = scores.of_runs(outputs.runs, values)
        has_unscored = any(math.isnan(as_number(score.value)) for score in graded.values())
        estimate = dataclasses.replace(
            estimate,
            metric=self._name,
            prompt_sha256=storage.digest([sample.source, sample.messages]),
            unbiased=estimate.unbiased and sample.dropped_mass is None and not has_unscored,
            warnings=estimate.warnings + ["no_score"] * has_unscored,
            unfinished=int(outputs.cut.sum()),
            unfinished_mass=float(outputs.runs.shares[outputs.cut].sum()) or None,
        )
        weights = dict.fromkeys(graded, 0.0)
        for text, share in zip(texts, outputs.runs.shares[0].tolist(), strict=True):
            weights[text] += share
        each_text = [
            {"text": text, "weight": weights[text]} | score.model_dump(exclude_defaults=True)
            for text, score in graded.items()
        ]
        return Score(value=estimate.estimate, metadata=packed(estimate) | {KEY: each_text})

    async def _refuse_other_reducers(self) -> None:
        """Epochs are averaged. Inspect tells a scorer nothing of its task, but the log does."""
        active = sample_active()
        if active is None or active.log_location in self._checked_logs:
            return
        header = await read_eval_log_async(active.log_location, header_only=True)
        for reducer in header.eval.config.epochs_reducer or []:
            if reducer != "mean":
                raise ValueError(f"weighted averages the epochs, so it cannot reduce by {reducer}")
        self._checked_logs.add(active.log_location)

    def _values(self, graded: Sequence[Score], outputs: Outputs) -> Values:
        """A text that got no score, or that our own limit cut, could have any value."""
        if not all(isinstance(score.value, str | int | float) for score in graded):
            raise ValueError(f"weighted needs one value for a text, and {self._name} gives several")
        table = np.array([[as_number(score.value) for score in graded]])
        is_scored = np.isfinite(table)
        within = self._range_of(graded, table[is_scored].tolist())
        if outputs.counts_as_wrong.any() and not within:
            raise ValueError("cut=wrong needs metric_range, whose low end a cut output then gets")
        # As in our own commands, such a text counts as the least, or else as the others do.
        fallback = within[0] if within else table[is_scored].mean() if is_scored.any() else 0.0
        table[~is_scored | outputs.counts_as_wrong] = fallback
        in_doubt = outputs.in_doubt | (~is_scored & ~outputs.counts_as_wrong)
        return Values.known(table, within).doubting(in_doubt, *(within or (-np.inf, np.inf)))

    def _range_of(self, graded: Sequence[Score], numbers: Sequence[float]) -> Range | None:
        if within := self._given_range:
            if not all(within[0] <= number <= within[1] for number in numbers):
                raise ValueError(f"{self._name} gave a value outside metric_range, {within}")
            return within
        is_grade = any(isinstance(each.value, bool) or each.value in _GRADES for each in graded)
        return scores.range_of_scores(numbers) if is_grade or self._is_built_in else None


def _drawn_for(state: TaskState) -> Sample:
    if KEY not in state.store:
        raise ValueError("weighted() needs the solver weighted_generate, in place of generate()")
    sample = unpacked(state.store.get(KEY), Sample)
    texts = {completion_of(sample, hypothesis) for hypothesis in sample.hypotheses}
    if state.output.completion not in texts or state.messages[-1].id != state.output.message.id:
        raise ValueError(
            "weighted() does not work with several turns: a solver after weighted_generate has "
            "changed the output, and the other texts did not go through it"
        )
    return sample


def _as_if(state: TaskState, sample: Sample, hypothesis: Hypothesis) -> TaskState:
    """The state that the model would have left, had it written this text."""
    other = copy.copy(state)
    other.output = output_of(sample, hypothesis, state.output.model)
    other.messages = [*state.messages[:-1], other.output.message]
    other.metadata = dict(state.metadata)
    return other


def mean_with_intervals(sample_scores: Collection[SampleScore]) -> dict[str, float]:
    """An end that is not known is NaN."""
    rows: dict[str, list[Score]] = {}
    for each in sample_scores:
        rows.setdefault(str(each.sample_id), []).append(each.score)
    records = enumerate(weighted_rows(list(rows.values())), 1)
    means = corpus_means(dataclasses.replace(each, line=n, metric="score") for n, each in records)
    if not means:
        return dict.fromkeys(_METRICS, math.nan)
    (mean,) = means
    intervals = (mean.interval, mean.interval_over_inputs)
    figures = [mean.estimate, *(end for pair in intervals for end in pair or (None, None))]
    return dict(zip(_METRICS, np.array(figures, float).tolist(), strict=True))
