"""Sum and sample: beam search, and one exact draw from everything outside its results."""

import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import finite_or_zero, largest, uniform
from cpsbs_jax.cps import tree
from cpsbs_jax.strategies.candidates import choose, flatten, possible
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Strategy


class SumAndSample(Strategy):
    """k−1 beam-search results weighted by p, and one draw weighted by the remaining mass.

    What lies outside the final beam is what the search dropped along the way. So the last slot
    holds a running draw: at each step it moves to one of its own children or to a newly dropped
    candidate, in proportion to mass. The masses are only ever added, as 1 − Σp would cancel.
    """

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        log_sizes = flatten(hypotheses.log_weight, log_probs)
        scores, index = jnp.zeros(0, jnp.float32), jnp.zeros(0, jnp.int32)
        if self.k > 1:
            scores, index = largest(log_sizes[: -log_probs.shape[1]], self.k - 1)
        outside = log_sizes.at[index].set(-jnp.inf)
        log_scale = finite_or_zero(outside.max())
        forest = tree.build_forest(jnp.exp(outside - log_scale)[None])
        drawn = tree.draw(uniform(key, (forest.depth, 1)), forest, jnp.zeros(1, jnp.int32))
        log_weight = jnp.concatenate([scores, log_scale + jnp.log(forest.totals)])
        index = possible(log_weight, jnp.concatenate([index, drawn]))
        return choose(index, log_probs, log_weight), state
