"""How far each state is from acceptance, and a guess at its chance of getting there.

Any positive guess that ends at 1 leaves the weights unbiased, and a good one lowers the variance.
Without one, a prefix that has met nearly all of a constraint is as likely to be dropped as one
that has it all still to meet.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from cpsbs_jax.targets.constraints.constraint import ACCEPTED, DEAD, UNREACHABLE

# The guess is a unigram model: Zipf's law over the ids, which vocabularies list roughly by
# frequency, and this chance of an end token.
_ZIPF_OFFSET, _END_CHANCE = 100, 0.01
# A real model follows a form far better than that, so each step's allowed mass is raised to this.
TRUST = 0.5
_MOST_ROUNDS = 64


class Graph(NamedTuple):
    mass: sparse.csr_array  # [states, states]: of the tokens that lead from one to the other

    @classmethod
    def of(cls, table: np.ndarray, classes: np.ndarray, end_ids: Sequence[int]) -> "Graph":
        unigram = 1 / (np.arange(classes.size) + _ZIPF_OFFSET)
        unigram *= (1 - _END_CHANCE) / unigram.sum()
        unigram[[i for i in end_ids if i < classes.size]] = _END_CHANCE / max(len(end_ids), 1)
        of_class, rows = np.bincount(classes, unigram, table.shape[1]), []
        for after in table:
            mass = np.bincount(after, of_class)
            (targets,) = np.nonzero(mass[DEAD + 1 :])
            rows.append((mass[targets + 1], targets + 1))
        data, indices = map(np.concatenate, zip(*rows, strict=True))
        ends = np.cumsum([0, *(len(row[1]) for row in rows)])
        return cls(sparse.csr_array((data, indices, ends), (len(table), len(table))))

    def distances(self, goals: Sequence[int] | np.ndarray) -> np.ndarray:
        """The fewest tokens from each state to any of the `goals`."""
        steps = csgraph.dijkstra(self.mass.T.tocsr(), indices=goals, unweighted=True, min_only=True)
        return np.where(np.isfinite(steps), steps, UNREACHABLE).astype(np.int32)

    def log_prospects(self, distance: np.ndarray) -> np.ndarray:
        """log h [states], with h(state) = Σ chance of the step × h(next state)."""
        edges = self.mass.tocoo()
        useful = (distance[edges.col] < UNREACHABLE) & (edges.row != ACCEPTED)
        source, target, mass = edges.row[useful], edges.col[useful], edges.data[useful]
        allowed = np.minimum(np.bincount(source, mass), 1)[source]
        log_chance = np.log(mass) + (TRUST - 1) * np.log(allowed)
        # Logarithms, as a long form's chance underflows. The likeliest path starts them off.
        costs = sparse.csr_array((1e-9 - log_chance.clip(max=0), (target, source)), self.mass.shape)
        log_prospect = -csgraph.dijkstra(costs, indices=ACCEPTED)
        live, firsts = np.unique(source, return_index=True)
        for _ in range(_MOST_ROUNDS):
            log_prospect[live] = np.logaddexp.reduceat(log_chance + log_prospect[target], firsts)
        return np.where(distance < UNREACHABLE, log_prospect, 0).astype(np.float32)
