"""The distribution that is sampled: the model, tempered, and truncated or stopped if asked."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from cpsbs_jax.common.arrays import BLOCK, blocks, largest, nucleus_floor
from cpsbs_jax.targets.constraints.constraint import Constraint
from cpsbs_jax.targets.processors import Processor

# (tokens [T], length, finished) -> log φ
Potential = Callable[[Array, Array, Array], Array | float]


class Target(struct.PyTreeNode):
    """p(token) ∝ exp(logit/temperature), then each truncation in turn, renormalised.

    The `processors` first change the logits, in their order. Each is a pure function
    `f(logits[V], tokens[T], length) -> logits[V]` of the output so far.

    A truncation keeps the most probable token, and every tie with the last one that it keeps.
    `stop` [states, V] is an automaton over tokens that starts in state 0; a sequence ends, as it
    does at an end token, on reaching state −1.

    Under a `constraint` or a `potential` the weights are those of p(y)·φ(y) with φ = 0 outside the
    constraint. They sum to an estimate of Z = Σ p(y)·φ(y). A sequence that the length limit cuts is
    judged as it stands, as if it had finished; with `cut_counts=False` it has φ = 0.
    """

    temperature: Array | float = 1.0
    top_k: int | None = struct.field(pytree_node=False, default=None)
    top_p: Array | float | None = None
    min_p: Array | float | None = None
    epsilon: Array | float | None = None
    stop: ArrayLike | None = None
    constraint: Constraint | None = None
    potential: Potential | None = struct.field(pytree_node=False, default=None)
    cut_counts: bool = struct.field(pytree_node=False, default=True)
    processors: Sequence[Processor] = struct.field(pytree_node=False, default=())

    def __post_init__(self) -> None:
        object.__setattr__(self, "processors", tuple(self.processors))  # `jit` hashes them

    @property
    def conditions(self) -> bool:
        return self.constraint is not None or self.potential is not None

    @property
    def reads_context(self) -> bool:
        return any(getattr(each, "reads_context", False) for each in self.processors)

    def of_tokens(self) -> "Target":
        """The part that gives each token its probability, with every number as an array."""
        plain = self.replace(stop=None, constraint=None, potential=None, cut_counts=True)
        return jax.tree.map(jnp.float32, plain)

    def processed(
        self, logits: Array, tokens: Array, length: Array, context: Array | None = None
    ) -> Array:
        """Logits [V] after the processors, for the prefix tokens[:length].

        `context` [S] is what comes before the output, padded on the left with −1.
        """
        tokens = jnp.where(jnp.arange(tokens.size) < length, tokens, 0).astype(jnp.int32)
        logits, length = logits.astype(jnp.float32), jnp.int32(length)
        for each in self.processors:
            if context is not None and getattr(each, "reads_context", False):
                after = each(logits, jnp.concatenate([context, tokens]), context.size + length)
            else:
                after = each(logits, tokens, length)
            if jnp.shape(after) != logits.shape:
                raise ValueError(
                    f"a processor must give logits {logits.shape}; got {jnp.shape(after)}"
                )
            logits = jnp.asarray(after, jnp.float32)
        return logits

    def log_probs(self, logits: Array) -> tuple[Array, Array]:
        """Log-probabilities [V], and c: a kept token's under the model is temperature·log p + c.

        Logits that are all −inf are a dead end: every log-probability is −inf, and so is c.
        """
        logits = logits.astype(jnp.float32)
        peak = jax.lax.stop_gradient(logits.max())
        scaled = (logits - peak) / self.temperature
        # From `scaled`, and not from the logits, so that one array is kept and not two.
        model_log_norm = jnp.log(jnp.exp(scaled * self.temperature).sum())
        if self.top_k is not None and self.top_k < logits.size:
            last = largest(jax.lax.stop_gradient(scaled), self.top_k)[0][-1]
            scaled = jnp.where(scaled >= last, scaled, -jnp.inf)
        if self.top_p is not None:
            mass = jnp.exp(jax.lax.stop_gradient(scaled))
            scaled = jnp.where(mass >= nucleus_floor(mass, self.top_p), scaled, -jnp.inf)
        if self.min_p is not None:
            scaled = jnp.where(scaled >= jnp.log(self.min_p), scaled, -jnp.inf)
        if self.epsilon is not None:
            floor = jnp.minimum(jnp.log(self.epsilon) + _log_norm(scaled), 0)
            scaled = jnp.where(scaled >= floor, scaled, -jnp.inf)
        log_norm = _log_norm(scaled)
        offset = self.temperature * log_norm - model_log_norm
        # A truncation's comparisons would hide a NaN logit.
        void = jnp.where(peak == -jnp.inf, -jnp.inf, jnp.nan).astype(jnp.float32)
        log_probs = jnp.where(jnp.isnan(offset), void, scaled - log_norm)
        return log_probs.astype(jnp.float32), jnp.where(jnp.isnan(offset), void, offset)

    def follow(self, state: Array, token: Array) -> tuple[Array, Array]:
        """Whether `token` stops a prefix in `state`, and the state after it. Both broadcast."""
        if self.stop is None:
            return jnp.zeros(jnp.broadcast_shapes(state.shape, token.shape), bool), state
        state = jnp.asarray(self.stop)[state, token]
        return state < 0, state

    def allows(self, tokens: np.ndarray, eos_ids: Sequence[int], limit: int) -> bool:
        """Whether a sequence ends at the last of these tokens [n] and no sooner, with φ > 0."""
        state, ends = 0, False
        for token in tokens:
            if ends:
                return False
            state = 0 if self.stop is None else np.asarray(self.stop)[state, token]
            ends = state < 0 or token in eos_ids
        cut_counts = len(tokens) == limit and (self.cut_counts or not self.conditions)
        if not (ends or cut_counts) or (self.constraint and not self.constraint.accepts(tokens)):
            return False
        if self.potential is None:
            return True
        padded = jnp.pad(jnp.asarray(tokens, jnp.int32), (0, limit - len(tokens)))
        return bool(self.potential(padded, jnp.int32(len(tokens)), jnp.bool(True)) > -jnp.inf)


@jax.custom_jvp
def _log_norm(gaps: Array) -> Array:
    """log Σ exp(gaps [V]) for gaps whose maximum is 0.

    Summing the other terms apart keeps 1 − p of the top token where p itself rounds to 1.
    """
    rows = blocks(gaps, BLOCK, -jnp.inf)
    sums = jnp.exp(rows).sum(axis=1)
    # Where that matters, the top token is in the block with the largest sum.
    largest_block = sums.argmax()
    mass = jnp.exp(rows[largest_block])
    top = jnp.floor(mass)
    others = sums.at[largest_block].set(0).sum() + (mass - top).sum()
    return jnp.log1p(others + (top.sum() - 1))


@_log_norm.defjvp
def _log_norm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    log_norm = _log_norm(*primals)
    return log_norm, (jnp.exp(primals[0] - log_norm) * tangents[0]).sum()
