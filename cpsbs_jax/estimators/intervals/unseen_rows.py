"""How far the mean over all inputs can lie from that over the clusters of rows that were seen.

Two close runs agree on most rows, and differ much on a few, which a small table often lacks. So one
more cluster is added, at the end of the range, and the mean is taken with Dirichlet weights. A
quantile of that mean is Gaffke's bound (Learned-Miller and Thomas 2019). For values of 0 and 1 it
is Clopper and Pearson's, and with many clusters it comes close to Student's.
"""

import math

import numpy as np
import scipy

# The saddlepoint's pole is looked for between these distances from the largest value. The first is
# in units of the values' size, and the second in those of their sum's standard deviation.
_NEAREST_POLE, _FARTHEST_POLE = 1e-14, 10.0


def reach_above(
    values: np.ndarray,
    shares: np.ndarray,
    most: float,
    tail: float,
    copies: float = 1.0,
) -> float:
    """How far above Σ share·value the mean on other inputs can be.

    Args:
        values: Each cluster's mean [C].
        shares: Each cluster's part of the rows [C]. They sum to 1.
        most: The largest value that a cluster could have.
        tail: The chance that the mean is higher still.
        copies: For a forecast: as if each cluster had been seen so many times.
    """
    count, mean = len(values), shares @ values
    room = max(most, values.max()) - mean
    if room <= 0:
        return 0.0
    # The cluster that was not seen is as large as the one that a typical row is in.
    unseen = room * count * (shares @ shares)
    residuals = np.append(count * shares * (values - mean), unseen)
    times = np.append(np.full(count, copies), 1.0)
    if_all_agreed = unseen * (1 - tail ** (1 / (count * copies)))
    return float(min(max(_dirichlet_quantile(residuals, times, tail), if_all_agreed), room))


def _dirichlet_quantile(values: np.ndarray, times: np.ndarray, tail: float) -> float:
    """The μ at which P(Σ G·(value − μ) > 0) = tail, for independent G ~ Gamma(times).

    By the saddlepoint approximation r*. The tilt 1/(pole − μ) is the saddlepoint for just that μ
    which is the values' mean under the weights 1/(pole − value), so only the pole is searched for.
    """
    top, scale = values.max(), np.abs(values).max()
    below_top = (top - values) / scale

    def tilted(log_distance: float) -> tuple[float, float]:
        """μ, and by how many standard deviations the sum is then short of 0."""
        distance = math.exp(log_distance)
        weights = times / (distance + below_top)
        mean_below = weights @ below_top / weights.sum()
        ratios = (distance + mean_below) / (distance + below_top)
        root = math.sqrt(-2 * (times @ np.log(ratios)))
        curvature = math.sqrt(times @ (ratios - 1) ** 2)
        return top - scale * mean_below, root + math.log(curvature / root) / root

    def excess(log_distance: float) -> float:
        return tilted(log_distance)[1] + scipy.special.ndtri(tail)

    spread = np.sqrt(times @ (values / scale) ** 2)
    near, far = np.log(_NEAREST_POLE), np.log(_FARTHEST_POLE * spread)
    if excess(near) <= 0:
        return float(top)
    return tilted(scipy.optimize.brentq(excess, near, far, xtol=1e-5))[0]
