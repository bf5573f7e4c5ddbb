"""A job's metrics, and the value that each gives to an example's outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.grading.answers import ANSWER_METRICS
from cpsbs_jax.grading.graders import Graders
from cpsbs_jax.grading.metrics import RANGES, REFERENCE_METRICS, Metric
from cpsbs_jax.grading.of_options import ACC_NORM, OptionMetric, ScoredOption, acc_norm
from cpsbs_jax.grading.options import GradingOptions

# These are no functions of an output's text.
OF_PROBABILITIES = ("entropy", "length", "kl", "probability")
_ROUNDING = 1e-9  # sacrebleu's perfect score is a hair above 100


def is_built_in(metric: str | Metric) -> bool:
    return metric in (*REFERENCE_METRICS, *OF_PROBABILITIES, ACC_NORM)


def is_of_options(metric: str | Metric) -> bool:
    return metric == ACC_NORM or isinstance(metric, OptionMetric)


def refuse_unheeded(
    metrics: Sequence[str | Metric], options: GradingOptions, cut: str | None
) -> None:
    """Refuses an option that none of these metrics would obey."""
    for name in ("extract", "normalize", "same_answer"):
        if getattr(options, name) is not None and not any(m in ANSWER_METRICS for m in metrics):
            raise ValueError(f"{name} goes with the metrics {', '.join(ANSWER_METRICS)}")
    has_users = not all(map(is_built_in, metrics))
    if options.metric_range is not None and not has_users:
        raise ValueError("metric_range goes with a metric of your own")
    if cut == "wrong" and has_users and options.metric_range is None:
        raise ValueError("cut=wrong needs metric_range, whose low end a cut output then gets")


class Metrics:
    complaint = "must give finite numbers, always as many"

    def __init__(
        self,
        named: Mapping[str, str | Metric],
        options: GradingOptions,
        examples: Sequence[Example],
        longest: int | None = None,
    ):
        """`longest` is the most tokens that an output can have, if the user has said so."""
        self.named, self._users_range, self._longest = named, options.metric_range, longest
        on_text = {
            name: metric
            for name, metric in named.items()
            if metric not in OF_PROBABILITIES and not is_of_options(metric)
        }
        self.graders = Graders(on_text, options, examples)
        # For `kl`: the second model's log-probability of each slot [R, K].
        self.log_probs_against: Callable[[Example, Outputs], np.ndarray] | None = None

    def range_of(self, name: str) -> Range | None:
        """What a metric's values are known to lie within."""
        metric = self.named[name]
        if metric == "length" and self._longest:
            return 1.0, float(self._longest)
        return RANGES.get(name) if is_built_in(metric) else cast(Range | None, self._users_range)

    def can_grade(self, name: str, example: Example, outputs: Outputs) -> bool:
        if self.named[name] == ACC_NORM:
            return bool(example.golds and _scored_options(example, outputs))
        return self.graders.can_grade(name, example)

    def values(self, name: str, example: Example, outputs: Outputs) -> Values:
        if name in self.graders.functions:
            return self._of_texts(name, example, outputs)
        metric, valid = self.named[name], outputs.valid
        if is_of_options(metric):
            function = metric if isinstance(metric, OptionMetric) else acc_norm
            value = function(_scored_options(example, outputs), example)
            return Values.known(np.where(valid, value, 0.0), self.range_of(name))
        table = np.asarray(outputs.beams.length if metric == "length" else valid, float)
        if metric == "entropy":
            table = -outputs.log_mass
        if metric == "kl" and self.log_probs_against:
            table = outputs.log_mass - self.log_probs_against(example, outputs)
        values = Values.known(np.where(valid, table, 0), self.range_of(name))
        if metric == "probability":
            return values
        if metric == "entropy":  # a server may give only bounds on a probability
            most = -outputs.runs.log_prob
            values = values.doubting(valid & (most > values.taken + 1e-6), values.taken, most)
        # The rest of an output can only add to these, by how much nobody knows.
        return values.doubting(outputs.in_doubt, values.taken, np.inf)

    def _of_texts(self, name: str, example: Example, outputs: Outputs) -> Values:
        function, within = self.graders.functions[name], self.range_of(name)
        complaint = f"line {example.line}: {name} {self.complaint}"
        table = outputs.values(lambda texts: function(texts, example), complaint)
        ungraded = outputs.slots_of(self.graders.ungraded(name, example)) & ~outputs.counts_as_wrong
        graded = table[outputs.valid & ~ungraded & ~outputs.counts_as_wrong]
        if within and (np.abs(np.clip(graded, *within) - graded) > _ROUNDING).any():
            raise ValueError(
                f"line {example.line}: {name} gave a value outside its range, {within}"
            )
        # A word error rate has no worst value, so a cut output counts as one with no words.
        table[outputs.counts_as_wrong] = within[0] if within else 1
        if within:
            table[ungraded] = within[0]
        elif graded.size:  # with no lowest value, it is taken to be like the others
            table[ungraded] = graded.mean(axis=0)
        least, most = within or (0 if self.named[name] == "wer" else -np.inf, np.inf)
        return Values.known(table, within).doubting(outputs.in_doubt | ungraded, least, most)


def _scored_options(example: Example, outputs: Outputs) -> Sequence[ScoredOption]:
    """Saved samples have them only if their runs hold every option."""
    if outputs.scored_options or not example.choices:
        return outputs.scored_options
    labels = example.choices.labels
    if not outputs.runs.is_exact or set(outputs.texts) != set(labels):
        return ()
    log_probs = np.asarray(outputs.beams.log_prob)[outputs.valid].tolist()
    distinct = dict(zip(outputs.tokens, map(ScoredOption, outputs.texts, log_probs), strict=True))
    return sorted(distinct.values(), key=lambda option: labels.index(option.label))
