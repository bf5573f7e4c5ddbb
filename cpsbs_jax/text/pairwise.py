"""sacrebleu's sentence BLEU and chrF for all pairs at once, from each string's n-grams."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from cpsbs_jax.text.metrics import ngrams, scorer


def pairwise_scores(
    name: str, texts: Sequence[str], references: Sequence[str], tokenize: str = "13a"
) -> np.ndarray:
    """The score [texts, references] of each text against each single reference."""
    metric: Any = scorer(name, tokenize)
    place = {text: i for i, text in enumerate(dict.fromkeys([*texts, *references]))}
    if name == "bleu":
        units: list[Any] = [tuple(metric.tokenizer(text.rstrip()).split()) for text in place]
    else:
        units = ["".join(text.split()) for text in place]
    rows, columns = [place[text] for text in texts], [place[text] for text in references]
    orders = np.arange(1, 5 if name == "bleu" else 7)
    matches = np.stack([_matches(units, n, rows, columns) for n in orders.tolist()])
    totals = np.maximum(np.array([len(u) for u in units]) - orders[:, None] + 1, 0)
    formula = _bleu if name == "bleu" else _chrf
    return formula(matches, totals[:, rows, None], totals[:, None, columns])


def _matches(units: list[Any], n: int, rows: list[int], columns: list[int]) -> np.ndarray:
    """Clipped matches. With a feature for each occurrence, min(a, b) is a dot product."""
    features: dict[Any, int] = {}
    indices: list[int] = []
    ends = [0]
    for unit in units:
        counts = Counter(ngrams(unit, n)).items()
        indices += [features.setdefault((g, i), len(features)) for g, c in counts for i in range(c)]
        ends.append(len(indices))
    held = sparse.csr_array((np.ones(len(indices)), indices, ends), (len(units), len(features) + 1))
    return (held[rows] @ held[columns].T).toarray()


def _bleu(matches: np.ndarray, own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """With exponential smoothing, over the orders that the text is long enough for."""
    smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0, axis=0))
    logs = np.where(own > 0, np.log(smoothed / np.maximum(own, 1)), 0)
    mean = logs.sum(axis=0) / np.maximum((own > 0).sum(axis=0), 1)
    brevity = np.minimum(1 - reference[0] / np.maximum(own[0], 1), 0)
    return np.where(matches[0] > 0, 100 * np.exp(mean + brevity), 0)


def _chrf(matches: np.ndarray, own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The F2 of the mean precision and recall, over the orders that both strings have."""
    orders = np.maximum(((own > 0) & (reference > 0)).sum(axis=0), 1)
    precision = (matches / np.maximum(own, 1)).sum(axis=0) / orders
    recall = (matches / np.maximum(reference, 1)).sum(axis=0) / orders
    return 500 * precision * recall / np.maximum(4 * precision + recall, 1e-300)
