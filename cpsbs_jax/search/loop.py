"""`decode`: the beam loop from start to end, as one pure function."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common import programs
from cpsbs_jax.common.hardware import rooms, tuning
from cpsbs_jax.search import batch, lanes
from cpsbs_jax.search.cache.base import Stepper
from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.search.lanes import Lanes, Prefilled, Starts
from cpsbs_jax.search.steps import PerToken, Rules, WithContext
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, Decoder, PyTree, Strategy


@functools.partial(jax.jit, static_argnames=("decoder", "max_new_tokens", "per_token"))
def decode(
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    keys: Array,
    strategy: Strategy,
    *,
    max_new_tokens: int,
    target: Target | None = None,
    per_token: PerToken | None = None,
    given: PyTree = None,
    context: Array | None = None,
) -> Beams:
    """Runs a strategy on a Flax decoder, as one pure function.

    Args:
        decoder: The model, written for one example.
        params: Its parameters.
        inputs: Arrays [B, ...], one entry for each example.
        keys: [B, R], from `jax.random.key` or `PRNGKey`. Each gives one independent run.
        strategy: How the next beam of K is chosen.
        max_new_tokens: T. A sequence is cut there.
        target: The distribution; by default, the model's.
        per_token: `(log_probs[V], cache) -> [V] or [V, D]`. Asks for the stepwise estimate of
            E[Σ_t per_token(y_t)].
        given: [B, R, ...], for a strategy whose `init` takes a second argument.
        context: [B, S]: the tokens before each output, padded on the left with −1. The built-in
            processors against repeats then count them too.

    Returns:
        Beams with the leading axes [B, R]. For a sampler, Σ weight·f(y) estimates E[f(y)].
        They carry no gradient, so `decode` can stand inside a function that is differentiated.

    Example:
        >>> keys = jax.random.split(jax.random.key(0), (len(inputs), 10))
        >>> beams = decode(decoder, params, inputs, keys, Pivotal(k=5), max_new_tokens=20)
        >>> mean_length = weighted_estimate(beams.log_weight, beams.length).mean(axis=1)
    """
    if keys.ndim == 3 and keys.dtype == jnp.uint32:
        keys = jax.random.wrap_key_data(keys)
    if keys.ndim != 2 or not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        raise ValueError("keys must come from jax.random.key, in the shape [inputs, repeats]")
    if any(leaf.shape[:1] != keys.shape[:1] for leaf in jax.tree.leaves(inputs)):
        raise ValueError(f"every input array needs a leading axis of {len(keys)}, as keys has")
    params, inputs, strategy, target, given = lax.stop_gradient(
        (params, inputs, strategy, target, given)
    )
    if context is not None:
        by_run = jnp.repeat(context[:, None].astype(jnp.int32), keys.shape[1], axis=1)
        given = WithContext(by_run, given)
    rules = Rules(strategy, target or Target(), tuple(decoder.eos_ids), max_new_tokens, per_token)
    rules.check()
    programs.make_room()
    stepper = Stepper(decoder, params, rules)
    starts = Starts(keys, given, jnp.ones(keys.shape, bool))
    one = lanes.prefill_shapes(decoder, params, inputs, max_new_tokens)
    # Room costs a CPU no time, and within one program it could not save memory either.
    sizes = [max_new_tokens] if tuning().piecewise else rooms(max_new_tokens)
    stages = [lanes.shapes(stepper, one, starts, len(keys), room) for room in sizes]
    read = _read(stepper, inputs, one, len(keys))
    started = lanes.admit(stepper, lanes.blank(stages[0]), jnp.arange(len(keys)), read, starts)
    return _run(stepper, started, stages[1:])


def _read(stepper: Stepper, inputs: PyTree, one: Prefilled, count: int) -> Prefilled:
    """Prefills the inputs, as many at a time as keep attention's scores small."""
    decoder, params, limit = stepper.decoder, stepper.params, stepper.rules.max_steps

    def prefill(number: Array, _: PyTree) -> Prefilled:
        return Prefilled(*decoder.prefill(params, take(inputs, number), limit)).without_entries()

    length = max((x.shape[1] for x in jax.tree.leaves(inputs) if x.ndim > 1), default=1)
    at_once = tuning().tokens_read // max(length, 1)
    return update_live(prefill, zeros(one.without_entries(), count), jnp.ones(count, bool), at_once)


def _run(stepper: Stepper, state: Lanes, larger: list[Lanes]) -> Beams:
    """Runs to the end, and moves to the next of the `larger` shapes whenever the room is full."""
    # One flag stops the whole batch: a test for each input would select over the whole cache.
    state = lanes.advance(stepper, state, lambda now: now.busy.any() & ~now.full)

    def finish(state: Lanes) -> Beams:
        return batch.finish(stepper.rules, state.runs).with_width(stepper.rules.max_steps)

    def grow(state: Lanes) -> Beams:
        grown = jax.tree.map(lambda old, new: lanes.resized(old, new.shape), state, larger[0])
        return _run(stepper, grown, larger[1:])

    return lax.cond(state.busy.any(), grow, finish, state) if larger else finish(state)
