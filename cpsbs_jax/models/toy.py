"""A model small enough to enumerate, for checking samplers and estimators against the truth."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array


@dataclasses.dataclass(frozen=True)
class ToyDecoder:
    """Logits from a table [prefixes, V] with a row for every prefix of fewer than `depth` tokens.

    The table is the parameters. An input is a vector [V] added to every row.
    """

    vocabulary: int
    depth: int
    eos_ids: tuple[int, ...] = (0,)

    def init(self, key: Array) -> Array:
        prefixes = sum(self.vocabulary**length for length in range(self.depth))
        return jax.random.normal(key, (prefixes, self.vocabulary))

    def prefill(self, params: Array, inputs: Array, max_steps: int) -> tuple[Array, Array, Array]:
        if max_steps > self.depth:
            raise ValueError(f"this model ends at {self.depth} tokens, not {max_steps}")
        return inputs, jnp.int32(0), params[0] + inputs

    def step(
        self, params: Array, shared: Array, cache: Array, token: Array, t: Array
    ) -> tuple[Array, Array]:
        row = cache * self.vocabulary + token + 1
        return row, params[row] + shared

    def enumerate(self, params: Array, temperature: float = 1.0) -> dict[tuple[int, ...], float]:
        """Every sequence and its log-probability in float64, for an input of zeros."""
        table = scipy.special.log_softmax(np.asarray(params, np.float64) / temperature, axis=1)
        sequences = {}
        pending: list[tuple[tuple[int, ...], int, float]] = [((), 0, 0.0)]
        while pending:
            prefix, row, log_prob = pending.pop()
            if len(prefix) == self.depth or (prefix and prefix[-1] in self.eos_ids):
                sequences[prefix] = log_prob
                continue
            for token in np.flatnonzero(table[row] > -np.inf).tolist():
                child = row * self.vocabulary + token + 1
                pending.append(((*prefix, token), child, log_prob + table[row, token]))
        return dict(sorted(sequences.items()))
