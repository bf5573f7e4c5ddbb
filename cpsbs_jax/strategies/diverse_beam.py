"""Diverse beam search (Vijayakumar et al. 2016)."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from cpsbs_jax.common.arrays import largest
from cpsbs_jax.strategies.candidates import choose, flatten, possible
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Strategy


class DiverseBeam(Strategy):
    """`groups` beam searches (k of them by default) that choose in turn.

    A token costs the penalty for each earlier group's beam that took it at this step. The penalty
    steers that one choice and is not carried on. Two groups can return the same sequence.
    """

    groups: int | None = struct.field(pytree_node=False, default=None)
    diversity_penalty: Array | float = 0.5

    weighted = False
    distinct = False

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        groups, vocabulary = self.groups or self.k, log_probs.shape[1]
        if self.k % groups:
            raise ValueError(f"k = {self.k} does not divide into {groups} groups")
        share = self.k // groups

        def group(uses: Array, number: Array) -> tuple[Array, Array]:
            # Every group begins at the root, which is in the first group's slots.
            first = jnp.where(hypotheses.step == 0, 0, number * share)
            slots = first + jnp.arange(share)
            finished = hypotheses.finished[slots]
            cost = jnp.where(finished[:, None] | (uses == 0), 0, self.diversity_penalty * uses)
            scores = flatten(hypotheses.log_prob[slots], log_probs[slots] - jnp.minimum(cost, 1e30))
            scores, index = largest(scores, share)
            extends = (scores > -jnp.inf) & ~finished[index // vocabulary]
            uses = uses.at[index % vocabulary].add(extends)
            return uses, possible(scores, first * vocabulary + index)

        index = lax.scan(group, jnp.zeros(vocabulary, jnp.int32), jnp.arange(groups))[1]
        return choose(index.ravel(), log_probs), state
