"""Independent samples: the Monte Carlo baseline."""

import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import uniform
from cpsbs_jax.cps import tree
from cpsbs_jax.types import Choice, ErrorBars, Hypotheses, PyTree, Strategy


class Ancestral(Strategy):
    """k independent sequences, each with the weight 1/k."""

    distinct = False
    error_bars = ErrorBars.FROM_INDEPENDENT_DRAWS

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        forest, parent = tree.build_forest(jnp.exp(log_probs)), self.parents(hypotheses)
        return self.choice(
            parent, tree.draw(uniform(key, (forest.depth, self.k)), forest, parent)
        ), state

    def parents(self, hypotheses: Hypotheses) -> Array:
        """Each slot continues itself, and all begin at the root in slot 0."""
        return jnp.where(hypotheses.step == 0, 0, jnp.arange(self.k))

    def choice(self, parent: Array, token: Array) -> Choice:
        return Choice(parent, token, jnp.ones(self.k, bool), -jnp.log(jnp.full(self.k, self.k)))
