"""maj@k: the chance that the commonest of k independent answers is right."""

import numpy as np

MAX_VOTES = 128
_TIE_NODES = 16


def majority_at_k(k: int, chances: np.ndarray, right: np.ndarray) -> float:
    """For answers with these `chances` [n], of which those marked `right` [n] count.

    A tie is broken at random. What the chances lack of 1 is an output that casts no vote.

    With a Poisson number of votes the answers' counts are independent, so the chance that one wins
    with c votes is a product over the others. The term for exactly k votes is then picked out as a
    Fourier coefficient. A tie with T others is won with the chance 1/(1 + T) = ∫₀¹ u^T du.
    """
    if not right.any():
        return 0.0
    points = k + 8 * int(k**0.5) + 16  # so many that no other number of votes is mistaken for k
    turns = np.exp(2j * np.pi * np.arange(points) / points)
    nodes, node_weights = np.polynomial.legendre.leggauss(min(k // 2 + 1, _TIE_NODES))
    u, means = (nodes[:, None, None] + 1) / 2, k * chances[:, None]
    exactly = np.exp(-means) * np.ones(points, complex)  # [n, points]: the term for c votes
    fewer, wins = np.zeros_like(exactly), np.zeros(points, complex)
    for votes in range(1, k + 1):
        fewer, exactly = fewer + exactly, exactly * means * turns / votes
        beaten = _products_of_others(fewer + u * exactly)
        wins += (np.tensordot(node_weights / 2, beaten, 1) * exactly)[right].sum(axis=0)
    silent = np.exp(k * max(1 - chances.sum(), 0) * (turns - 1))
    every = np.exp(k * (turns - 1))
    share = (wins * silent / turns**k).sum() / (every / turns**k).sum()
    return float(np.clip(share.real, 0, 1))


def _products_of_others(factors: np.ndarray) -> np.ndarray:
    """For factors [nodes, n, points], the product over all but each one of the n."""
    ones = np.ones_like(factors[:, :1])
    before = np.cumprod(np.concatenate([ones, factors[:, :-1]], axis=1), axis=1)
    after = np.cumprod(np.concatenate([ones, factors[:, :0:-1]], axis=1), axis=1)
    return before * after[:, ::-1]
