"""Logits processors: pure functions `f(logits[V], tokens[T], length) -> logits[V]`.

`tokens[:length]` is the output so far. Give them as `Target(processors=(...))`, where they run in
order, before the temperature and the truncations. These four do what those of transformers do.

Example:
    >>> target = Target(0.7, processors=(RepetitionPenalty(1.2), NoRepeatNgram(3)))
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

__all__ = ["MinLength", "MinP", "NoRepeatNgram", "RepetitionPenalty"]

Processor = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class MinLength:
    """Bans the `eos_ids` until the output has `tokens` tokens."""

    tokens: int
    eos_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "eos_ids", tuple(map(int, self.eos_ids)))

    def __call__(self, logits: Array, tokens: Array, length: Array) -> Array:
        is_end = jnp.isin(jnp.arange(logits.size), jnp.array(self.eos_ids, jnp.int32))
        return jnp.where(is_end & (length < self.tokens), -jnp.inf, logits)


@dataclasses.dataclass(frozen=True)
class NoRepeatNgram:
    """Bans each token that would complete an n-gram of `size` tokens for the second time."""

    size: int

    # Where a context is given, `tokens` begins with it. Its padding is −1.
    reads_context: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"an n-gram has at least 1 token; got {self.size}")

    def __call__(self, logits: Array, tokens: Array, length: Array) -> Array:
        place = jnp.arange(tokens.size)
        repeats = (place >= self.size - 1) & (place < length)
        # The token at a place is banned if those before it are the latest ones.
        for back in range(1, min(self.size, tokens.size)):
            earlier = jnp.roll(tokens, back)
            repeats &= (earlier == tokens[length - back]) & (earlier >= 0)
        return logits.at[_where(repeats, tokens, logits.size)].set(-jnp.inf, mode="drop")


@dataclasses.dataclass(frozen=True)
class RepetitionPenalty:
    """Divides a positive logit by `penalty` if its token has occurred, and multiplies any other."""

    penalty: float

    reads_context: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not self.penalty > 0:
            raise ValueError(f"a repetition penalty is above 0; got {self.penalty}")

    def __call__(self, logits: Array, tokens: Array, length: Array) -> Array:
        seen = _where(jnp.arange(tokens.size) < length, tokens, logits.size)
        has_occurred = jnp.zeros(logits.size, bool).at[seen].set(True, mode="drop")
        factor = jnp.where(logits < 0, self.penalty, 1 / self.penalty)
        return jnp.where(has_occurred, logits * factor, logits)


@dataclasses.dataclass(frozen=True)
class MinP:
    """Bans each token with less than `share` of the likeliest one's probability.

    As a processor it acts before the temperature. `Target(min_p=...)` and the flag act after it.
    """

    share: float

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise ValueError(f"min-p lies from 0 to 1; got {self.share}")

    def __call__(self, logits: Array, tokens: Array, length: Array) -> Array:
        least = logits.max() + (math.log(self.share) if self.share else -math.inf)
        return jnp.where(logits < least, -jnp.inf, logits)


def _where(wanted: Array, tokens: Array, vocabulary: int) -> Array:
    """The wanted tokens, and an index past the vocabulary in place of the others."""
    return jnp.where(wanted & (tokens >= 0), tokens, vocabulary)
