"""Teacher-forced log-probabilities of given sequences. They can be differentiated."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common import programs
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Decoder, HasForward, PyTree

# (logits [V], tokens [T], a place among them, the context) -> that token's terms [D]
PerToken = Callable[[Array, Array, Array, Array | None], Array]


def stepped_logits(decoder: Decoder, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
    """The logits [n, T, V] before each of one input's tokens [n, T], by `prefill` and `step`."""
    steps = tokens.shape[1]
    shared, cache, first = decoder.prefill(params, inputs, steps)

    def one(tokens: Array) -> Array:
        def step(cache: PyTree, item: tuple[Array, Array]) -> tuple[PyTree, Array]:
            return decoder.step(params, shared, cache, *item)

        later = lax.scan(step, cache, (tokens[:-1], jnp.arange(steps - 1, dtype=jnp.int32)))[1]
        return jnp.concatenate([first[None], later])

    # In 64-bit mode a caller's ids are int64, and a decoder is written for those of `decode`.
    return jax.vmap(one)(tokens.astype(jnp.int32))


def forced_logits(decoder: Decoder, params: PyTree, inputs: PyTree, tokens: Array) -> Array:
    """`stepped_logits`, in one parallel pass if the decoder has `forward`."""
    if isinstance(decoder, HasForward):
        return decoder.forward(params, inputs, tokens)
    return stepped_logits(decoder, params, inputs, tokens)


def token_log_probs(
    target: Target, logits: Array, tokens: Array, place: Array, context: Array | None = None
) -> Array:
    """The log-probability [2] of tokens[place] after logits [V]: under `target`, and the model."""
    processed = target.processed(logits, tokens, place, context)
    token = tokens[place]
    return jnp.stack([_log_prob(target, processed, token), _log_prob(Target(), logits, token)])


def target_log_prob(
    target: Target, logits: Array, tokens: Array, place: Array, context: Array | None = None
) -> Array:
    """The first of `token_log_probs` alone [1], in fewer passes over the vocabulary."""
    processed = target.processed(logits, tokens, place, context)
    if any(each is not None for each in (target.top_k, target.top_p, target.min_p, target.epsilon)):
        return _log_prob(target, processed, tokens[place])[None]
    peak = processed.max()
    log_norm = jnp.log(jnp.exp((processed - peak) / target.temperature).sum())
    log_prob = (processed[tokens[place]] - peak) / target.temperature - log_norm
    return jnp.where(peak == -jnp.inf, -jnp.inf, log_prob)[None]


def _log_prob(target: Target, logits: Array, token: Array) -> Array:
    # A dead end would make every gradient NaN, even one that is past the sequence's end.
    is_dead = jnp.isneginf(logits).all()
    log_probs = jnp.where(is_dead, -jnp.inf, target.log_probs(jnp.where(is_dead, 0, logits))[0])
    return log_probs.at[token].get(mode="fill")


@functools.partial(jax.jit, static_argnames="decoder")
def sequence_log_probs(
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    tokens: Array,
    length: Array,
    target: Target | None = None,
    context: Array | None = None,
) -> tuple[Array, Array]:
    """log p(y) = Σ_t log p(y_t | y_<t) of given sequences. It can be differentiated.

    Args:
        decoder: The model, written for one example.
        params: Its parameters.
        inputs: Arrays [B, ...].
        tokens: [B, n, T]: n sequences for each input.
        length: [B, n]: how many of their tokens count.
        target: The distribution; by default, the model's own.
        context: [B, S], as for `decode`.

    Returns:
        Two arrays [B, n]: under `target`, and under the model.
    """
    programs.make_room()
    per_token = functools.partial(token_log_probs, target or Target())
    totals = summed(per_token, decoder, params, inputs, tokens, length, context)
    return totals[..., 0], totals[..., 1]


def summed(
    per_token: PerToken,
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    tokens: Array,
    length: Array,
    context: Array | None,
) -> Array:
    """Each sequence's sum [B, n, D] of `per_token`."""

    def one(inputs: PyTree, tokens: Array, length: Array, context: Array | None) -> Array:
        tokens = jnp.where(jnp.arange(tokens.shape[1]) < length[:, None], tokens, 0)
        logits = forced_logits(decoder, params, inputs, tokens)
        of_sequence = functools.partial(sum_of_tokens, per_token, context=context)
        return jax.vmap(of_sequence)(logits, tokens, length)

    return jax.vmap(one)(inputs, tokens, length, context)


def sum_of_tokens(
    per_token: PerToken, logits: Array, tokens: Array, length: Array, context: Array | None
) -> Array:
    """The sum [D] of `per_token` over the first `length` of tokens [T], with logits [T, V]."""
    places = jnp.arange(len(tokens))
    terms = jax.vmap(per_token, (0, None, 0, None))(logits, tokens, places, context)
    return jnp.where((places < length)[:, None], terms, 0).sum(axis=0)
