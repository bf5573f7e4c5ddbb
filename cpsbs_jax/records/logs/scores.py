"""From another tool's scores for one row to our record of it."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.estimators.intervals import pooling
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.mean import Values, estimate_mean
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.records import plain_samples
from cpsbs_jax.records.kinds import Estimate, as_figure, as_pair, ends_of
from cpsbs_jax.records.terms import terms_of
from cpsbs_jax.types import ErrorBars

# One log's rows need one method, or they would not be averaged together.
_BLANK = Estimate(1, plain_samples.METHOD, "ht", "score", unbiased=True)
UNSCORED = dataclasses.replace(_BLANK, warnings=["no_score"])


def of_runs(runs: WeightedRuns, values: Values) -> Estimate:
    """The expected score, from the scores [R, K] of weighted texts."""
    finding = estimate_mean(runs, values)
    estimate, std_error, interval = finding.bar
    warnings = {
        "one_repeat": std_error is None,
        "assumed_range": finding.assumes_range,
        "unusable_weights": runs.error_bars is ErrorBars.ONLY_BOUNDS,
        "dead_end": runs.mean_lost_mass,
    }
    return dataclasses.replace(
        _BLANK,
        unbiased=not runs.constrained and runs.error_bars is not ErrorBars.ONLY_BOUNDS,
        estimate=as_figure(estimate),
        std_error=as_figure(std_error),
        interval=as_pair(interval),
        values=finding.values.tolist(),
        warnings=[code for code, applies in warnings.items() if applies],
        bounds=as_pair(finding.bounds),
        variance=as_figure(finding.variance),
        bracket=as_figure(finding.bracket),
        bias=as_figure(finding.bias),
        metric_range=values.within and list(values.within),
    )


@functools.lru_cache(maxsize=4096)  # most logs have only a few different scores
def of_plain_samples(scores: tuple[float, ...], within: Range | None) -> Estimate:
    """The expected score, from those of independent samples."""
    if not scores:
        return UNSCORED
    shape = 1, len(scores)
    runs = WeightedRuns(
        log_prob=np.full(shape, -np.inf),  # the least that it can be
        log_weight=np.full(shape, -math.log(len(scores))),
        identity=np.arange(len(scores))[None],
        error_bars=ErrorBars.FROM_INDEPENDENT_DRAWS,
    )
    return of_runs(runs, Values.known(np.array([scores]), within))


@functools.lru_cache(maxsize=4096)
def of_one_output(score: float, within: Range | None, is_certain: bool) -> Estimate:
    """A greedy output's score is exact. One plain sample does not show how far it may be off."""
    record = dataclasses.replace(
        _BLANK, estimate=score, values=[score], metric_range=within and list(within)
    )
    if is_certain:
        return dataclasses.replace(record, std_error=0.0, variance=0.0, interval=[score, score])
    return dataclasses.replace(record, warnings=["one_sample"])


def of_epochs(epochs: Sequence[Estimate]) -> Estimate:
    """The mean of independent estimates for one row."""
    if len(epochs) < 2:
        return epochs[0] if epochs else UNSCORED
    terms = [term for epoch in epochs for _, term in terms_of(epoch) if term is not None]
    estimate, std_error, interval = pooling.sampling_bar(terms, len(terms))
    bounds = [ends_of(epoch.bounds or [None, None]) for epoch in epochs]
    return dataclasses.replace(
        epochs[0],
        unbiased=all(epoch.unbiased for epoch in epochs),
        estimate=as_figure(estimate),
        std_error=as_figure(std_error),
        interval=as_pair(interval),
        values=[epoch.estimate for epoch in epochs],
        warnings=list(dict.fromkeys(code for epoch in epochs for code in epoch.warnings)),
        bounds=as_pair(np.mean(bounds, axis=0)),
        variance=as_figure(np.mean([term.variance for term in terms]) / len(terms)),
        bracket=as_figure(np.mean([term.bracket for term in terms], axis=0)),
        bias=as_figure(sum(term.bias for term in terms) / len(terms)) or None,
        unfinished=sum(epoch.unfinished for epoch in epochs),
        unfinished_mass=float(np.mean([epoch.unfinished_mass or 0 for epoch in epochs])) or None,
    )


def range_of_scores(scores: Sequence[float]) -> Range | None:
    """A log does not state a metric's range. One whose every score fits in 0 to 1 has that."""
    return (0.0, 1.0) if all(0 <= score <= 1 for score in scores) else None


def is_their_mean(scores: Sequence[float], reported: float) -> bool:
    """Whether the figure that a tool reported is the mean of these scores."""
    return math.isclose(math.fsum(scores) / len(scores), reported, rel_tol=1e-6, abs_tol=1e-9)
