"""The one beam loop: `steps`, and a Flax decoder's cache."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.search import batch
from cpsbs_jax.search.batch import Runs
from cpsbs_jax.search.cache.layout import Layout
from cpsbs_jax.search.cache.prefixes import Prefixes, Rows
from cpsbs_jax.search.chunks import zeros
from cpsbs_jax.search.steps import PerToken, Rules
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
) -> Beams:
    """Runs a strategy on a Flax decoder, as one pure function.

    Args:
        decoder: The model, written for one example.
        params: Its parameters.
        inputs: Arrays [B, ...], one entry for each example.
        keys: [B, R], from `jax.random.key`. Each gives one independent run.
        strategy: How the next beam of K is chosen.
        max_new_tokens: T. A sequence is cut there.
        target: The distribution; by default, the model's own.
        per_token: `(log_probs[V], cache) -> [V] or [V, D]`. Asks for the stepwise estimate of
            E[Σ_t per_token(y_t)].
        given: [B, R, ...], for a strategy whose `init` takes a second argument.

    Returns:
        Beams with the leading axes [B, R]. For a sampler, Σ weight·f(y) estimates E[f(y)].
    """
    if keys.ndim != 2 or not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        raise ValueError("keys must come from jax.random.key, in the shape [inputs, repeats]")
    if any(leaf.shape[:1] != keys.shape[:1] for leaf in jax.tree.leaves(inputs)):
        raise ValueError(f"every input array needs a leading axis of {len(keys)}, as keys has")
    rules = Rules(strategy, target or Target(), tuple(decoder.eos_ids), max_new_tokens, per_token)
    return decode_in_pool(decoder, params, inputs, keys, rules, given)[0]


def decode_in_pool(
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    keys: Array,
    rules: Rules,
    given: PyTree = None,
    active: Array | None = None,
    pool: list[PyTree] | None = None,
) -> tuple[Beams, list[PyTree]]:
    """`decode` for the `active` [B, R] runs alone, in a pool that the caller can use again."""
    rules.check()
    examples = len(keys)
    layout = Layout.plan(decoder, params, inputs, keys.shape, rules.strategy.k, rules.max_steps)
    active = jnp.ones(keys.shape, bool) if active is None else active
    cache = Prefixes(decoder, params, rules, layout)
    shared, rows = cache.start(
        inputs, active.any(axis=1), zeros(layout.pool) if pool is None else pool
    )

    def step(carry: tuple[Array, Runs, Rows]) -> tuple[Array, Runs, Rows]:
        t, runs, rows = carry
        runs = batch.advance(rules, runs, rows.prediction)
        parent_row, token, live = (
            x.reshape(examples, -1) for x in (runs.row, runs.token, runs.run.live)
        )
        rows, row = cache.extend(shared, rows, parent_row, token, live, t)
        return t + 1, runs._replace(row=row.reshape(runs.row.shape)), rows

    # One flag stops the whole batch: a test for each example would select over the whole cache.
    start = jnp.int32(0), batch.init(rules, keys, given, active, rows.prediction), rows
    _, runs, rows = lax.while_loop(lambda carry: carry[1].run.live.any(), step, start)
    return batch.finish(rules, runs, examples), rows.pool
