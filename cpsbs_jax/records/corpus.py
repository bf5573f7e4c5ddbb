"""Means over the lines of a corpus, from the records of `estimate` or of `answers`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals import error_bars, pooling
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.error_bars import ErrorBar
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from cpsbs_jax.grading.metrics import RANGES
from cpsbs_jax.records.kinds import Answers, Chance, Estimate, Figure, as_figure
from cpsbs_jax.records.results import Results

CORRECT = "correct"


class Name(NamedTuple):
    """What a figure is an estimate of, and how it was made."""

    method: str
    estimator: str
    metric: str
    unbiased: bool


def corpus_means(estimates: Iterable[Estimate] | Iterable[Answers]) -> Results[Estimate]:
    """The mean over the non-blank lines, for each method, estimator and metric.

    Args:
        estimates: Records of `estimate`, or of `answers`, whose metrics are `correct` and pass@k.

    Returns:
        Records whose `line` is None, with the lines' totals and warnings. `interval` is for these
        inputs: Welch's, from Var = Σ Var(line) / lines². `interval_over_inputs` is for others like
        them, from the spread between the lines.
    """
    corpus = Corpus()
    for record in estimates:
        corpus.add(record)
    return corpus.means()


@dataclasses.dataclass
class _Lines:
    """What the mean of one figure needs of its lines."""

    terms: list[Term] = dataclasses.field(default_factory=list)
    bounds: list[Figure] = dataclasses.field(default_factory=list)
    repeats: list[np.ndarray] = dataclasses.field(default_factory=list)  # where they give the error
    dropped: list[float] = dataclasses.field(default_factory=list)
    warnings: dict[str, None] = dataclasses.field(default_factory=dict)
    unfinished: int = 0


class Corpus:
    def __init__(self) -> None:
        self._figures: dict[Name, _Lines] = {}
        self._left_out: dict[str, None] = {}

    def add(self, record: object) -> None:
        if not isinstance(record, Estimate | Answers):
            return
        self._left_out |= {code: None for code in record.warnings if code == "no_survivor"}
        for name, term in terms_of(record):
            lines = self._figures.setdefault(name, _Lines())
            if term is None:
                continue
            if lines.terms and term.estimate.shape != lines.terms[0].estimate.shape:
                raise ValueError(
                    f"line {record.line}: {name.metric} gave {term.estimate.size} numbers, "
                    f"and {lines.terms[0].estimate.size} on earlier lines"
                )
            lines.terms.append(term)
            lines.bounds.append(term.bounds)
            lines.warnings |= dict.fromkeys(record.warnings)
            lines.unfinished += record.unfinished
            if isinstance(record, Estimate) and record.variance is None:
                lines.repeats.append(np.array(record.values))
            if isinstance(record, Estimate) and record.dropped_mass is not None:
                lines.dropped.append(record.dropped_mass)

    def means(self) -> Results[Estimate]:
        return Results(self._mean(name, own) for name, own in self._figures.items() if own.terms)

    def _mean(self, name: Name, lines: _Lines) -> Estimate:
        terms = lines.terms
        bounds = None if None in lines.bounds else np.array(lines.bounds, float).mean(axis=0)
        if len(lines.repeats) == len(terms):
            bar = error_bars.corpus_error_bar(lines.repeats)
        else:
            bar = pooling.sampling_bar(terms, len(terms))
            if bar.interval and bounds is not None:
                low, high = np.clip(bar.interval, *bounds)
                bar = bar._replace(interval=(low, high))
        # Under a potential, which may exceed 1, a "probability" has no upper bound.
        is_chance = name.metric == "probability" and bounds is not None and bounds[1] <= 1.001
        within = (0.0, 1.0) if is_chance else range_of(name.metric)
        wider = pooling.over_inputs(np.array([t.bracket for t in terms]), bar.interval, within)
        estimate, std_error, interval = map(as_figure, bar)
        return Estimate(
            None,
            *name,
            estimate,
            std_error,
            interval,
            dropped_mass=float(np.mean(lines.dropped)) if lines.dropped else None,
            unfinished=lines.unfinished,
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


def range_of(metric: str) -> Range | None:
    is_chance = metric == CORRECT or metric.startswith("pass@")
    return (0.0, 1.0) if is_chance else RANGES.get(metric)


def terms_of(record: Estimate | Answers) -> Iterator[tuple[Name, Term | None]]:
    """Each figure that a record has. A blank line has no term."""
    if isinstance(record, Estimate):
        name = Name(record.method, record.estimator, record.metric, record.unbiased)
        yield name, None if record.estimate is None else _of_estimate(record)
        return
    chances = {CORRECT: record.correct} | {f"pass@{k}": v for k, v in record.pass_at.items()}
    for metric, chance in chances.items():
        unbiased = CORRECT not in record.biased and metric in (CORRECT, "pass@1")
        if chance is not None:
            yield Name("answers", "ht", metric, unbiased), _of_chance(chance)


def _of_estimate(record: Estimate) -> Term:
    estimate, freedom = np.array(record.estimate, float), max(len(record.values) - 1, 1)
    if record.variance is not None:
        term = _term(estimate, record.variance, record.interval, record.bounds)
        return term if record.unbiased else term._replace(freedom=freedom)
    variance = np.broadcast_to(np.array(record.std_error, float) ** 2, estimate.shape)
    return _term(estimate, variance, None, record.bounds)._replace(freedom=freedom)


def _of_chance(chance: Chance) -> Term:
    estimate = np.array(chance["estimate"], float)
    term = _term(estimate, chance["variance"], chance["interval"], chance.get("bounds"))
    return term._replace(bracket=np.array(chance.get("bracket", term.bracket), float))


def _term(estimate: np.ndarray, variance: Figure, interval: Figure, bounds: Figure) -> Term:
    variance, both = np.array(variance, float), np.array([estimate, estimate])
    sides = np.zeros(both.shape) if interval is None else np.array(interval, float) - both
    excess = np.maximum(sides**2 - NORMAL_QUANTILE**2 * variance, 0)
    return Term(estimate, variance, math.inf, excess, both, bounds)
