"""A beam's bookkeeping, one step at a time. It knows no model, and a strategy only chooses.

`init` starts a run. `advance` takes what a model predicts for each slot, and returns each new
slot's parent and token, so that the caller can reorder whatever cache it has. `finish` sorts the
results. All three are pure, and written for one run.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from cpsbs_jax.search import steering
from cpsbs_jax.search.steering import Steering
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, Choice, Hypotheses, PyTree, Strategy, TakesGiven

# (log_probs [V], cache) -> what each next token adds to a sum over steps, [V] or [V, D]
PerToken = Callable[[Array, PyTree], Array]


class Rules(struct.PyTreeNode):
    """What is the same for every run of a batch."""

    strategy: Strategy
    target: Target
    eos_ids: tuple[int, ...] = struct.field(pytree_node=False)
    max_steps: int = struct.field(pytree_node=False)
    per_token: PerToken | None = struct.field(pytree_node=False, default=None)

    def check(self) -> None:
        if min(self.strategy.k, self.max_steps) < 1:
            raise ValueError("k and max_new_tokens must be at least 1")
        if self.per_token is not None and not self.strategy.weighted:
            name = type(self.strategy).__name__
            raise ValueError(f"{name} is a search, and has no stepwise estimate")
        if self.per_token is not None and self.target.conditions:
            raise ValueError("there is no stepwise estimate under a constraint")


class Prediction(NamedTuple):
    """What the model says of the token after one prefix.

    Processors need the prefix, so under them this holds the model's logits and their log-norm,
    and `advance` does the rest.
    """

    log_probs: Array  # [V]
    model_offset: Array  # see Target.log_probs
    expected: Array | None  # E[per_token]
    log_coverage: Array | None
    cache: PyTree = None  # where `per_token` has yet to read it


class WithContext(NamedTuple):
    """What a run is given, and the tokens before its output, for the processors that read them."""

    context: Array  # [S], padded on the left with −1
    given: PyTree = None


class Run(NamedTuple):
    """One run, between two steps."""

    key: Array
    strategy_state: PyTree
    hypotheses: Hypotheses
    model_log_prob: Array  # [K]
    target_state: Array  # [K]
    stepwise: Array | None
    failed: Array
    cut: Array  # whether it has reached the limit
    steering: Steering | None  # under a constraint
    model_rows: Array
    lost_mass: Array
    context: Array | None

    @property
    def live(self) -> Array:
        """The slots [K] whose next token is still to be chosen."""
        beam = self.hypotheses
        return (beam.log_prob > -jnp.inf) & ~beam.finished & ~(self.cut | self.failed)[..., None]


class Move(NamedTuple):
    """What a step did. Slot i now holds the prefix of slot parent[i], followed by token[i]."""

    parent: Array  # [K]
    token: Array  # [K]
    live: Array  # [K]: whether the next step needs this slot's logits


def predict(
    rules: Rules, logits: Array, cache: PyTree = None, coverage: Array | None = None
) -> Prediction:
    """The prediction of logits [V]. `coverage` [S] is the attention paid to each source token."""
    if not rules.target.processors:
        return _predict(rules, logits, cache, coverage)
    logits = logits.astype(jnp.float32)
    plain = _predict(rules, logits, cache, coverage)  # the compiler drops what goes unused
    return plain._replace(
        log_probs=logits,
        model_offset=jax.nn.logsumexp(logits),
        expected=jax.tree.map(jnp.zeros_like, plain.expected),
        cache=cache if rules.per_token else None,
    )


def _predict(rules: Rules, logits: Array, cache: PyTree, coverage: Array | None) -> Prediction:
    with jax.named_scope("log_softmax"):
        log_probs, offset = rules.target.log_probs(logits)
    expected = None
    if rules.per_token is not None:
        values = jnp.asarray(rules.per_token(log_probs, cache), jnp.float32).T
        expected = jnp.where(log_probs > -jnp.inf, jnp.exp(log_probs) * values, 0).sum(axis=-1)
    if coverage is not None:
        coverage = jnp.log(jnp.clip(coverage, 1e-30, 1)).sum()
    return Prediction(log_probs, offset, expected, coverage)


def or_idle(prediction: Prediction, live: Array) -> Prediction:
    """A slot's prediction if it is live, and otherwise one child, token 0, of probability 1."""
    idle = jax.tree.map(jnp.zeros_like, prediction)
    is_first = jnp.arange(idle.log_probs.size) == 0
    idle = idle._replace(log_probs=jnp.where(is_first, idle.log_probs, -jnp.inf))
    return jax.tree.map(lambda own, other: jnp.where(live, own, other), prediction, idle)


def _processed(rules: Rules, run: Run, beam: Hypotheses, seen: Prediction) -> Prediction:
    """The predictions [K, ...] under the processors, from the model's own."""

    def of_slot(own: Prediction, tokens: Array, live: Array) -> Prediction:
        with jax.named_scope("processors"):
            logits = rules.target.processed(own.log_probs, tokens, beam.step, run.context)
        found = _predict(rules, logits, own.cache, None)
        # A processor could hide the model's NaN.
        offset = jnp.where(jnp.isnan(own.model_offset), jnp.nan, found.model_offset)
        return or_idle(found._replace(model_offset=offset), live)

    return jax.vmap(of_slot)(seen, beam.tokens, run.live)


def init(
    rules: Rules,
    key: Array,
    given: PyTree = None,
    active: Array | bool = True,
    stepwise: Array | None = None,
    room: int | None = None,
) -> Run:
    """A run whose slot 0 holds the empty prefix. `stepwise` is the zero of `per_token`'s sum.

    Its tokens have `room` for the limit, or for fewer, and then the caller widens them in time.
    """
    strategy, k = rules.strategy, rules.strategy.k
    log_prob = jnp.where(active & (jnp.arange(k) == 0), 0.0, -jnp.inf).astype(jnp.float32)
    blank = jnp.zeros(k, jnp.int32)
    tokens = jnp.zeros((k, room or rules.max_steps), jnp.int32)
    init_key, key = jax.random.split(key)
    context, given = given if isinstance(given, WithContext) else (None, given)
    if given is None:
        strategy_state = strategy.init(init_key)
    else:
        strategy_state = cast(TakesGiven, strategy).init(init_key, given)
    return Run(
        key=key,
        strategy_state=strategy_state,
        hypotheses=Hypotheses(jnp.int32(0), tokens, blank, log_prob, log_prob, log_prob, blank > 0),
        model_log_prob=log_prob,
        target_state=blank,
        stepwise=stepwise,
        failed=jnp.bool_(False),
        cut=jnp.bool_(False),
        steering=Steering.start(log_prob) if rules.target.conditions else None,
        model_rows=jnp.int32(0),
        lost_mass=jnp.float32(0),
        context=context,
    )


def advance(rules: Rules, run: Run, seen: Prediction) -> tuple[Run, Move]:
    """One step of a run that has a live slot. `seen` [K, ...] has been through `or_idle`."""
    every_token = jnp.arange(seen.log_probs.shape[1])
    tokens = run.hypotheses.tokens
    beam = run.hypotheses._replace(
        # Strategies and potentials see the limit's width. It costs nothing unless they read it.
        tokens=jnp.pad(tokens, [(0, 0), (0, rules.max_steps - tokens.shape[1])]),
        ends=_follow(rules, run.target_state[:, None], every_token)[0],
        log_coverage=seen.log_coverage,
    )
    of_model = seen
    if rules.target.processors:
        seen = _processed(rules, run, beam, seen)
    offered, course = seen.log_probs, run.steering
    has_children, failed = seen.model_offset > -jnp.inf, jnp.isnan(seen.model_offset).any()
    if course is not None:
        factors = steering.factors(rules.target, rules.strategy, course, beam, seen.log_probs)
        offered = steering.steered(rules.strategy, course, seen.log_probs, factors)
        has_children = (offered > -jnp.inf).any(axis=1)
        if rules.target.potential is not None:
            failed |= jnp.isnan(offered).any()
    choice, strategy_state, draw_failed = _choose(rules, run, beam, offered, has_children)
    if course is not None:
        course = steering.follow(rules.target, course, choice, seen.log_probs, factors)
    parent, token, valid = choice.parent, choice.token, choice.valid

    def or_empty(log_value: Array) -> Array:
        return jnp.where(valid, log_value, -jnp.inf).astype(jnp.float32)

    step_log_prob = seen.log_probs[parent, token]
    log_prob = or_empty(beam.log_prob[parent] + offered[parent, token])
    ends, target_state = _follow(rules, run.target_state[parent], token)
    grows = ~beam.finished[parent]
    hypotheses = Hypotheses(
        step=beam.step + 1,
        tokens=jnp.where(valid[:, None], tokens[parent].at[:, beam.step].set(token), 0),
        length=jnp.where(valid, beam.length[parent] + grows, 0),
        log_prob=log_prob,
        log_weight=log_prob if choice.log_weight is None else or_empty(choice.log_weight),
        score=log_prob if choice.score is None else or_empty(choice.score),
        finished=valid & (beam.finished[parent] | ends),
    )
    stepwise = run.stepwise
    if stepwise is not None and seen.expected is not None:
        stepwise += (seen.expected.T * jnp.exp(beam.log_weight)).sum(axis=-1)
    model_step = rules.target.temperature * step_log_prob + seen.model_offset[parent]
    if rules.target.processors:
        model_step = of_model.log_probs[parent, token] - of_model.model_offset[parent]
    lost = jnp.where(run.live & ~has_children, jnp.exp(beam.log_weight), 0).sum()
    after = Run(
        key=run.key,
        strategy_state=strategy_state,
        hypotheses=hypotheses,
        model_log_prob=or_empty(run.model_log_prob[parent] + model_step),
        target_state=target_state,
        stepwise=stepwise,
        failed=failed | draw_failed,
        cut=hypotheses.step == rules.max_steps,
        steering=course,
        model_rows=run.model_rows + run.live.sum(dtype=jnp.int32),
        lost_mass=run.lost_mass + lost,
        context=run.context,
    )
    return after, Move(parent, token, after.live)


def finish(rules: Rules, run: Run) -> Beams:
    """The run's results, most probable first."""
    beam, report = run.hypotheses, rules.strategy.report(run.strategy_state)
    report = report | {"model_rows": run.model_rows, "target": rules.target.of_tokens()}
    if run.context is not None:
        report["context"] = run.context
    if rules.strategy.weighted and run.steering is None:  # a constraint counts such mass as outside
        report["lost_mass"] = run.lost_mass
    by_slot = rules.strategy.report_slots(run.strategy_state)
    if run.steering is not None:
        beam = steering.unsteered(run.steering, beam)
        ceiling = steering.log_ceiling(rules.target, rules.strategy, run.steering)
        report = report | {"log_ceiling": ceiling}
        by_slot = by_slot | {"log_potential": run.steering.log_factor}
    order = jnp.argsort(-beam.log_prob)

    def void_if_failed(value: Array) -> Array:
        return jnp.where(run.failed, jnp.nan, value)

    return Beams(
        tokens=beam.tokens[order],
        length=beam.length[order],
        log_prob=void_if_failed(beam.log_prob[order]),
        model_log_prob=run.model_log_prob[order],
        log_weight=void_if_failed(beam.log_weight[order]) if rules.strategy.weighted else None,
        score=beam.score[order],
        finished=beam.finished[order],
        valid=beam.log_prob[order] > -jnp.inf,
        failed=run.failed,
        stepwise=jax.tree.map(void_if_failed, run.stepwise),
        report=report | jax.tree.map(lambda figures: figures[order], by_slot),
    )


def _choose(
    rules: Rules, run: Run, beam: Hypotheses, log_probs: Array, has_children: Array
) -> tuple[Choice, PyTree, Array]:
    """The strategy's choice with zeros in its empty slots, its new state, and whether it failed."""
    view = beam._replace(ends=beam.ends | (beam.step + 1 == rules.max_steps))
    with jax.named_scope("selection"):
        key = jax.random.fold_in(run.key, beam.step)
        choice, state = rules.strategy.select(key, run.strategy_state, view, log_probs)
    failed = jnp.bool_(False)
    if choice.log_weight is not None:
        # With nothing left to draw from, a run is over and has not failed.
        can_draw = ((beam.log_prob > -jnp.inf) & has_children).any()
        failed = can_draw & (choice.valid & jnp.isnan(choice.log_weight)).any()
    # A slot that had to take an impossible child is a dead end.
    log_prob = beam.log_prob[choice.parent] + log_probs[choice.parent, choice.token]
    valid = choice.valid & (log_prob != -jnp.inf)
    parent, token = (jnp.where(valid, x, 0).astype(jnp.int32) for x in choice[:2])
    return choice._replace(parent=parent, token=token, valid=valid), state, failed


def _follow(rules: Rules, target_state: Array, token: Array) -> tuple[Array, Array]:
    """Whether each token ends its sequence, and the target's state after it."""
    stopped, target_state = rules.target.follow(target_state, token)
    return stopped | jnp.isin(token, jnp.array(rules.eos_ids, jnp.int32)), target_state
