"""Beam search, (1) and (2). A width of 1 is greedy search."""

from jax import Array

from cpsbs_jax.common.arrays import largest
from cpsbs_jax.strategies.candidates import choose, flatten, possible
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Strategy


class BeamSearch(Strategy):
    """Keeps the k most probable candidates. Finished hypotheses compete with the rest."""

    weighted = False

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        best = largest(flatten(hypotheses.log_prob, log_probs), self.k)
        return choose(possible(*best), log_probs), state
