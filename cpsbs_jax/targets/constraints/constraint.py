"""A set of texts as an automaton over tokens, which the beam loop follows without the host."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

DEAD, ACCEPTED, START = 0, 1, 2
UNREACHABLE = np.iinfo(np.int32).max


class Constraint(struct.PyTreeNode):
    """Tokens that behave alike in every state form a class, and share a column."""

    classes: Array | np.ndarray  # [V]
    table: Array | np.ndarray  # [states, classes]: the next state
    distance: Array | np.ndarray  # [states]: the fewest tokens to a text that is accepted
    # [steps left, states]: a guess at the chance of getting there. The last row is for any more.
    log_lookahead: Array | np.ndarray

    def follow(self, state: Array, token: Array) -> Array:
        return jnp.asarray(self.table)[state, jnp.asarray(self.classes)[token]].astype(jnp.int32)

    def accepts(self, tokens: np.ndarray) -> bool:
        """Of a whole sequence, on the host."""
        state = START
        for token in tokens:
            state = int(self.table[state, self.classes[token]])
        return bool(self.distance[state] == 0)

    def log_lookahead_after(self, state: Array, steps_left: Array) -> Array:
        """For each token [K, V] after states [K]: −inf if no accepted text then fits, or else its
        state's log look-ahead. `steps_left` does not count this token."""
        after = jnp.asarray(self.table)[state].astype(jnp.int32)
        row = jnp.minimum(steps_left, len(self.log_lookahead) - 1)
        lookahead = jnp.asarray(self.log_lookahead)[row][after]
        fits = jnp.asarray(self.distance)[after] <= steps_left
        return jnp.where(fits, lookahead, -jnp.inf).astype(jnp.float32)[:, self.classes]
