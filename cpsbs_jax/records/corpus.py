"""Means over the lines of a corpus, from the records of `estimate` or of `answers`."""

import dataclasses
import itertools

import numpy as np

from cpsbs_jax.estimators.intervals import evidence, pooling
from cpsbs_jax.estimators.intervals.pooling import Term, brackets_of, weighted
from cpsbs_jax.grading.corpus_scores import CorpusScore, middle_95
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS
from cpsbs_jax.records.figures import Name, limits_of, range_of, terms_of
from cpsbs_jax.records.kinds import Answers, Decision, Estimate, as_figure
from cpsbs_jax.text.thoughts import after_thought


@dataclasses.dataclass
class _Lines:
    """What the mean of one figure needs of its lines."""

    terms: list[Term] = dataclasses.field(default_factory=list)
    metric_range: list[float] | None = None
    dropped: list[float] = dataclasses.field(default_factory=list)
    warnings: dict[str, None] = dataclasses.field(default_factory=dict)
    unbiased: bool = True
    unfinished: int = 0
    unfinished_mass: float = 0.0

    def add(self, record: Estimate | Answers, name: Name, term: Term) -> None:
        if self.terms and term.estimate.shape != self.terms[0].estimate.shape:
            raise ValueError(
                f"line {record.line}: {name.metric} gave {term.estimate.size} numbers, "
                f"and {self.terms[0].estimate.size} on earlier lines"
            )
        self.terms.append(term)
        self.unbiased &= name.unbiased
        self.warnings |= dict.fromkeys(record.warnings)
        self.unfinished += record.unfinished
        self.unfinished_mass += record.unfinished_mass or 0
        if isinstance(record, Estimate):
            self.metric_range = record.metric_range
        if isinstance(record, Estimate) and record.dropped_mass is not None:
            self.dropped.append(record.dropped_mass)


class Corpus:
    """The means over all lines, and then over those of each group."""

    def __init__(self) -> None:
        self._figures: dict[str | None, dict[tuple[str, str, str], _Lines]] = {None: {}}
        self._chosen: dict[str | None, list[Decision]] = {None: []}
        # The lines that had no survivor, by group, and for `estimate` by method too.
        self._unknown: dict[tuple[str | None, str], set[int | None]] = {}

    def add(self, record: object) -> None:
        if not isinstance(record, Estimate | Answers | Decision):
            return
        groups = dict.fromkeys([None, record.group])
        if isinstance(record, Decision):
            for group in groups if record.references else ():
                self._chosen.setdefault(group, []).append(record)
            return
        for group in groups if "no_survivor" in record.warnings else ():
            method = record.method if isinstance(record, Estimate) else "answers"
            self._unknown.setdefault((group, method), set()).add(record.line)
        for (name, term), group in itertools.product(terms_of(record), groups):
            # One biased line makes the mean biased, and not a mean of its own.
            lines = self._figures.setdefault(group, {}).setdefault(name[:3], _Lines())
            if term is not None:
                lines.add(record, name, term)

    def means(self) -> list[Estimate]:
        means: list[Estimate] = []
        for group, figures in self._figures.items():
            known = ((Name(*name, own.unbiased), own) for name, own in figures.items() if own.terms)
            means += _never_falling([self._mean(name, own, group) for name, own in known])
        for group, chosen in self._chosen.items():
            for metric, own in scores_of(chosen).items():
                wider = middle_95(own.resampled(), len(chosen))
                name = Name("mbr", "corpus", metric, True)
                more: dict = {"interval_over_inputs": wider, "signature": own.signature}
                means.append(Estimate(None, *name, own.score, group=group, **more))
        return means

    def _mean(self, name: Name, lines: _Lines, group: str | None) -> Estimate:
        mean = Estimate(None, *name, group=group, metric_range=lines.metric_range)
        within, terms = range_of(name.metric, mean), lines.terms
        unknown = len(self._unknown.get((group, name.method), ()))
        if unknown and name.metric != "probability":  # which is known without a survivor
            terms = terms + [Term.unknown(terms, within)] * unknown
        terms, bounds = weighted(terms), None
        bar = pooling.sampling_bar(terms, len(terms))
        if all(term.bounds is not None for term in terms):
            low, high = np.array([term.bounds for term in terms], float).mean(axis=0)
            bounds = low, high
        interval = bar.interval and evidence.inside(
            bar.interval, bounds and evidence.holding(bounds, bar.estimate)
        )
        # Under a potential, which may exceed 1, a "probability" has no upper bound.
        if name.metric == "probability" and bounds is not None and bounds[1] <= 1.001:
            within = 0.0, 1.0
        wider = pooling.over_inputs(brackets_of(terms), interval, within)
        interval, wider = (
            own and evidence.inside(own, within or limits_of(mean)) for own in (interval, wider)
        )
        return dataclasses.replace(
            mean,
            estimate=as_figure(bar.estimate),
            std_error=as_figure(bar.std_error),
            interval=as_figure(interval),
            dropped_mass=float(np.mean(lines.dropped)) if lines.dropped else None,
            unfinished=lines.unfinished,
            unfinished_mass=lines.unfinished_mass / len(terms) or None,
            warnings=list(lines.warnings | dict.fromkeys(["no_survivor"] if unknown else [])),
            bounds=as_figure(bounds),
            interval_over_inputs=as_figure(wider),
        )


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


def scores_of(chosen: list[Decision]) -> dict[str, CorpusScore]:
    """By metric, for choices that have references."""
    texts = [after_thought(d.text, bool(d.in_thought), d.thought_end) or "" for d in chosen]
    references = [each.references for each in chosen]
    return {
        metric: CorpusScore(metric, chosen[0].tokenize or "13a", texts, references)
        for metric in (SACREBLEU_METRICS if chosen else ())
    }
