"""What the losses take: references, or samples with their rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, Decoder, PyTree


class Pairs(NamedTuple):
    inputs: PyTree  # [B, ...]
    tokens: Array  # [B, T]: the references, each with its end token
    length: Array  # [B]


class Rollouts(NamedTuple):
    """R independent runs of a sampler on each input."""

    inputs: PyTree  # [B, ...]
    tokens: Array  # [B, R, K, T]
    length: Array  # [B, R, K]
    log_weight: Array  # [B, R, K]; −inf in an empty slot
    reward: Array  # [B, R, K]
    target: Target | None = None  # that they were drawn from, with numbers [B]
    context: Array | None = None  # [B, S], as for `decode`
    log_ratio: Array | None = None  # [B, R, K]: log p(y) − log p_start(y), for a penalty on KL

    @classmethod
    def of(cls, inputs: PyTree, beams: Beams, reward: Array) -> "Rollouts":
        """From the results of `decode` and their rewards [B, R, K]. It notes their target."""
        if beams.log_weight is None:
            raise ValueError("a search has no weights, so it gives no gradient; use a sampler")
        reward = jnp.where(beams.valid, reward, 0)
        # An input's runs all share these.
        drawn = beams.report.get("target"), beams.report.get("context")
        runs_axis = beams.length.ndim - 2
        drawn = jax.tree.map(lambda leaf: leaf.take(0, runs_axis), drawn)
        return cls(inputs, beams.tokens, beams.length, beams.log_weight, reward, *drawn)

    def target_or(self, given: Target | None, temperature: float | None) -> Target:
        """Of one input. What a loss was given wins over what the rollouts say."""
        target = given or self.target or Target()
        return target if temperature is None else target.replace(temperature=temperature)

    def scores(
        self, decoder: Decoder, params: PyTree, target: Target | None, temperature: float | None
    ) -> Array:
        """[B, R, K]: zero in value, with the gradient of log p(y)."""

        def of_input(one: Rollouts) -> Array:
            return one.log_probs(decoder, params, one.target_or(target, temperature))

        log_prob = jax.vmap(of_input)(self)
        # Rounding can put a sampled token just outside a truncation. It then has no gradient.
        log_prob = jnp.where(jnp.isneginf(log_prob), 0, log_prob)
        return log_prob - lax.stop_gradient(log_prob)

    def log_probs(self, decoder: Decoder, params: PyTree, target: Target) -> Array:
        """Of one input: log p(y) [R, K] under `target`."""
        inputs, context = jax.tree.map(lambda leaf: leaf[None], (self.inputs, self.context))
        tokens = self.tokens.reshape(1, -1, self.tokens.shape[-1])
        length = self.length.reshape(1, -1)
        log_probs, _ = sequence_log_probs(decoder, params, inputs, tokens, length, target, context)
        return log_probs.reshape(self.length.shape)

    def penalty(self, kl_weight: float) -> Array:
        """kl_weight·log_ratio [B, R, K]. As a cost of each output, it has the gradient of KL."""
        if not kl_weight:
            return jnp.zeros(self.length.shape, jnp.float32)
        if self.log_ratio is None:
            raise ValueError("kl_weight needs rollouts with a log_ratio")
        return kl_weight * jnp.where(
            self.log_weight == -jnp.inf, 0, lax.stop_gradient(self.log_ratio)
        )
