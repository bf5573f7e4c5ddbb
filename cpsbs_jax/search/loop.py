"""The one beam loop. It owns tokens, log-probabilities and finishing; a strategy only chooses."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.search.prefixes import Layout, Outlook, PerToken, Prefixes, Rows
from cpsbs_jax.search.target import Target
from cpsbs_jax.types import Beams, Decoder, Hypotheses, PyTree, Strategy

# Candidates in one call of `select`: on a CPU, about what its cache holds.
_CPU_CANDIDATES = 1 << 20
_ACCELERATOR_CANDIDATES = 1 << 25


class _Run(NamedTuple):
    key: Array
    state: Any
    hypotheses: Hypotheses
    model_log_prob: Array  # [K]
    stop_state: Array  # [K]
    row: Array  # [K]: where each prefix is in Rows; after `select`, where its parent is
    token: Array  # [K]: the latest
    stepwise: Array | None
    failed: Array

    @property
    def live(self) -> Array:
        beam = self.hypotheses
        return (beam.log_prob > -jnp.inf) & ~beam.finished & ~self.failed[..., None]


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
    """One run of `strategy` for each of keys [B, R], on inputs [B, ...].

    `per_token(log_probs[V], cache) -> [V] or [V, D]` asks for the stepwise estimate of its sum
    over a sequence. `given` [B, R, ...] goes to a strategy whose `init` takes a second argument.
    """
    if keys.ndim != 2 or not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        raise ValueError("keys must come from jax.random.key, in the shape [inputs, repeats]")
    if any(leaf.shape[:1] != keys.shape[:1] for leaf in jax.tree.leaves(inputs)):
        raise ValueError(f"every input array needs a leading axis of {len(keys)}, as keys has")
    if min(strategy.k, max_new_tokens) < 1:
        raise ValueError("k and max_new_tokens must be at least 1")
    layout = plan(decoder, params, inputs, keys.shape, strategy.k, max_new_tokens)
    model = Prefixes(decoder, params, target or Target(), per_token, layout, max_new_tokens)
    active = jnp.ones(keys.shape, bool)
    return run_loop(model, strategy, inputs, keys, given, active, zeros(layout.pool))[0]


def plan(
    decoder: Decoder, params: PyTree, inputs: PyTree, runs: tuple[int, ...], k: int, steps: int
) -> Layout:
    """The layout for runs [B, R] of width k; `params` and `inputs` may be shapes alone."""
    shapes = prefill_shapes(decoder, params, inputs, steps)
    return Layout.plan(shapes, params, runs[0], runs[1] * k)


def prefill_shapes(decoder: Decoder, params: PyTree, inputs: PyTree, steps: int) -> tuple:
    """The shapes of (shared, cache, logits) for one of inputs [B, ...]."""
    params, inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (params, inputs)
    )
    one = jax.tree.map(lambda x: x.update(shape=x.shape[1:]), inputs)
    leaves, structure = jax.tree.flatten((params, one))
    return _prefill_shapes(cast(Hashable, decoder), structure, tuple(leaves), steps)


@functools.lru_cache(maxsize=64)
def _prefill_shapes(decoder: Any, structure: Any, leaves: tuple, steps: int) -> tuple:
    return jax.eval_shape(lambda p, x: decoder.prefill(p, x, steps), *structure.unflatten(leaves))


def run_loop(
    model: Prefixes,
    strategy: Strategy,
    inputs: PyTree,
    keys: Array,
    given: PyTree,
    active: Array,
    pool: list[Any],
) -> tuple[Beams, list[Any]]:
    """`decode` for the `active` [B, R] runs alone, in a pool that the caller can use again."""
    if model.per_token is not None and not strategy.weighted:
        raise ValueError(f"{type(strategy).__name__} is a search, and has no stepwise estimate")
    examples, repeats = keys.shape
    shared, rows = model.start(inputs, active.any(axis=1), pool)
    runs = jax.vmap(functools.partial(_begin, model, strategy, rows.outlook))(
        jnp.arange(keys.size) // repeats,
        *jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (keys, given, active)),
    )
    candidates = _CPU_CANDIDATES if jax.default_backend() == "cpu" else _ACCELERATOR_CANDIDATES
    chunk = candidates // (strategy.k * max(rows.outlook.log_probs.shape[1], 1024))

    def step(carry: tuple[Array, _Run, Rows]) -> tuple[Array, _Run, Rows]:
        t, runs, rows = carry
        runs = update_live(
            lambda _, run: _advance(model, strategy, rows.outlook, t, run),
            runs,
            runs.live.any(axis=1),
            chunk,
        )
        slots = runs.row, runs.token, runs.live & (t + 1 < model.max_steps)
        parent_row, token, live = (x.reshape(examples, -1) for x in slots)
        rows, row = model.extend(shared, rows, parent_row, token, live, t)
        return t + 1, runs._replace(row=row.reshape(runs.row.shape)), rows

    # One flag stops the whole batch: a test for each example would select over the whole cache.
    _, runs, rows = lax.while_loop(
        lambda carry: (carry[0] < model.max_steps) & carry[1].live.any(),
        step,
        (jnp.int32(0), runs, rows),
    )
    beams = jax.vmap(functools.partial(_finish, strategy))(runs)
    return jax.tree.map(lambda x: x.reshape(examples, repeats, *x.shape[1:]), beams), rows.pool


def _begin(
    model: Prefixes,
    strategy: Strategy,
    outlook: Outlook,
    example: Array,
    key: Array,
    given: PyTree,
    active: Array,
) -> _Run:
    k = strategy.k
    root = active & (jnp.arange(k) == 0)
    log_prob = jnp.where(root, 0.0, -jnp.inf).astype(jnp.float32)
    blank = jnp.zeros(k, jnp.int32)
    tokens = jnp.zeros((k, model.max_steps), jnp.int32)
    init_key, key = jax.random.split(key)
    return _Run(
        key=key,
        state=strategy.init(init_key, *(() if given is None else (given,))),
        hypotheses=Hypotheses(jnp.int32(0), tokens, blank, log_prob, log_prob, log_prob, blank > 0),
        model_log_prob=log_prob,
        stop_state=blank,
        row=jnp.where(root, example, model.layout.rows - 1),
        token=blank,
        stepwise=zeros(take(outlook.expected, 0)),
        failed=jnp.bool_(False),
    )


def _advance(model: Prefixes, strategy: Strategy, outlook: Outlook, t: Array, run: _Run) -> _Run:
    """One step of one run, up to the decoder's call."""
    beam, target = run.hypotheses, model.target
    seen = take(outlook, run.row)
    eos_ids = jnp.array(model.decoder.eos_ids, jnp.int32)

    def follow(parent: Array, token: Array) -> tuple[Array, Array]:
        """Whether each child ends its sequence, and its state in the stop automaton."""
        state = run.stop_state[parent]
        state = state if target.stop is None else target.stop[state, token]
        return jnp.isin(token, eos_ids) | (state < 0), state

    last = follow(*jnp.indices(seen.log_probs.shape, sparse=True))[0] | (t + 1 == model.max_steps)
    view = beam._replace(ends=last, log_coverage=seen.log_coverage)
    with jax.named_scope("selection"):
        key = jax.random.fold_in(run.key, t)
        choice, state = strategy.select(key, run.state, view, seen.log_probs)
    parent, token = (jnp.where(choice.valid, x, 0) for x in (choice.parent, choice.token))
    step_log_prob = seen.log_probs[parent, token]
    grows = choice.valid & ~beam.finished[parent]

    def or_empty(log_value: Array) -> Array:
        return jnp.where(choice.valid, log_value, -jnp.inf)

    log_prob = or_empty(beam.log_prob[parent] + step_log_prob)
    log_weight = log_prob if choice.log_weight is None else or_empty(choice.log_weight)
    ends, stop_state = follow(parent, token)
    stepwise = run.stepwise
    if seen.expected is not None:
        stepwise += (seen.expected.T * jnp.exp(beam.log_weight)).sum(axis=-1)
    model_step = target.temperature * step_log_prob + seen.model_offset[parent]
    return _Run(
        key=run.key,
        state=state,
        hypotheses=Hypotheses(
            step=t + 1,
            tokens=jnp.where(choice.valid[:, None], beam.tokens[parent].at[:, t].set(token), 0),
            length=jnp.where(choice.valid, beam.length[parent] + grows, 0),
            log_prob=log_prob,
            log_weight=log_weight,
            score=log_prob if choice.score is None else or_empty(choice.score),
            finished=choice.valid & (beam.finished[parent] | ends),
        ),
        model_log_prob=or_empty(run.model_log_prob[parent] + model_step),
        stop_state=stop_state,
        row=run.row[parent],
        token=token,
        stepwise=stepwise,
        failed=jnp.isnan(seen.model_offset).any() | jnp.isnan(log_weight).any(),
    )


def _finish(strategy: Strategy, run: _Run) -> Beams:
    order = jnp.argsort(-run.hypotheses.log_prob)
    beam = run.hypotheses
    log_weight = jnp.where(run.failed, jnp.nan, beam.log_weight[order])
    return Beams(
        tokens=beam.tokens[order],
        length=beam.length[order],
        log_prob=jnp.where(run.failed, jnp.nan, beam.log_prob[order]),
        model_log_prob=run.model_log_prob[order],
        log_weight=log_weight if strategy.weighted else None,
        score=beam.score[order],
        finished=beam.finished[order],
        valid=beam.log_prob[order] > -jnp.inf,
        failed=run.failed,
        stepwise=jax.tree.map(lambda value: jnp.where(run.failed, jnp.nan, value), run.stepwise),
        report=strategy.report(run.state),
    )
