"""Teacher-forced log-probabilities of given sequences. They can be differentiated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.search.target import Target
from cpsbs_jax.types import Decoder, PyTree


def stepped_logits(decoder: Decoder, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
    """The logits [n, T, V] before each of one input's tokens [n, T], by `prefill` and `step`."""
    steps = tokens.shape[1]
    shared, cache, first = decoder.prefill(params, inputs, steps)

    def one(tokens: Array) -> Array:
        def step(cache: Any, item: tuple[Array, Array]) -> tuple[Any, Array]:
            return decoder.step(params, shared, cache, *item)

        later = lax.scan(step, cache, (tokens[:-1], jnp.arange(steps - 1)))[1]
        return jnp.concatenate([first[None], later])

    return jax.vmap(one)(tokens)


def forced_logits(decoder: Decoder, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
    """`stepped_logits`, in one parallel pass if the decoder has `forward`."""
    if hasattr(decoder, "forward"):
        return decoder.forward(params, inputs, tokens)
    return stepped_logits(decoder, params, inputs, tokens)


@functools.partial(jax.jit, static_argnames="decoder")
def sequence_log_probs(
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    tokens: Array,
    length: Array,
    target: Target | None = None,
) -> tuple[Array, Array]:
    """log p [B, n] of tokens [B, n, T] up to length [B, n]: under `target`, and under the model."""

    def token_log_probs(logits: Array, token: Array) -> Array:
        both = (target or Target()).log_probs(logits)[0], Target().log_probs(logits)[0]
        return jnp.stack([log_probs.at[token].get(mode="fill") for log_probs in both])

    def one(inputs: PyTree, tokens: Array, length: Array) -> Array:
        counted = jnp.arange(tokens.shape[1]) < length[:, None]
        tokens = jnp.where(counted, tokens, 0)
        logits = forced_logits(decoder, params, inputs, tokens)
        terms = jax.vmap(jax.vmap(token_log_probs))(logits, tokens)
        return jnp.where(counted[..., None], terms, 0).sum(axis=1)

    totals = jax.vmap(one)(inputs, tokens, length)
    return totals[..., 0], totals[..., 1]
