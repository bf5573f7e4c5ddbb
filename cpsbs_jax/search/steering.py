"""Decoding under a constraint or a potential, with weights that undo the steering.

Each prefix has a factor φ, which is the potential's value or zero outside the constraint, and for a
sampler a guide g from the look-ahead. With ψ = φ·g, a strategy sees p(token)·ψ(child)/ψ(parent).
One that `takes_sizes` sees that as it is, and any other sees it renormalised, as its own model.
Either way the beam's `log_prob` is the sum of what the strategy saw, and the true one is kept here.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import finite_or_zero
from cpsbs_jax.targets.constraints.constraint import START
from cpsbs_jax.targets.target import Potential, Target
from cpsbs_jax.types import Choice, Hypotheses, Strategy

# For the rounding of a float32 sum of probabilities, and of its logarithm.
_SLACK, _LOG_SLACK = 1e-4, 1e-6
# Tokens in the children that a potential is given at once.
_TOKENS_AT_ONCE = 1 << 22
# Powers of the look-ahead, and the share of the beam that each chooses.
HEDGE = {0: 0.25, 1: 0.5, 2: 0.25}


class Steering(NamedTuple):
    state: Array  # [K]: of the constraint's automaton
    log_prob: Array  # [K]: with no constraint
    log_factor: Array  # [K]: φ
    log_guide: Array  # [K]: g
    log_dropped: Array  # the probability of the allowed children that were not kept

    @classmethod
    def start(cls, log_prob: Array) -> "Steering":
        state, ones = jnp.full(log_prob.shape, START, jnp.int32), jnp.zeros_like(log_prob)
        return cls(state, log_prob, ones, ones, jnp.float32(-jnp.inf))


class Factors(NamedTuple):
    """Of each child [K, V]."""

    log_factor: Array
    log_guide: Array


def factors(
    target: Target, strategy: Strategy, steering: Steering, beam: Hypotheses, log_probs: Array
) -> Factors:
    steps_left = beam.tokens.shape[1] - beam.step - 1
    if target.cut_counts:
        beam = beam._replace(ends=beam.ends | (steps_left == 0))
    lookahead = jnp.where(beam.ends | (steps_left > 0), 0.0, -jnp.inf).astype(jnp.float32)
    if target.constraint is not None:
        lookahead = target.constraint.log_lookahead_after(steering.state, steps_left)
    is_live = ((beam.log_prob > -jnp.inf) & ~beam.finished)[:, None]
    allowed = lookahead > -jnp.inf
    factor = 0.0 if target.potential is None else _of_children(target.potential, beam)
    factor = jnp.where(is_live, jnp.where(allowed, factor, -jnp.inf), steering.log_factor[:, None])
    guide = jnp.where(is_live & allowed & strategy.weighted, lookahead, 0)
    if strategy.takes_sizes and target.constraint is not None:
        parents = beam.log_weight - steering.log_factor - steering.log_guide
        guide = _hedged(guide, parents[:, None] + log_probs + factor)
    return Factors(factor, guide)


def _hedged(log_lookahead: Array, log_sizes: Array) -> Array:
    """A guide [K, V] that gives each power of the look-ahead its share of the beam's places.

    If the look-ahead guesses far too low for a state, the flat power still keeps prefixes in it.
    Otherwise a rare run would keep one with a huge weight, and the others would miss its mass.
    """
    parts = []
    for power, share in HEDGE.items():
        total = jax.nn.logsumexp(log_sizes + power * log_lookahead)
        parts.append(math.log(share) + power * log_lookahead - finite_or_zero(total))
    return functools.reduce(jnp.logaddexp, parts)


def steered(strategy: Strategy, steering: Steering, log_probs: Array, children: Factors) -> Array:
    """What the strategy sees in place of log_probs [K, V]."""
    gains = children.log_factor - steering.log_factor[:, None]
    gains += children.log_guide - steering.log_guide[:, None]
    sizes = jnp.where(log_probs > -jnp.inf, log_probs + gains, -jnp.inf)
    if strategy.takes_sizes or not strategy.weighted:
        return sizes
    total = jax.nn.logsumexp(sizes, axis=1, keepdims=True)
    return sizes - jnp.where(total > -jnp.inf, total, 0)


def follow(
    target: Target, steering: Steering, choice: Choice, log_probs: Array, children: Factors
) -> Steering:
    """The steering of the new beam."""
    parent, token, valid = choice[:3]
    state = steering.state[parent]
    if target.constraint is not None:
        state = target.constraint.follow(state, token)
    kept_rows = jnp.where(valid, parent, len(parent))
    # In logarithms, as a constraint can force tokens whose probability underflows.
    others = jnp.where(children.log_factor > -jnp.inf, log_probs, -jnp.inf)
    others = others.at[kept_rows, token].set(-jnp.inf, mode="drop")
    dropped = jax.nn.logsumexp(steering.log_prob + jax.nn.logsumexp(others, axis=1))
    return Steering(
        state=state,
        log_prob=jnp.where(valid, steering.log_prob[parent] + log_probs[parent, token], -jnp.inf),
        log_factor=jnp.where(valid, children.log_factor[parent, token], 0),
        log_guide=jnp.where(valid, children.log_guide[parent, token], 0),
        log_dropped=jnp.logaddexp(steering.log_dropped, dropped),
    )


def unsteered(steering: Steering, beam: Hypotheses) -> Hypotheses:
    """The beam with its true log-probabilities, and with weights for p(y)·φ(y)."""
    valid = beam.log_prob > -jnp.inf
    log_mass = steering.log_prob + steering.log_factor
    log_weight = jnp.where(valid, log_mass + (beam.log_weight - beam.log_prob), -jnp.inf)
    return beam._replace(log_prob=steering.log_prob, log_weight=log_weight)


def log_ceiling(target: Target, strategy: Strategy, steering: Steering) -> Array:
    """A sure upper bound on log Z: an accepted sequence was kept, or begins with a dropped one."""
    if target.potential is not None:
        return jnp.float32(jnp.inf)
    if not strategy.distinct:
        return jnp.float32(0)
    log_kept = jax.nn.logsumexp(steering.log_prob)
    return jnp.minimum(jnp.logaddexp(log_kept, steering.log_dropped) * (1 - _LOG_SLACK) + _SLACK, 0)


def _of_children(potential: Potential, beam: Hypotheses) -> Array:
    """log φ [K, V]; NaN where the function gives NaN or +inf."""
    (k, steps), vocabulary = beam.tokens.shape, beam.ends.shape[1]

    def of_child(place: Array) -> Array:
        parent, token = jnp.divmod(place, vocabulary)
        tokens = jnp.where(jnp.arange(steps) == beam.step, token, beam.tokens[parent])
        return jnp.asarray(potential(tokens, beam.step + 1, beam.ends[parent, token]), jnp.float32)

    places = jnp.arange(k * vocabulary, dtype=jnp.int32)
    at_once = min(_TOKENS_AT_ONCE // steps, places.size)
    log_factor = jax.lax.map(of_child, places, batch_size=at_once)
    return jnp.where(log_factor < jnp.inf, log_factor, jnp.nan).reshape(k, vocabulary)
