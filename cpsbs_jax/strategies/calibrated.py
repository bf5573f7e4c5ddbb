"""Conditional Poisson beams whose weights are fitted to the running estimator weight."""

import jax.numpy as jnp
from jax import Array

from cpsbs_jax.cps import design as designs
from cpsbs_jax.cps import targets
from cpsbs_jax.cps.draw import draw
from cpsbs_jax.strategies.candidates import choose, flatten, pick
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Strategy

_ROUNDS = 4


class Calibrated(Strategy):
    """Aims at π = min(1, c·size), with size = parent's weight × p(token) and Σπ = k.

    Weights are divided by the realised π, so a loose fit costs variance and no bias.
    """

    takes_sizes = True

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        head, head_index, tail = designs.split(flatten(hypotheses.log_weight, log_probs), self.k)
        centre, shift = targets.proportional(head, tail.log_sum, self.k)
        design = targets.fit(
            (head - centre) + shift,
            head_index,
            tail._replace(log_scale=(tail.log_scale - centre) + shift),
            self.k,
            _ROUNDS,
        )
        index = draw(key, design)
        log_size = pick(hypotheses.log_weight, log_probs, index)
        log_odds = jnp.minimum(log_size - tail.log_scale, 0) + design.tail.log_scale
        log_weight = log_size - designs.log_inclusion_at(design, index, log_odds)
        return choose(index, log_probs, log_weight), state
