"""Conditional Poisson stochastic beam search (Meister et al. 2021), and its hindsight proposal."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import largest, nucleus_floor
from cpsbs_jax.cps import design as designs
from cpsbs_jax.cps.draw import draw
from cpsbs_jax.cps.targets import log_odds
from cpsbs_jax.strategies.candidates import choose, flatten, pick
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Report, Strategy

# A prefix whose probability rounds to 1 gets these log-odds, in the draw and in π alike.
_MAX_LOG_ODDS = 69.0
_LOG_SMALL = math.log(1 / 64)


class CPSBS(Strategy):
    """Each beam is a conditional Poisson sample with w = (p/(1−p))^(1/weight_temperature): (3–5).

    The weight of a result is p(y) / ∏_t π_t(y≤t) along its own run. `keep_mass` is the paper's
    truncation to the candidates that hold that share of the step's mass, and biases estimates.
    """

    weight_temperature: Array | float = 1.0
    keep_mass: Array | float | None = None

    @property
    def unbiased(self) -> bool:
        # Annealing takes candidates with real mass below the least chance that a draw resolves.
        return self.keep_mass is None and bool(self.weight_temperature >= 1)

    def init(self, key: Array) -> PyTree:
        return jnp.float32(0)

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        log_prob, dropped = self.candidates(hypotheses, log_probs)
        # Exact log-odds of all K·V candidates would be the dearest pass. Only a few are large
        # enough to need them, and those are in the head, which holds at least 64.
        log_weights = _small_log_odds(log_prob) / self.weight_temperature
        head, head_index, tail = designs.split(log_weights, self.k)
        likely = pick(hypotheses.log_prob, log_probs, head_index)
        head = jnp.where((head > -jnp.inf) & (likely > _LOG_SMALL), self.weigh(likely), head)
        design = designs.from_parts(jnp.minimum(head, designs.HUGE), head_index, tail, self.k)
        index = draw(key, design)
        log_inclusion = designs.log_inclusion_at(design, index, design.tilted(log_weights[index]))
        log_weight = pick(hypotheses.log_weight, log_probs, index) - log_inclusion
        return choose(index, log_probs, log_weight), state + dropped

    def report(self, state: PyTree) -> Report:
        return {} if self.keep_mass is None else {"dropped_mass": state}

    def weigh(self, log_prob: Array) -> Array:
        """log w of candidates with these log-probabilities."""
        return log_odds(log_prob, _MAX_LOG_ODDS) / self.weight_temperature

    def candidates(self, hypotheses: Hypotheses, log_probs: Array) -> tuple[Array, Array]:
        """Log-probabilities [K·V], −inf where cut, and an estimate of the mass that was cut."""
        log_prob = flatten(hypotheses.log_prob, log_probs)
        if self.keep_mass is None:
            return log_prob, jnp.float32(0)
        best = largest(log_prob, self.k)[0]
        mass = jnp.exp(log_prob - best[0])
        kept = (mass >= nucleus_floor(mass, self.keep_mass)) | (log_prob >= best[-1])
        dropped = jnp.where(kept, 0, jnp.exp(flatten(hypotheses.log_weight, log_probs))).sum()
        return jnp.where(kept, log_prob, -jnp.inf), dropped


def _small_log_odds(log_prob: Array) -> Array:
    """log(p/(1−p)) = log p + p + p²/2 + …: increasing, and exact in float32 for p ≤ 1/64."""
    p = jnp.exp(log_prob)
    return log_prob + p * (1 + p * (1 / 2 + p * (1 / 3 + p / 4)))


class _Forced(NamedTuple):
    tokens: Array  # [T]
    slot: Array
    log_inclusion: Array


class Hindsight(CPSBS):
    """The proposal (14): CPSBS given that every beam holds the prefix of one sequence.

    `decode` takes that sequence as `given` [B, R, T], and reports ∏_t π_t of (15) and (17), from
    the unforced weights, as "log_inclusion". The results carry no estimator weights.
    """

    weighted = False

    @property
    def unbiased(self) -> bool:
        return False

    def init(self, key: Array, tokens: Array) -> _Forced:  # type: ignore[override]
        return _Forced(tokens, jnp.int32(0), jnp.float32(0))

    def select(
        self, key: Array, state: _Forced, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, _Forced]:
        token = jnp.where(hypotheses.finished[state.slot], 0, state.tokens[hypotheses.step])
        forced = state.slot * log_probs.shape[1] + token
        log_weights = self.weigh(self.candidates(hypotheses, log_probs)[0])
        design = designs.build(log_weights, self.k)
        tilted = design.tilted(log_weights[forced])
        log_inclusion = designs.log_inclusion_at(design, forced[None], tilted[None])[0]
        log_inclusion = jnp.where(log_weights[forced] > -jnp.inf, log_inclusion, -jnp.inf)
        index = draw(key, designs.build(log_weights.at[forced].set(jnp.inf), self.k))
        slot = jnp.argmax(index == forced).astype(jnp.int32)
        state = _Forced(state.tokens, slot, state.log_inclusion + log_inclusion)
        return choose(index, log_probs, jnp.zeros(self.k)), state

    def report(self, state: _Forced) -> Report:
        return {"log_inclusion": state.log_inclusion}
