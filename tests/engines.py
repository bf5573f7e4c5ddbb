"""The other ways to run a strategy on a toy decoder. Each takes the arguments of `decode`."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp

from cpsbs_jax import decode, steps
from cpsbs_jax.common import hardware


@functools.partial(jax.jit, static_argnames=("decoder", "max_new_tokens", "per_token"))
def by_hand(
    decoder, params, inputs, keys, strategy, *, max_new_tokens, target, per_token=None, given=None
):
    """The public steps, with a cache row for each slot that is reordered by the parents."""
    shared, first_cache, first_logits = decoder.prefill(params, inputs[0], max_new_tokens)
    model_step = jax.vmap(functools.partial(decoder.step, params, shared), (0, 0, None))

    def one(key, given):
        how = {"target": target, "per_token": per_token, "given": given}
        state = steps.init(
            key, strategy, max_new_tokens=max_new_tokens, eos_ids=decoder.eos_ids, **how
        )
        state, move = steps.advance(state, first_logits)

        def step(carry, t):
            state, move, cache = carry
            cache, logits = model_step(cache[move.parent], move.token, t)
            # What a slot that is not live is given must not matter.
            return (
                *steps.advance(state, jnp.where(move.live[:, None], logits, jnp.nan)),
                cache,
            ), None

        start = state, move, jnp.full(strategy.k, first_cache)
        return steps.finish(jax.lax.scan(step, start, jnp.arange(max_new_tokens - 1))[0][0])

    return jax.vmap(jax.vmap(one))(keys, given)


def on_transformers(*arguments, **options):
    from tests.torch_toys import decode_in_torch

    return decode_in_torch(*arguments, **options)


@functools.partial(jax.jit, static_argnames=("decoder", "max_new_tokens", "per_token"))
def as_accelerator(decoder, *arguments, **options):
    """The tuning is read while tracing, so this traces the loop afresh under a jit of its own."""
    with mock.patch.object(hardware, "chosen", hardware.ACCELERATOR):
        return decode.__wrapped__(decoder, *arguments, **options)


ENGINES = {"steps": by_hand, "accelerator": as_accelerator, "transformers": on_transformers}
