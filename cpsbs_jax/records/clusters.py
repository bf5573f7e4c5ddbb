"""Which inputs are one observation."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy

from cpsbs_jax.grading.corpus_scores import CorpusScore
from cpsbs_jax.records.kinds import Answers, Decision, Estimate, Gap

Clustered = Estimate | Answers | Decision | Gap
Ties = tuple[str | None, ...]  # inputs are tied if they have the same text at the same place here


def ties_of(record: Clustered) -> Ties:
    """Its cluster and its prompt."""
    return record.cluster, record.prompt_sha256 or record.source


def clusters_of(*runs: Sequence[Clustered]) -> np.ndarray:
    """A number for each input [N], from the records of one run or more on the same N inputs.

    Inputs have the same number if, in any run, they have the same `cluster` or the same prompt.
    """
    return joined([sum(map(ties_of, records), ()) for records in zip(*runs, strict=True)])


def joined(inputs: Sequence[Ties]) -> np.ndarray:
    """A number from 0 for each input [N], which it shares with all that a chain of ties reaches."""
    first_with: dict[tuple[int, str], int] = {}
    links = [
        (place, first_with.setdefault((kind, tie), place))
        for place, ties in enumerate(inputs)
        for kind, tie in enumerate(ties)
        if tie
    ]
    ends = np.array(links, int).reshape(-1, 2).T
    graph = scipy.sparse.coo_array(
        (np.ones(len(links)), tuple(ends)), shape=(len(inputs), len(inputs))
    )
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


class ClusteredScore(CorpusScore):
    """A corpus score whose lines need not be independent."""

    def by_cluster(self, clusters: np.ndarray) -> Self:
        """The same score, with each of the lines' clusters [N] as one line."""
        merged = copy.copy(self)
        merged._counts = np.zeros((clusters.max() + 1, self._counts.shape[1]), int)
        np.add.at(merged._counts, clusters, self._counts)
        return merged

    def pseudo_values(self) -> np.ndarray:
        """[N]: their mean is the score, and they vary as it does when each line is left out."""
        lines, total = len(self._counts), self._counts.sum(axis=0, keepdims=True)
        without = np.array([self._of(total - counts) for counts in self._counts])
        return self.score + (lines - 1) * (without.mean() - without)
