"""Means over the lines of a corpus."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cpsbs_jax.estimators import error_bars, pooling
from cpsbs_jax.estimators.error_bars import ErrorBar
from cpsbs_jax.estimators.pooling import Term
from cpsbs_jax.records.kinds import Answers, Estimate, Figure
from cpsbs_jax.records.results import Results
from cpsbs_jax.tasks.terms import Name, bounds_of, range_of, terms_of


def corpus_means(estimates: Iterable[Estimate] | Iterable[Answers]) -> Results[Estimate]:
    """The mean over the non-blank lines, for each method, estimator and metric.

    Args:
        estimates: Records of `estimate`, or of `answers`, whose metrics are `correct` and pass@k.

    Returns:
        Records whose `line` is None, with the lines' totals and warnings. `interval` is for these
        inputs: Welch's, from Var = Σ Var(line) / lines². `interval_over_inputs` is for others like
        them, from the spread between the lines.
    """
    groups: dict[Name, list[tuple[Any, Term]]] = {}
    left_out: list[str] = []
    for record in estimates:
        left_out += [code for code in record.warnings if code == "no_survivor"]
        for name, term in terms_of(record):
            groups.setdefault(name, []).extend([] if term is None else [(record, term)])
    return Results(_mean(name, own, left_out) for name, own in groups.items() if own)


def _mean(name: Name, group: Sequence[tuple[Any, Term]], left_out: list[str]) -> Estimate:
    lines, terms = zip(*group, strict=True)
    metric = name[2]
    for record, term in group:
        if term.estimate.shape != terms[0].estimate.shape:
            raise ValueError(f"line {record.line}: {metric} has another length than before")
    every_bound = [bounds_of(record, metric) for record in lines]
    bounds = None if None in every_bound else np.array(every_bound, float).mean(axis=0)
    if all(isinstance(record, Estimate) and record.variance is None for record in lines):
        bar = error_bars.corpus_error_bar([np.array(record.values) for record in lines])
    else:
        bar = known_only(pooling.sampling_bar(terms, len(terms)))
        if bar.interval and bounds is not None:
            low, high = np.clip(bar.interval, *bounds)
            bar = bar._replace(interval=(low, high))
    # Under a potential, which may exceed 1, a "probability" has no upper bound.
    is_chance = metric == "probability" and bounds is not None and (bounds[1] <= 1.001).all()
    within = (0.0, 1.0) if is_chance else range_of(metric)
    wider = pooling.over_inputs(np.array([term.bracket for term in terms]), bar.interval, within)
    own = [code for code, applies in bar_warnings(bar).items() if applies]
    inherited = [code for record in lines for code in record.warnings]
    if "no_spread" not in own:
        inherited = ["partly_no_spread" if code == "no_spread" else code for code in inherited]
    dropped = [mass for r in lines if (mass := getattr(r, "dropped_mass", None)) is not None]
    return Estimate(
        None,
        *name,
        *plain(bar),
        dropped_mass=float(np.mean(dropped)) if dropped else None,
        unfinished=sum(record.unfinished for record in lines),
        warnings=list(dict.fromkeys(own + inherited + left_out)),
        bounds=listed(bounds),
        interval_over_inputs=listed(np.clip(wider, *within) if wider and within else wider),
    )


def known_only(bar: ErrorBar) -> ErrorBar:
    """With no error and no interval, if a term had none."""
    return ErrorBar(bar.estimate, None, None) if np.isnan(np.asarray(bar.interval)).all() else bar


def bar_warnings(bar: ErrorBar) -> dict[str, bool]:
    single = bar.std_error is None
    lacks_interval = bar.interval is None or bool(np.isnan(bar.interval).any())
    return {"one_repeat": single, "no_spread": not single and lacks_interval}


def listed(part: Any) -> Figure:
    """Floats and lists, with None for NaN."""
    return None if part is None else np.where(np.isnan(part), np.array(None), part).tolist()


def plain(bar: ErrorBar) -> tuple[Figure, Figure, Figure]:
    return listed(bar.estimate), listed(bar.std_error), listed(bar.interval)
