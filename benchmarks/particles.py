"""The usual ways to weigh masked samples, as a strategy to compare with."""

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.types import Choice, Hypotheses, PyTree, Strategy


class Particles(Strategy):
    """Each particle draws an allowed token, and its weight takes on the allowed mass.

    They are resampled, systematically, when their effective number falls below `threshold`·K.
    So 0 gives masked importance sampling, and 0.5 sequential Monte Carlo.
    """

    takes_sizes = True
    distinct = False

    threshold: float = 0.5

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        parent_key, token_key = jax.random.split(key)
        log_weight = hypotheses.log_weight + jax.nn.logsumexp(log_probs, axis=1)
        shares, slots = jax.nn.softmax(log_weight), jnp.arange(self.k)
        resamples = (hypotheses.step == 0) | (1 / (shares @ shares) < self.threshold * self.k)
        ends = jnp.cumsum(shares)
        points = (slots + jax.random.uniform(parent_key)) / self.k * ends[-1]
        parent = jnp.where(resamples, jnp.searchsorted(ends, points), slots)
        even = jax.nn.logsumexp(log_weight) - jnp.log(self.k)
        log_weight = jnp.where(resamples, even, log_weight)
        token = jax.random.categorical(token_key, log_probs[parent])
        return Choice(parent, token, log_weight > -jnp.inf, log_weight), state
