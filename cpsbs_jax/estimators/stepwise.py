"""Functions that add over steps, as `per_token` arguments of `decode`.

Each maps the next-token log-probabilities [V] and the cache to what each token would add. The
loop sums its exact expectation over the live prefixes, by their weights. That is unbiased.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.types import Decoder, PyTree


def entropy(log_probs: Array, cache: Any) -> Array:
    """−log p(y), in nats."""
    return -log_probs


def length(log_probs: Array, cache: Any) -> Array:
    """The number of tokens, with the end token."""
    return jnp.ones_like(log_probs)


def kl_divergence(log_probs: Array, cache: Any) -> Array:
    """log p(y) − log q(y) under a `Paired` decoder: p is the target, q the untempered second."""
    return log_probs - jax.nn.log_softmax(cache[2].astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class Paired:
    """Samples from `first`, while `second` reads along. Parameters and inputs are pairs."""

    first: Decoder
    second: Decoder

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.first.eos_ids

    def prefill(self, params: PyTree, inputs: PyTree, max_steps: int) -> tuple[Any, Any, Array]:
        shared, cache, logits = self.first.prefill(params[0], inputs[0], max_steps)
        other_shared, *other = self.second.prefill(params[1], inputs[1], max_steps)
        if other[1].shape != logits.shape:
            raise ValueError(f"the vocabularies differ: {logits.size} and {other[1].size} tokens")
        return (shared, other_shared), (cache, *other), logits

    def step(
        self, params: PyTree, shared: Any, cache: Any, token: Array, t: Array
    ) -> tuple[Any, Array]:
        own, logits = self.first.step(params[0], shared[0], cache[0], token, t)
        return (own, *self.second.step(params[1], shared[1], cache[1], token, t)), logits
