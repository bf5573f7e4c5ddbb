"""Follows which prefixes could still become a right answer, and counts those that a beam drops.

The paths are an automaton over tokens. It is small, so it is held as a list of edges, and no step
takes a pass over the vocabulary. `tasks/spending/right_paths.py` makes it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.common.arrays import largest
from cpsbs_jax.types import Choice, Hypotheses

START = 0
OFF = -1  # the node of a prefix that can no longer be right, and the source of a spare edge
ANYWHERE = -2  # as a source: every node. As a target: the node that the prefix was in
UNKNOWN = -3  # as a target: what follows is not tracked, so all of its probability could be right


class Paths(NamedTuple):
    """E edges. No two leave one node by the same token."""

    source: Array | np.ndarray  # [E]
    token: Array | np.ndarray  # [E]
    target: Array | np.ndarray  # [E]
    is_whole: Array | np.ndarray  # [nodes]: whether an output that ends there could be right
    missed: Array | np.ndarray  # the most probability that right outputs off these paths can have


class Trail(NamedTuple):
    """Where a beam is on the paths."""

    node: Array  # [K]
    dropped: Array  # the probability of the prefixes that could have been right and were not kept

    @classmethod
    def start(cls, paths: Paths, k: int) -> "Trail":
        node = jnp.where(jnp.arange(k) == 0, START, OFF).astype(jnp.int32)
        return cls(node, jnp.asarray(paths.missed))


class Onward(NamedTuple):
    """The candidates [K, E] of one step that stay on the paths."""

    token: Array
    node: Array
    log_step: Array  # log p(token), and −inf where the slot cannot take the edge

    @classmethod
    def of(cls, paths: Paths, trail: Trail, beam: Hypotheses, log_probs: Array) -> "Onward":
        here, finished = trail.node[:, None], beam.finished[:, None]
        node = jnp.where(paths.target == ANYWHERE, here, paths.target)
        can_take = (paths.source == here) | (paths.source == ANYWHERE)
        # An output that only the length limit ends might have gone on to the rest of an answer.
        is_last_step = beam.step + 1 == beam.tokens.shape[1]
        ends = jnp.asarray(beam.ends)[:, paths.token] & ~is_last_step
        can_take &= ~ends | (node == UNKNOWN) | jnp.asarray(paths.is_whole)[node]

        # A finished sequence has one child, token 0.
        can_take = jnp.where(finished, jnp.arange(len(paths.token)) == 0, can_take) & (here != OFF)
        token, node = jnp.where(finished, 0, paths.token), jnp.where(finished, here, node)
        log_step = jnp.take_along_axis(log_probs, token, axis=1)
        return cls(token, node, jnp.where(can_take, log_step, -jnp.inf))

    def heaviest(self, beam: Hypotheses, count: int) -> tuple[Array, Array, Array]:
        """The parents and tokens [count] of the largest, and which of them exist."""
        log_sizes = beam.log_weight[:, None] + self.log_step
        log_sizes = jnp.where(self.node == UNKNOWN, -jnp.inf, log_sizes)
        log_size, index = largest(log_sizes.ravel(), count)
        return index // self.token.shape[1], self.token.ravel()[index], log_size > -jnp.inf

    def after(self, trail: Trail, beam: Hypotheses, choice: Choice) -> Trail:
        """The trail of the chosen beam."""
        is_tracked = (self.log_step > -jnp.inf) & (self.node != UNKNOWN)
        took = is_tracked[choice.parent] & (self.token[choice.parent] == choice.token[:, None])
        edge, stays_on = took.argmax(axis=1), took.any(axis=1) & choice.valid
        chances = jnp.exp(beam.log_prob[:, None] + self.log_step)
        kept = jnp.where(stays_on, choice.parent, len(chances)), edge
        dropped = chances.at[kept].set(0, mode="drop").sum()
        node = jnp.where(stays_on, self.node[choice.parent, edge], OFF)
        return Trail(node, trail.dropped + dropped)
