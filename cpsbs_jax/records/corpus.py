"""Means over the lines of a corpus, from the records of `estimate` or of `answers`."""

import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np

from cpsbs_jax.estimators.intervals import error_bars, pooling
from cpsbs_jax.estimators.intervals.error_bars import ErrorBar
from cpsbs_jax.estimators.intervals.pooling import Term, brackets_of, weighted
from cpsbs_jax.grading.corpus_scores import CorpusScore, middle_95
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS
from cpsbs_jax.records.figures import POOLED_WER, Name, range_of, terms_of
from cpsbs_jax.records.kinds import Answers, Decision, Estimate, as_figure
from cpsbs_jax.records.results import Results
from cpsbs_jax.text.thoughts import after_thought


def corpus_means(estimates: Iterable[Estimate | Answers | Decision]) -> Results[Estimate]:
    """The mean over the non-blank lines, for each method, estimator and metric.

    Args:
        estimates: Records of `estimate`, where `wer` adds `pooled_wer`; or of `answers`, whose
            metrics are `correct`, pass@k, maj@k and `majority_correct`; or of `mbr` with
            references, which give sacrebleu's corpus BLEU and chrF.

    Returns:
        Records whose `line` is None, with the lines' totals and warnings. `interval` is for these
        inputs: Welch's, from Var = Σ Var(line) / lines². `interval_over_inputs` is for others like
        them, from the spread between the lines. If the lines have groups, the means with
        each `group` follow.
    """
    corpus = Corpus()
    for record in estimates:
        corpus.add(record)
    return corpus.means()


@dataclasses.dataclass
class _Lines:
    """What the mean of one figure needs of its lines."""

    terms: list[Term] = dataclasses.field(default_factory=list)
    repeats: list[np.ndarray] = dataclasses.field(default_factory=list)  # where they give the error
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
        if isinstance(record, Estimate) and record.variance is None and record.bracket is None:
            self.repeats.append(np.array(record.values))
        if isinstance(record, Estimate) and record.dropped_mass is not None:
            self.dropped.append(record.dropped_mass)


class Corpus:
    """The means over all lines, and then over those of each group."""

    def __init__(self) -> None:
        self._figures: dict[str | None, dict[tuple[str, str, str], _Lines]] = {None: {}}
        self._chosen: dict[str | None, list[Decision]] = {None: []}
        self._left_out: dict[str, None] = {}

    def add(self, record: object) -> None:
        if not isinstance(record, Estimate | Answers | Decision):
            return
        groups = dict.fromkeys([None, record.group])
        if isinstance(record, Decision):
            for group in groups if record.references else ():
                self._chosen.setdefault(group, []).append(record)
            return
        self._left_out |= {code: None for code in record.warnings if code == "no_survivor"}
        for (name, term), group in itertools.product(terms_of(record), groups):
            # One biased line makes the mean biased, and not a mean of its own.
            lines = self._figures.setdefault(group, {}).setdefault(name[:3], _Lines())
            if term is not None:
                lines.add(record, name, term)

    def means(self) -> Results[Estimate]:
        means: Results[Estimate] = Results()
        for group, figures in self._figures.items():
            found = (
                self._mean(Name(*n, own.unbiased), own) for n, own in figures.items() if own.terms
            )
            means += [dataclasses.replace(mean, group=group) for mean in found]
        for group, chosen in self._chosen.items():
            for metric, own in scores_of(chosen).items():
                wider = middle_95(own.resampled(), len(chosen))
                name = Name("mbr", "corpus", metric, True)
                more: dict = {"interval_over_inputs": wider, "signature": own.signature}
                means.append(Estimate(None, *name, own.score, group=group, **more))
        return means

    def _mean(self, name: Name, lines: _Lines) -> Estimate:
        terms = weighted(lines.terms)
        has_bounds = all(term.bounds is not None for term in terms)
        bounds = (
            np.array([term.bounds for term in terms], float).mean(axis=0) if has_bounds else None
        )
        if len(lines.repeats) == len(terms) and name.metric != POOLED_WER:
            bar = error_bars.corpus_error_bar(lines.repeats)
        else:
            bar = pooling.sampling_bar(terms, len(terms))
        if bar.interval and bounds is not None and len(lines.repeats) < len(terms):
            low, high = np.clip(bar.interval, *bounds)
            bar = bar._replace(interval=(low, high))
        # Under a potential, which may exceed 1, a "probability" has no upper bound.
        is_chance = name.metric == "probability" and bounds is not None and bounds[1] <= 1.001
        within = (0.0, 1.0) if is_chance else range_of(name.metric)
        wider = pooling.over_inputs(brackets_of(terms), bar.interval, within)
        estimate, std_error, interval = map(as_figure, bar)
        return Estimate(
            None,
            *name,
            estimate,
            std_error,
            interval,
            dropped_mass=float(np.mean(lines.dropped)) if lines.dropped else None,
            unfinished=lines.unfinished,
            unfinished_mass=lines.unfinished_mass / len(terms) or None,
            warnings=pooled_warnings(bar, [*lines.warnings, *self._left_out]),
            bounds=as_figure(bounds),
            interval_over_inputs=as_figure(np.clip(wider, *within) if wider and within else wider),
        )


def bar_warnings(bar: ErrorBar) -> dict[str, bool]:
    single = bar.std_error is None
    lacks_interval = bar.interval is None or bool(np.isnan(bar.interval).any())
    return {"one_repeat": single, "no_spread": not single and lacks_interval}


def pooled_warnings(bar: ErrorBar, of_lines: list[str]) -> list[str]:
    own = [code for code, applies in bar_warnings(bar).items() if applies]
    if "no_spread" not in own:
        of_lines = ["partly_no_spread" if code == "no_spread" else code for code in of_lines]
    return list(dict.fromkeys(own + of_lines))


def scores_of(chosen: list[Decision]) -> dict[str, CorpusScore]:
    """By metric, for choices that have references."""
    texts = [after_thought(each.text) or "" for each in chosen]
    references = [each.references for each in chosen]
    return {
        metric: CorpusScore(metric, chosen[0].tokenize or "13a", texts, references)
        for metric in (SACREBLEU_METRICS if chosen else ())
    }
