"""How far back a layer attends, and how its rotary positions turn."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Stands for −inf in a bias that may hide every key of a block.
HIDDEN = -1e30


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Span:
    window: int | None = None  # a token sees this many, itself among them
    theta: float = 10_000.0
    slowing: float = 1.0  # rotary scaling divides the frequencies by this
    # Llama 3 slows those below the first of these, and not those above the second.
    ramp: tuple[float, float] | None = None

    def frequencies(self, half: int) -> np.ndarray:
        """Radians for each position, in each of a head's `half` planes."""
        plain = self.theta ** (-np.arange(half) / half)
        kept = np.interp(plain, self.ramp, (0, 1)) if self.ramp else 0
        return (plain * (kept + (1 - kept) / self.slowing)).astype(np.float32)

    def rotate(self, x: Array, positions: Array) -> Array:
        """Rotary positions on x [n, heads, d], pairing the two halves of d."""
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * self.frequencies(half)
        cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def limit(self, bias: Array, queries: Array, keys: Array) -> Array:
        """A bias [n, heads, s] between positions, with the keys outside the window hidden."""
        if self.window is None:
            return bias
        near = queries[:, None, None] - keys < self.window
        return jnp.where(near, bias, HIDDEN)
