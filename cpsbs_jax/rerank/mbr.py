"""Minimum Bayes risk: the candidate with the highest expected utility under weighted samples."""

from collections.abc import Sequence

import numpy as np

from cpsbs_jax.text.metrics import REFERENCE_METRICS, Metric, text_metric
from cpsbs_jax.text.pairwise import pairwise_scores


def expected_utilities(
    candidates: Sequence[str],
    references: Sequence[str],
    log_weights: Sequence[float],
    utility: str | Metric = "chrf",
    tokenize: str = "13a",
    source: str = "",
) -> np.ndarray:
    """Σ_j w_j·u(candidate, reference_j) / Σ_j w_j for each candidate, as [candidates].

    The weights already account for probability, so nothing is multiplied by p again.
    """
    weights: dict[str, float] = {}
    for text, weight in zip(references, np.exp(log_weights - np.max(log_weights)), strict=True):
        weights[text] = weights.get(text, 0) + weight
    if utility in REFERENCE_METRICS:
        matrix = pairwise_scores(str(utility), candidates, list(weights), tokenize)
    else:
        function = text_metric(utility)
        matrix = np.array([[function(c, [r], source) for r in weights] for c in candidates], float)
        if matrix.ndim != 2 or not np.isfinite(matrix).all():
            raise ValueError("a utility must give one finite number")
    return matrix @ np.array(list(weights.values())) / sum(weights.values())
