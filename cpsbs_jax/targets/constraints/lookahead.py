"""How far each state is from acceptance, and a guess at its chance of getting there.

Any positive guess that ends at 1 leaves the weights unbiased, and a good one lowers the variance.
Without one, a prefix that has met nearly all of a constraint is as likely to be dropped as one
that has it all still to meet.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.targets.constraints.constraint import ACCEPTED, DEAD, UNREACHABLE

# The guess is a unigram model: Zipf's law over the ids, which vocabularies list roughly by
# frequency, and this chance of an end token.
_ZIPF_OFFSET, _END_CHANCE = 100, 0.01
# A real model follows a form far better than that, so each step's allowed mass is raised to this.
TRUST = 0.5
# With this many steps left, or more, the guess no longer depends on their number.
HORIZON = 32
_FAR_ROUNDS = 64


class Graph(NamedTuple):
    mass: "scipy.sparse.csr_array"  # [states, states]: of the tokens that lead between two

    @classmethod
    def of(
        cls,
        table: np.ndarray,
        classes: np.ndarray,
        end_ids: Sequence[int],
        silent_ids: Sequence[int],
    ) -> "Graph":
        unigram = 1 / (np.arange(classes.size) + _ZIPF_OFFSET)
        unigram *= (1 - _END_CHANCE) / unigram.sum()
        unigram[list(silent_ids)] = 0  # models seldom write them, though their ids are often low
        unigram[[i for i in end_ids if i < classes.size]] = _END_CHANCE / max(len(end_ids), 1)
        of_class, rows = np.bincount(classes, unigram, table.shape[1]), []
        for after in table:
            mass = np.bincount(after, of_class)
            (targets,) = np.nonzero(mass[DEAD + 1 :])
            rows.append((mass[targets + 1], targets + 1))
        data, indices = map(np.concatenate, zip(*rows, strict=True))
        ends = np.cumsum([0, *(len(row[1]) for row in rows)])
        return cls(scipy.sparse.csr_array((data, indices, ends), (len(table), len(table))))

    def distances(self, goals: np.ndarray) -> np.ndarray:
        """The fewest tokens from each state to any of the `goals`."""
        steps = scipy.sparse.csgraph.dijkstra(
            self.mass.T.tocsr(), indices=goals, unweighted=True, min_only=True
        )
        return np.where(np.isfinite(steps), steps, UNREACHABLE).astype(np.int32)

    def log_lookahead(self, goals: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """log h [HORIZON + 1, states], by the steps left. The last step must end in the `goals`.

        h_n(state) = Σ chance of the step × h_(n−1)(next state).
        """
        edges = self.mass.tocoo()
        useful = (distance[edges.col] < UNREACHABLE) & (edges.row != ACCEPTED)
        source, target, mass = edges.row[useful], edges.col[useful], edges.data[useful]
        allowed = np.minimum(np.bincount(source, mass), 1)[source]
        # Logarithms, as a long form's chance underflows.
        log_chance = np.log(mass) + (TRUST - 1) * np.log(allowed)
        live, firsts = np.unique(source, return_index=True)

        def one_more(log_lookahead: np.ndarray) -> np.ndarray:
            longer = np.where(np.arange(distance.size) == ACCEPTED, 0, -np.inf)
            longer[live] = np.logaddexp.reduceat(log_chance + log_lookahead[target], firsts)
            return longer

        near = [np.where(distance == 0, 0, -np.inf)]
        while len(near) < HORIZON:
            near.append(one_more(near[-1]))
        # A far state's likeliest path starts its guess off.
        costs = scipy.sparse.csr_array(
            (1e-9 - log_chance.clip(max=0), (target, source)), self.mass.shape
        )
        likeliest = far = -scipy.sparse.csgraph.dijkstra(costs, indices=goals, min_only=True)
        for _ in range(_FAR_ROUNDS):
            far = one_more(far)
        # Every state that is not masked needs a positive guess.
        table = np.array([*near, far])
        table = np.where(table > -np.inf, table, likeliest)
        return np.where(distance < UNREACHABLE, table, 0).astype(np.float32)
