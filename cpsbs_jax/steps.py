"""A run, one step at a time, with no model: you supply the logits, and reorder your own cache.

All three functions are pure and written for one run, so they work under `jit` and `vmap`. With the
same key they make the same choices as `decode`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cpsbs_jax.common import programs
from cpsbs_jax.search import steps
from cpsbs_jax.search.steps import Move, PerToken, Prediction, Rules, Run
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, PyTree, Strategy

__all__ = ["Move", "State", "advance", "finish", "init"]


class State(NamedTuple):
    """A run between two steps. Read it through the properties."""

    rules: Rules
    run: Run

    @property
    def tokens(self) -> Array:
        """Each slot's prefix [K, T], then zeros."""
        return self.run.hypotheses.tokens

    @property
    def step(self) -> Array:
        """The number of steps so far, which is the length of each live prefix."""
        return self.run.hypotheses.step

    @property
    def live(self) -> Array:
        """The slots [K] whose logits the next step reads."""
        return self.run.live

    @property
    def done(self) -> Array:
        """Whether no slot is live."""
        return ~self.run.live.any(axis=-1)


def init(
    key: Array,
    strategy: Strategy,
    *,
    max_new_tokens: int,
    eos_ids: Sequence[int],
    target: Target | None = None,
    per_token: PerToken | None = None,
    given: PyTree = None,
    context: Array | None = None,
) -> State:
    """Starts a run, with the empty prefix in slot 0.

    Args:
        key: One key from `jax.random.key`.
        strategy: How the next beam of K is chosen.
        max_new_tokens: T. A sequence is cut there.
        eos_ids: The tokens that end a sequence.
        target: The distribution; by default, softmax(logits).
        per_token: `(log_probs[V], None) -> [V] or [V, D]`. Asks for the stepwise estimate of
            E[Σ_t per_token(y_t)]. Its shape is known only after the first step.
        given: For a strategy whose `init` takes a second argument.
        context: [S], as for `decode`.
    """
    rules = Rules(strategy, target or Target(), tuple(map(int, eos_ids)), max_new_tokens, per_token)
    rules.check()
    given = given if context is None else steps.WithContext(jnp.asarray(context, jnp.int32), given)
    stepwise = None if per_token is None else jnp.float32(0)
    return State(rules, steps.init(rules, key, given, stepwise=stepwise))


@jax.jit
def advance(state: State, logits: ArrayLike) -> tuple[State, Move]:
    """Chooses the next beam. Once the run is done, this changes nothing.

    Args:
        state: From `init` or an earlier step.
        logits: [K, V], for the token after each slot's prefix; rows that are not live are ignored.
            At the first step, one row [V] or [1, V] is enough.

    Returns:
        The new state, and the move: `cache = cache[move.parent]`, then feed `move.token`.
    """
    programs.make_room()
    rules, run = state
    k, rows = rules.strategy.k, jnp.atleast_2d(logits)
    if rows.ndim != 2 or len(rows) not in (1, k):
        raise ValueError(f"expected logits [{k}, V], one row for each slot; got {rows.shape}")

    def for_slot(logits: Array, live: Array) -> Prediction:
        return steps.or_idle(steps.predict(rules, logits), live)

    seen = jax.vmap(for_slot)(jnp.broadcast_to(rows, (k, rows.shape[1])), run.live)
    moved = steps.advance(rules, run, seen)
    stayed = run, Move(jnp.arange(k, dtype=jnp.int32), jnp.zeros(k, jnp.int32), run.live)
    run, move = jax.tree.map(lambda old, new: jnp.where(state.done, old, new), stayed, moved)
    return State(rules, run), move


@jax.jit
def finish(state: State) -> Beams:
    """The results of `state`, most probable first, with no leading axes.

    For a sampler, Σ exp(log_weight)·f(y) over the valid slots estimates E[f(y)].
    """
    return steps.finish(*state)
