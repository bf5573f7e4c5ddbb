"""Which inputs are one draw from the world."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse

from cpsbs_jax.grading.corpus_scores import CorpusScore
from cpsbs_jax.records.kinds import Answers, Decision, Estimate, Gap

Clustered = Estimate | Answers | Decision | Gap


def clusters_of(*runs: Sequence[Clustered]) -> np.ndarray:
    """A number for each input [N], from the records of one run or more on the same N inputs.

    Inputs have the same number if, in any run, they have the same `cluster` or the same prompt.
    """
    inputs = len(runs[0])
    first_with: dict[Hashable, int] = {}
    links = [
        (place, first_with.setdefault((run, tie), place))
        for run, records in enumerate(runs)
        for place, record in enumerate(records)
        for tie in _ties(record)
    ]
    ends = np.array(links, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), tuple(ends)), shape=(inputs, inputs))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _ties(record: Clustered) -> list[tuple[str, str]]:
    prompt = record.prompt_sha256 or record.source
    ties = {"cluster": record.cluster, "prompt": prompt}
    return [(kind, value) for kind, value in ties.items() if value]


class JackknifedScore(CorpusScore):
    """A corpus score that can be treated as a mean over its lines, and so over their clusters."""

    def pseudo_values(self) -> np.ndarray:
        """[N]: their mean is the score, and they vary as it does when each line is left out."""
        lines, total = len(self._counts), self._counts.sum(axis=0, keepdims=True)
        without = np.array([self._of(total - counts) for counts in self._counts])
        return self.score + (lines - 1) * (without.mean() - without)
