"""sacrebleu's sentence BLEU and chrF for all pairs at once, from each string's n-grams."""

from __future__ import annotations  # so that scipy.sparse loads only when it is used

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.grading.metrics import ngrams, scorer

# Pairs that are scored at once, which bounds the memory.
_PAIRS_IN_BLOCK = 1 << 20
_MOST_TEXTS_IN_BLOCK = 128


def pairwise_scores(
    name: str, texts: Sequence[str], references: Sequence[str], tokenize: str = "13a"
) -> np.ndarray:
    """The score [texts, references] of each text against each single reference."""
    return np.concatenate(list(pairwise_blocks(name, texts, references, tokenize)))


def pairwise_blocks(
    name: str, texts: Sequence[str], references: Sequence[str], tokenize: str = "13a"
) -> Iterator[np.ndarray]:
    """`pairwise_scores`, a few texts at a time."""
    held, totals, rows, columns = _count(name, texts, references, tokenize)
    in_references = [table[columns].tocsc() for table in held]
    formula = _bleu if name == "bleu" else _chrf
    size = int(np.clip(_PAIRS_IN_BLOCK // len(columns), 1, _MOST_TEXTS_IN_BLOCK))
    for block in (rows[start : start + size] for start in range(0, len(rows), size)):
        matches = [_matches(t[block], other) for t, other in zip(held, in_references, strict=True)]
        yield formula(np.stack(matches), totals[:, block, None], totals[:, None, columns])


def aggregate_scores(
    name: str, texts: Sequence[str], references: Sequence[str], shares: np.ndarray, tokenize: str
) -> np.ndarray:
    """Each text's score [texts] from its mean matches with the references, and their mean length.

    The means, by `shares` [references], are exact. The score of the means is not the mean score.
    """
    held, totals, rows, columns = _count(name, texts, references, tokenize)
    # A feature's share of the references is added up once, which makes the time linear.
    matches = np.stack([table[rows] @ (shares @ table[columns]) for table in held])
    mean_totals = totals[:, columns] @ shares
    formula = _bleu if name == "bleu" else _chrf
    return formula(matches, totals[:, rows], mean_totals[:, None])


class _Counts(NamedTuple):
    held: list[scipy.sparse.csr_array]  # for each order, [distinct strings, features]
    totals: np.ndarray  # [orders, distinct strings]: how many n-grams each has
    rows: list[int]  # the texts' places among those strings
    columns: list[int]  # the references'


def _count(name: str, texts: Sequence[str], references: Sequence[str], tokenize: str) -> _Counts:
    metric = scorer(name, tokenize)
    place = {text: i for i, text in enumerate(dict.fromkeys([*texts, *references]))}
    if name == "bleu":
        units: list[Sequence] = [tuple(metric.tokenizer(text.rstrip()).split()) for text in place]  # type: ignore[union-attr]
    else:
        units = ["".join(text.split()) for text in place]
    orders = np.arange(1, 5 if name == "bleu" else 7)
    return _Counts(
        held=[_occurrences(units, n) for n in orders.tolist()],
        totals=np.maximum(np.array([len(u) for u in units]) - orders[:, None] + 1, 0),
        rows=[place[text] for text in texts],
        columns=[place[text] for text in references],
    )


def _occurrences(units: list[Sequence], n: int) -> scipy.sparse.csr_array:
    """[units, features], with a feature for each occurrence: min(a, b) is then a dot product."""
    features: dict[tuple, int] = {}
    indices: list[int] = []
    ends = [0]
    for unit in units:
        counts = Counter(ngrams(unit, n)).items()
        indices += [features.setdefault((g, i), len(features)) for g, c in counts for i in range(c)]
        ends.append(len(indices))
    ones = np.ones(len(indices), np.float32)
    return scipy.sparse.csr_array((ones, indices, ends), (len(units), len(features) + 1))


def _matches(texts: scipy.sparse.csr_array, references: scipy.sparse.csc_array) -> np.ndarray:
    """Clipped matches [texts, references], over only the features that these texts have."""
    used = np.unique(texts.indices)
    return (references[:, used] @ texts[:, used].T.toarray()).T.astype(np.float64, order="C")


def _bleu(matches: np.ndarray, in_text: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """With exponential smoothing, over the orders that the text is long enough for."""
    # A mean count can be a fraction, and a small one must not score below none at all.
    missing = matches < 0.5
    smoothed = np.maximum(matches, missing * 0.5 ** np.cumsum(missing, axis=0))
    logs = np.where(in_text > 0, np.log(smoothed / np.maximum(in_text, 1)), 0)
    mean = logs.sum(axis=0) / np.maximum((in_text > 0).sum(axis=0), 1)
    brevity = np.minimum(1 - reference[0] / np.maximum(in_text[0], 1), 0)
    return np.where(matches[0] > 0, 100 * np.exp(mean + brevity), 0)


def _chrf(matches: np.ndarray, in_text: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The F2 of the mean precision and recall, over the orders that both strings have."""
    orders = np.maximum(((in_text > 0) & (reference > 0)).sum(axis=0), 1)
    precision = (matches / np.maximum(in_text, 1)).sum(axis=0) / orders
    recall = (matches / np.where(reference > 0, reference, 1)).sum(axis=0) / orders
    return 500 * precision * recall / np.maximum(4 * precision + recall, 1e-300)
