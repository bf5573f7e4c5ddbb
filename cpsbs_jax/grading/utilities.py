"""Minimum Bayes risk: the candidate with the highest expected utility under weighted samples."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.metrics import (
    REFERENCE_METRICS,
    SACREBLEU_METRICS,
    Metric,
    as_numbers,
    gain_sign,
    graded_part,
    text_metric,
)
from cpsbs_jax.grading.pairwise import aggregate_scores, pairwise_blocks


def expected_utilities(
    candidates: Sequence[str],
    references: Sequence[str],
    log_weights: Sequence[float],
    utility: str | Metric,
    tokenize: str,
    example: Example,
    aggregate: bool,
) -> np.ndarray:
    """Σ_j w_j·u(candidate, reference_j) / Σ_j w_j for each candidate, as [candidates].

    The weights already account for probability, so nothing is multiplied by p again. With
    `aggregate`, BLEU or chrF is taken once, of the weighted mean n-gram counts. That is biased.
    """
    if utility in REFERENCE_METRICS:
        candidates = [graded_part(text, example) for text in candidates]
        references = [graded_part(text, example) for text in references]
        example = dataclasses.replace(example, in_thought=False, choices=None)
    weights: dict[str, float] = {}
    for text, weight in zip(references, np.exp(log_weights - np.max(log_weights)), strict=True):
        weights[text] = weights.get(text, 0) + weight
    shares = np.array(list(weights.values())) / sum(weights.values())
    if aggregate:
        return aggregate_scores(str(utility), candidates, list(weights), shares, tokenize)
    if utility in SACREBLEU_METRICS:
        blocks = pairwise_blocks(str(utility), candidates, list(weights), tokenize)
        return np.concatenate([block @ shares for block in blocks])
    function, complaint = text_metric(utility), "a utility must give one finite number"
    expected = np.zeros(len(candidates))
    for other, share in zip(weights, shares, strict=True):
        against_it = dataclasses.replace(example, references=[other])
        column = as_numbers(function(list(candidates), against_it), complaint)
        if column.ndim != 1:
            raise ValueError(complaint)
        expected += share * column
    return gain_sign(utility) * expected
