"""Means over the lines of a corpus, from the records of `estimate` or of `answers`."""

import dataclasses
import itertools

import numpy as np

from cpsbs_jax.estimators.intervals import pooling
from cpsbs_jax.estimators.intervals.finding import holding, inside
from cpsbs_jax.estimators.intervals.pooling import Term, brackets_of, weighted
from cpsbs_jax.grading.corpus_scores import middle_95
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS
from cpsbs_jax.grading.of_options import ACC_NORM
from cpsbs_jax.records.clusters import ClusteredScore, Ties, clusters_of, joined, ties_of
from cpsbs_jax.records.kinds import Answers, Decision, Estimate, as_figure, as_pair
from cpsbs_jax.records.terms import (
    CORRECT,
    POOLED_WER,
    Name,
    is_unknown,
    limits_of,
    range_of,
    terms_of,
)
from cpsbs_jax.text.thoughts import after_thought

# A figure is not settled while the two estimates that lie around it are further apart than this.
_UNSETTLED = 0.1


@dataclasses.dataclass
class _Lines:
    """What the mean of one figure needs of its lines."""

    terms: list[Term] = dataclasses.field(default_factory=list)
    ties: list[Ties] = dataclasses.field(default_factory=list)
    metric_range: list[float] | None = None
    dropped: list[float] = dataclasses.field(default_factory=list)
    warnings: dict[str, None] = dataclasses.field(default_factory=dict)
    unbiased: bool = True
    unfinished: int = 0
    unfinished_mass: float = 0.0
    unsettled: int = 0
    shaped: Term | None = None  # one that shows the shape of the metric's value

    def add(self, record: Estimate | Answers, name: Name, term: Term) -> None:
        # A line on which every call timed out has one number, whatever the metric would give.
        if not record.timed_out or term.estimate.ndim:
            self.shaped = self.shaped or term
            if term.estimate.shape != self.shaped.estimate.shape:
                raise ValueError(
                    f"line {record.line}: {name.metric} gave {term.estimate.size} numbers, "
                    f"and {self.shaped.estimate.size} on earlier lines"
                )
        self.terms.append(term)
        self.ties.append(ties_of(record))
        self.unbiased &= name.unbiased
        self.warnings |= dict.fromkeys(record.warnings)
        self.unfinished += record.unfinished
        self.unfinished_mass += record.unfinished_mass or 0
        if isinstance(record, Answers):
            # What leaves `correct` itself in doubt, such as a cut, is beyond any budget.
            is_for_budget = record.correct is not None and "bracket" not in record.correct
            self.unsettled += is_for_budget and bool(np.ptp(term.bracket) > _UNSETTLED)
            return
        self.metric_range = record.metric_range
        if record.dropped_mass is not None:
            self.dropped.append(record.dropped_mass)

    def alike(self) -> list[Term]:
        """The terms, all of one shape."""
        shaped = self.shaped or self.terms[0]
        return [
            t if t.estimate.ndim == shaped.estimate.ndim else t.like(shaped) for t in self.terms
        ]


class Corpus:
    """The means over all lines, and then over those of each group."""

    def __init__(self) -> None:
        self._figures: dict[str | None, dict[tuple[str, str, str], _Lines]] = {None: {}}
        self._chosen: dict[str | None, list[Decision]] = {None: []}
        self._unknown: list[Estimate | Answers] = []  # they count, and have no figure

    def add(self, record: object) -> None:
        if not isinstance(record, Estimate | Answers | Decision):
            return
        groups = dict.fromkeys([None, record.group])
        if isinstance(record, Decision):
            for group in groups if record.references else ():
                self._chosen.setdefault(group, []).append(record)
            return
        if is_unknown(record):
            self._unknown.append(record)
        for (name, term), group in itertools.product(terms_of(record), groups):
            # One biased line makes the mean biased, and not a mean of its own.
            lines = self._figures.setdefault(group, {}).setdefault(name[:3], _Lines())
            if term is not None:
                lines.add(record, name, term)

    def means(self) -> list[Estimate]:
        means: list[Estimate] = []
        for group, figures in self._figures.items():
            known = ((name, lines) for name, lines in _whole(figures).items() if lines.terms)
            means += _never_falling([self._mean(name, lines, group) for name, lines in known])
        for group, chosen in self._chosen.items():
            for metric, score in scores_of(chosen).items():
                clusters = clusters_of(chosen)
                resampled = score.by_cluster(clusters).resampled()
                mean = Estimate(None, "mbr", "corpus", metric, True, score.score, group=group)
                mean = dataclasses.replace(
                    mean,
                    unfinished=sum(decision.unfinished for decision in chosen),
                    interval_over_inputs=middle_95(resampled, clusters.max() + 1),
                    signature=score.signature,
                )
                means.append(mean)
        return means

    def _mean(self, name: tuple[str, str, str], lines: _Lines, group: str | None) -> Estimate:
        mean = Estimate(None, *name, lines.unbiased, group=group, metric_range=lines.metric_range)
        unknown = [r for r in self._unknown if group in (None, r.group) and _is_about(r, mean)]
        causes = dict.fromkeys(code for record in unknown for code in record.warnings)
        within, terms = range_of(mean.metric, mean), lines.alike()
        # A call that timed out could have given anything, so no range is assumed for it.
        reach = limits_of(mean) if "metric_timeout" in causes else within
        terms = weighted(terms + [Term.unknown(terms, reach)] * len(unknown))
        bar, bounds = pooling.sampling_bar(terms, len(terms)), None
        if all(term.bounds is not None for term in terms):
            low, high = np.array([term.bounds for term in terms], float).mean(axis=0)
            bounds = low, high
        interval = bar.interval and inside(bar.interval, bounds and holding(bounds, bar.estimate))
        # Under a potential, which may exceed 1, a "probability" has no upper bound.
        if mean.metric == "probability" and bounds is not None and bounds[1] <= 1.001:
            within = 0.0, 1.0
        clusters = joined([*lines.ties, *map(ties_of, unknown)])
        wider = pooling.over_inputs(brackets_of(terms), clusters, interval, within)
        limits = within or limits_of(mean)
        return dataclasses.replace(
            mean,
            unbiased=lines.unbiased and "metric_timeout" not in causes,
            estimate=as_figure(bar.estimate),
            std_error=as_figure(bar.std_error),
            interval=as_pair(interval and inside(interval, limits)),
            dropped_mass=float(np.mean(lines.dropped)) if lines.dropped else None,
            unfinished=lines.unfinished,
            unfinished_mass=lines.unfinished_mass / len(terms) or None,
            warnings=list(lines.warnings | causes),
            bounds=as_pair(bounds),
            interval_over_inputs=as_pair(wider and inside(wider, limits)),
            unsettled=lines.unsettled or None,
        )


def _whole(figures: dict[tuple[str, str, str], _Lines]) -> dict[tuple[str, str, str], _Lines]:
    """Without `acc_norm` if some lines lack it, as those that an older release wrote do."""
    counts = {name[2]: len(lines.terms) for name, lines in figures.items() if name[0] == "answers"}
    is_partial = counts.get(ACC_NORM) != counts.get(CORRECT)
    return {name: figures[name] for name in figures if not (is_partial and name[2] == ACC_NORM)}


def _is_about(record: Estimate | Answers, mean: Estimate) -> bool:
    if isinstance(record, Answers):
        return mean.method == "answers"
    metric = "wer" if mean.metric == POOLED_WER else mean.metric
    return (record.method, record.estimator, record.metric) == (mean.method, mean.estimator, metric)


def _never_falling(means: list[Estimate]) -> list[Estimate]:
    """More tries cannot lower the chance of a pass, so each pass@k is at least those before it."""
    tries = {
        int(mean.metric.removeprefix("pass@")): place
        for place, mean in enumerate(means)
        if mean.method == "answers" and mean.metric.startswith("pass@")
    }
    for fewer, more in itertools.pairwise(tries[k] for k in sorted(tries)):
        for name in ("estimate", "interval", "interval_over_inputs"):
            both = [getattr(means[place], name) for place in (fewer, more)]
            if None not in both:
                means[more] = dataclasses.replace(means[more], **{name: np.max(both, 0).tolist()})
    return means


def scores_of(chosen: list[Decision]) -> dict[str, ClusteredScore]:
    """By metric, for choices that have references."""
    texts = [after_thought(d.text, bool(d.in_thought), d.thought_end) or "" for d in chosen]
    references = [each.references for each in chosen]
    return {
        metric: ClusteredScore(metric, chosen[0].tokenize or "13a", texts, references)
        for metric in (SACREBLEU_METRICS if chosen else ())
    }
