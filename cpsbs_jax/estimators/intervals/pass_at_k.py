"""pass@k = 1 − (1 − p)^k, from weighted sequences that are each right or wrong."""

from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals.single_run import Draws


class PassAtK(NamedTuple):
    """No estimator is unbiased for every k, so two more lie to either side in expectation."""

    estimate: float
    plug_in: float  # too low, by Jensen's inequality
    hopeful: float  # too high; it may be above 1
    variance: float


def pass_at_k(k: int, draws: Draws, right: np.ndarray) -> PassAtK:
    """From `right` [R, K], each 0 or 1.

    The chance of a wrong answer is b + L·q: b from the sequences that were certain to be kept, and
    q the share that is wrong among n draws of total weight L. For j ≤ n, the chance that j draws
    picked without replacement are all wrong estimates q^j, with no bias if the draws are
    independent. Stratified draws make it too low, and the estimate of pass@k too high.
    """
    if not right[draws.weight > 0].any():
        return PassAtK(0.0, 0.0, 0.0, 0.0)
    weight = draws.weight / draws.weight.sum()
    sure_wrong = float((weight * (1 - right))[~draws.drawn].sum())
    drawn = weight[draws.drawn]
    plug_in = 1 - min(float((weight * (1 - right)).sum()), 1) ** k
    if not drawn.size:
        return PassAtK(plug_in, plug_in, plug_in, 0.0)
    mass = float(drawn.sum())
    count = max(round(mass**2 / (drawn @ drawn)), 1)
    wrong = count * float(drawn @ (1 - right[draws.drawn])) / mass
    taken = np.arange(count)
    all_wrong = np.append(1, np.cumprod(np.maximum(wrong - taken, 0) / (count - taken)))

    def misses(tries: int) -> tuple[float, float]:
        """Estimates of (b + L·q)^tries. Past n they take q^j as q^n, and as 1 − (j/n)·(1 − q^n)."""
        reach, share = min(sure_wrong + mass, 1.0), mass / (sure_wrong + mass)
        js = np.arange(min(count, tries) + 1)
        chances = np.diff(scipy.special.bdtr(js, tries, min(share, 1.0)), prepend=0)
        beyond = max(1 - chances.sum(), 0) * (tries > count)
        excess = max(tries * share - js @ chances, 0) / count * (tries > count)
        within, last = chances @ all_wrong[js], all_wrong[-1]
        as_last, least = within + beyond * last, within + beyond - excess * (1 - last)
        return reach**tries * as_last, reach**tries * least

    miss, least = misses(k)
    # The square of the chance of k misses is the chance of 2k.
    variance = float(np.clip(miss**2 - misses(2 * k)[1], 0, 1))
    return PassAtK(float(1 - miss), plug_in, float(1 - least), variance)
