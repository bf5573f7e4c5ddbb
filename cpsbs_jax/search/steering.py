"""Decoding under a constraint or a potential, with weights that undo the steering.

Each prefix has a factor ψ: zero outside the constraint, the potential's value, and for a sampler a
look-ahead that ends at 1. A strategy sees p(token)·ψ(child)/ψ(parent) in place of p(token). One
that `takes_sizes` sees that as it is, and any other sees it renormalised, as a model of its own.
Either way the beam's `log_prob` is the sum of what the strategy saw, and the true one is kept here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.targets.constraints.constraint import START
from cpsbs_jax.targets.target import Potential, Target
from cpsbs_jax.types import Choice, Hypotheses, Strategy

# For the rounding of a float32 sum of probabilities, and of its logarithm.
_SLACK, _LOG_SLACK = 1e-4, 1e-6
# Tokens in the children that a potential is given at once.
_TOKENS_AT_ONCE = 1 << 22


class Steering(NamedTuple):
    state: Array  # [K]: of the constraint's automaton
    log_prob: Array  # [K]: with no constraint
    log_factor: Array  # [K]: ψ
    log_dropped: Array  # the probability of the allowed children that were not kept

    @classmethod
    def start(cls, log_prob: Array) -> "Steering":
        state = jnp.full(log_prob.shape, START, jnp.int32)
        return cls(state, log_prob, jnp.zeros_like(log_prob), jnp.float32(-jnp.inf))


def log_factors(target: Target, strategy: Strategy, steering: Steering, beam: Hypotheses) -> Array:
    """log ψ of each child [K, V]."""
    steps_left = beam.tokens.shape[1] - beam.step - 1
    if target.cut_counts:
        beam = beam._replace(ends=beam.ends | (steps_left == 0))
    factors = jnp.where(beam.ends | (steps_left > 0), 0.0, -jnp.inf).astype(jnp.float32)
    if target.constraint is not None:
        factors = target.constraint.log_factors(steering.state, steps_left, strategy.weighted)
    if target.potential is not None:
        potential = _of_children(target.potential, beam)
        factors += jnp.where(factors > -jnp.inf, potential, 0)
    is_live = (beam.log_prob > -jnp.inf) & ~beam.finished
    return jnp.where(is_live[:, None], factors, steering.log_factor[:, None])


def steered(strategy: Strategy, steering: Steering, log_probs: Array, factors: Array) -> Array:
    """What the strategy sees in place of log_probs [K, V]."""
    gains = factors - steering.log_factor[:, None]
    sizes = jnp.where(log_probs > -jnp.inf, log_probs + gains, -jnp.inf)
    if strategy.takes_sizes or not strategy.weighted:
        return sizes
    total = jax.nn.logsumexp(sizes, axis=1, keepdims=True)
    return sizes - jnp.where(total > -jnp.inf, total, 0)


def follow(
    target: Target, steering: Steering, choice: Choice, log_probs: Array, factors: Array
) -> Steering:
    """The steering of the new beam."""
    parent, token, valid = choice[:3]
    state = steering.state[parent]
    if target.constraint is not None:
        state = target.constraint.follow(state, token)
    kept_rows = jnp.where(valid, parent, len(parent))
    # In logarithms, as a constraint can force tokens whose probability underflows.
    others = jnp.where(factors > -jnp.inf, log_probs, -jnp.inf)
    others = others.at[kept_rows, token].set(-jnp.inf, mode="drop")
    dropped = jax.nn.logsumexp(steering.log_prob + jax.nn.logsumexp(others, axis=1))
    return Steering(
        state=state,
        log_prob=jnp.where(valid, steering.log_prob[parent] + log_probs[parent, token], -jnp.inf),
        log_factor=jnp.where(valid, factors[parent, token], 0),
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
    found = jax.nn.logsumexp(steering.log_prob)
    return jnp.minimum(jnp.logaddexp(found, steering.log_dropped) * (1 - _LOG_SLACK) + _SLACK, 0)


def _of_children(potential: Potential, beam: Hypotheses) -> Array:
    """log φ [K, V]; NaN where the function gives NaN or +inf."""
    (k, steps), vocabulary = beam.tokens.shape, beam.ends.shape[1]

    def of_child(place: Array) -> Array:
        parent, token = jnp.divmod(place, vocabulary)
        tokens = jnp.where(jnp.arange(steps) == beam.step, token, beam.tokens[parent])
        return jnp.asarray(potential(tokens, beam.step + 1, beam.ends[parent, token]), jnp.float32)

    places = jnp.arange(k * vocabulary, dtype=jnp.int32)
    found = jax.lax.map(of_child, places, batch_size=min(_TOKENS_AT_ONCE // steps, places.size))
    return jnp.where(found < jnp.inf, found, jnp.nan).reshape(k, vocabulary)
