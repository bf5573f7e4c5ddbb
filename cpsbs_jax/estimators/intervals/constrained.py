"""Error bars under a constraint, where a run's weights sum to an estimate of its probability Z."""

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import Range, found_mass
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING, ErrorBar
from cpsbs_jax.estimators.intervals.finding import Finding, components, finding_of, holding, inside
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.estimators.intervals.single_run import MISSED_DRAWS, NORMAL_QUANTILE, Draws, Spread
from cpsbs_jax.estimators.weighted import effective_sample_size

# Draws that end with less than this share of what they may stand for say nothing of the error.
_DIED_OUT = 0.05
# In draws. Outputs that were missed mostly stand in for others, so they move the total less.
_MISSED_IN_TOTAL = 2
# With this many draws of equal weight, the runs may have missed as much as they found.
_FEW_DRAWS = 12
_EXACT = Spread(0.0, 0.0, 0.0)


def given_constraint(
    sampled: WeightedRuns, values: np.ndarray, within: Range | None, plus_log_total: bool = False
) -> Finding:
    """E[f | constraint] as Σ weight·f / Σ weight over all runs, which is consistent and biased.

    Its variance and its bias are the jackknife's, over the runs. There must be a survivor.
    With `plus_log_total`, log Ẑ is added with its own error, which turns −log p into the entropy.
    """
    share, runs = scipy.special.softmax(sampled.log_weight), len(sampled.log_weight)
    values = values + sampled.log_mean_total if plus_log_total else values
    mean = np.tensordot(share, values, 2)
    pulls = np.einsum("rk,rk...->r...", share, values - mean)
    by_run = mean + runs * pulls
    if plus_log_total:
        by_run += runs * share.sum(axis=1) - 1
    bounds = sampled.bounds(values, within)
    if runs < 2 and sampled.is_whole:
        return finding_of(by_run, [_EXACT] * mean.size, bounds, within)
    if runs < 2:
        return Finding(ErrorBar(mean, None, None), by_run, bounds)

    # A heavy run draws the mean toward itself, so its distance from the mean understates its error.
    others = np.maximum(1 - share.sum(axis=1), 1 / runs)
    stretch = (1 - 1 / runs) / others
    shifts = -np.tensordot(1 / others, pulls, 1) - plus_log_total * np.log(stretch).sum()
    bias = (runs - 1) / runs * shifts
    draws, overlooked, spreads = _relative_draws(sampled), _overlooked(sampled), []
    each_one = components(values), by_run.reshape(runs, -1).T, np.ravel(bias)
    for component, run_values, its_bias in zip(*each_one, strict=True):
        seen, centre = component[share > 0], run_values.mean()
        agree = single_run.all_agree(seen) and not plus_log_total
        variance = 0.0 if agree else (stretch * (run_values - centre)).var(ddof=1) / runs
        reach = np.full(2, scipy.special.stdtrit(runs - 1, 0.975) * np.sqrt(variance))
        if draws.drawn.any():
            reach = np.maximum(reach, _by_the_draws(draws, component, within))
        low, high = within or single_run.assumed_range(seen)
        shift = overlooked / (1 + overlooked) * np.array([centre - low, high - centre])
        below, above = np.maximum(reach, shift) + np.maximum([its_bias, -its_bias], 0)
        spreads.append(Spread(variance, below, above, agree))
    return finding_of(by_run, spreads, bounds, within)._replace(bias=bias)


def _by_the_draws(draws: Draws, values: np.ndarray, within: Range | None) -> np.ndarray:
    """How far [2] the mean may be off, by the draws' spread and by what none of them hit.

    A few runs that agree prove nothing, and this needs no repeats.
    """
    reach = single_run.likely_range(values[draws.weight > 0], within)
    room = single_run.room_of(draws, values, reach)
    is_unsettled = single_run.mostly_agree(values[draws.drawn])
    lean = room if is_unsettled else single_run.lean_of(draws, values)
    variance = single_run.variance_of(draws, values) if draws.drawn.sum() > 1 else 0.0
    return single_run.score_reach(
        NORMAL_QUANTILE * variance**0.5, draws.typical_weight * lean, room
    )


def of_constraint(sampled: WeightedRuns) -> Finding:
    """The constraint's probability, as the mean over runs of Σ weight.

    The interval reaches both ways by Student's factor, and by the weight of the draws that may have
    been missed. Rare large weights skew it to the right, so it reaches up on a logarithmic scale.
    """
    by_run = np.exp(sampled.log_weight).sum(axis=1)
    runs, mean = len(by_run), by_run.mean()
    found = found_mass(sampled.log_prob, sampled.identity).sum()
    ceiling = max(np.exp(sampled.log_total), found, np.finfo(float).tiny)
    bounds = np.asarray(found), np.asarray(ceiling)
    if runs < 2 and sampled.is_whole:
        return finding_of(by_run, [_EXACT], bounds, None)
    if runs < 2:
        return Finding(ErrorBar(mean, None, None), by_run, bounds)
    if mean == 0:
        return Finding(ErrorBar(mean, bounds[1] / 4, (mean, bounds[1])), by_run, bounds)
    # Relative to the mean, as the square of a tiny probability would underflow.
    relative = (by_run / mean).std(ddof=1) / np.sqrt(runs)
    reach = scipy.special.stdtrit(runs - 1, 0.975) * relative + ROUNDING * (1 - np.log(mean))
    draws = _relative_draws(sampled)
    missed = _MISSED_IN_TOTAL * draws.typical_weight
    # A few draws can all be heavier than most by luck, and then the estimate is too high.
    below = np.hypot(reach, missed * min(_fewness(draws), 1))
    factor = max(np.exp(np.hypot(reach, missed) + relative**2), 1 + _overlooked(sampled))
    interval = np.asarray(mean * (1 - below)), np.asarray(mean * factor)
    if (relative <= ROUNDING and not missed) or mean > ceiling:
        # Runs that kept the same sequences are no proof that none is missing, and an estimate
        # past the ceiling is known to be off.
        interval = bounds
    bounds = holding(bounds, mean)
    bar = ErrorBar(mean, mean * relative, holding(inside(interval, bounds), mean))
    return Finding(bar, by_run, bounds)


def _relative_draws(sampled: WeightedRuns) -> Draws:
    """With weights over Ẑ."""
    log_mean = sampled.log_mean_total
    if sampled.is_distinct:
        return Draws.of(sampled.log_prob - log_mean, sampled.log_weight - log_mean, sampled.rank)
    return Draws(*np.exp([sampled.log_weight - log_mean] * 2))


def _overlooked(sampled: WeightedRuns) -> float:
    """Over Ẑ: what the runs may have missed, where they agree as they keep the same sequences."""
    if sampled.log_total == np.inf:
        return 0.0
    draws, dropped = _relative_draws(sampled), max(1 - sampled.sure_mass.sum(), ROUNDING)
    log_dropped = np.log(dropped) + sampled.log_total - sampled.log_mean_total

    def missed_by(count: float, most: float) -> float:
        """n draws can all miss a few n-ths of the dropped mass. For a rare constraint that is far
        above Ẑ and says nothing, so it counts up to `most`."""
        return float(np.exp(min(np.log(min(MISSED_DRAWS / count, 1)) + log_dropped, np.log(most))))

    by_few = missed_by(_effective_count(draws), _fewness(draws))
    by_all = missed_by(draws.weight.size, 1.0)
    return max(by_few, by_all if draws.unseen_mass < _DIED_OUT * by_all else 0.0)


def _effective_count(draws: Draws) -> float:
    """On a very sharp model a few draws hold all the weight, and they are all the evidence."""
    unseen = draws.unseen[draws.drawn]
    return effective_sample_size(np.log(unseen)) if unseen.size else 1.0


def _fewness(draws: Draws) -> float:
    """1 at `_FEW_DRAWS`, and soon negligible with more."""
    return (_FEW_DRAWS / _effective_count(draws)) ** 3
