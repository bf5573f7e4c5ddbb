"""Bounds on E[f] that always hold, from the probability of the sequences that were found."""

import numpy as np

Range = tuple[float, float]
Pair = tuple[np.ndarray, np.ndarray]  # a low end and a high one

# Float32 logits leave a sequence's probability uncertain by up to about this share of it.
SLACK = 1e-4


def found_mass(log_prob: np.ndarray, identity: np.ndarray) -> np.ndarray:
    """A sure share of p for each slot [runs, K], and 0 where an earlier slot has its sequence."""
    first = np.unique(identity, return_index=True)[1]
    mass = np.zeros(log_prob.size)
    mass[first] = np.exp(log_prob.ravel()[first]) * (1 - SLACK)
    return mass.reshape(log_prob.shape)


def sure_bounds(mass: np.ndarray, values: np.ndarray, within: Range) -> Pair:
    """Σ p·f + (1 − m)·a ≤ E[f] ≤ Σ p·f + (1 − m)·b, for f within [a, b] and m = Σ p.

    Args:
        mass: [runs, K], from `found_mass`.
        values: f [runs, K, ...].
        within: (a, b).
    """
    low, high = within
    share = mass / max(1.0, mass.sum())
    return low + np.tensordot(share, values - low, 2), high - np.tensordot(share, high - values, 2)
