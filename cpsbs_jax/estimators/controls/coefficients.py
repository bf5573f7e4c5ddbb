"""How much of each control variate to take from a metric. None depends on the run it corrects."""

import functools
import json
from importlib import resources

import numpy as np

from cpsbs_jax.estimators.controls.features import GENERAL, WITH_REFERENCE
from cpsbs_jax.estimators.intervals.single_run import Draws

NAMES = (*GENERAL, *WITH_REFERENCE)
# Ridge penalties to try, as shares of the features' own variance.
_PENALTIES = (0.003, 0.03, 0.3, 3.0)
# A fit on a few draws must predict this share of the variance of those left out, or it is noise.
_LEAST_GAIN = 0.15
_LEAST_DRAWS = 12


@functools.cache
def tuned() -> dict[str, np.ndarray]:
    """For each built-in metric, coefficients of `scaled` from the benchmark `tuning`."""
    stored = json.loads(resources.files(__package__).joinpath("coefficients.json").read_bytes())
    return {metric: np.array([own[name] for name in NAMES]) for metric, own in stored.items()}


def scaled(sums: dict[str, np.ndarray], temperature: float, reference_tokens: int) -> np.ndarray:
    """The sums [R, K, NAMES] in units in which one set of coefficients suits every line."""
    # τ·log p is the gap between logits, and one token matters less in a longer sentence.
    units = np.array([temperature if name.startswith("log_prob") else 1 for name in NAMES])
    together = np.concatenate([sums["general"], sums["reference"]], axis=-1)
    return together * units / (reference_tokens + 2)


def cross_fitted(draws: Draws, sums: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The prediction [R, K] of values [R, K] from sums [R, K, D], each half fitted on the other."""
    odd = np.arange(len(values)) % 2 == 1
    prediction = np.zeros(values.shape)
    for half in (odd, ~odd):
        others = draws.drawn & ~half[:, None]
        prediction[half] = sums[half] @ _ridge(sums[others], values[others], draws.unseen[others])
    return prediction


def _ridge(sums: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Coefficients [D], under the penalty that best predicts each draw from the others."""
    best, count = np.zeros(sums.shape[1]), len(values)
    if count < _LEAST_DRAWS:
        return best
    root = np.sqrt(weights / weights.sum())
    x = (sums - root**2 @ sums) * root[:, None]
    y = (values - root**2 @ values) * root
    # A feature that hardly varied here could be large in the other half.
    size = np.linalg.norm(x, axis=0)
    usable = np.count_nonzero(np.abs(x) > 0.5 * size / np.sqrt(count), axis=0) >= count / 4
    scale = np.where(usable & (size > 1e-3), 1 / np.maximum(size, 1e-3), 0)
    x = x * scale
    least = (1 - _LEAST_GAIN) * (y @ y)
    for penalty in _PENALTIES:
        solver = np.linalg.solve(x.T @ x + penalty * np.eye(len(size)), x.T)
        own_share = np.einsum("nd,dn->n", x, solver) + root**2
        left_out = (y - x @ (solver @ y)) / np.maximum(1 - own_share, 1e-9)
        if left_out @ left_out < least:
            least, best = left_out @ left_out, solver @ y * scale
    return best
