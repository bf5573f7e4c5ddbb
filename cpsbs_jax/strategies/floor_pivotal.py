"""Pivotal beams that use only as many slots as a floor on the weight asks for."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.strategies.answer_paths import Onward, Paths, Trail
from cpsbs_jax.strategies.candidates import choose, flatten, pick
from cpsbs_jax.strategies.pivotal import Pivotal, Sizes
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Report

# A wanted prefix is kept for sure down to this share of the floor. Below it, it adds no variance
# that is worth a slot.
_WANTED_DOWN_TO = 1 / 256
# A log-size that outweighs all of a beam, whose sizes sum to 1.
_SURE = 20.0
# With one place the beam would be a single plain sample, however small the rest of the mass.
_LEAST_PLACES = 2


class FloorAndWanted(NamedTuple):
    """What one run is given."""

    floor: Array | np.ndarray  # ε, or 0 to use all k slots
    wanted: Array | np.ndarray  # [S, L]: sequences to keep for sure, padded with −1; S may be 0
    paths: Paths | None = None  # any other prefixes that could still become a right answer


class _State(NamedTuple):
    given: FloorAndWanted
    places: Array  # for the candidates that are not wanted
    trail: Trail | None


class FloorPivotal(Pivotal):
    """Takes each candidate with a chance of about min(1, size/ε), in at most k slots.

    `Pivotal` fills its k slots from the first step, mostly with prefixes that it later drops. Here
    a prefix gets a slot only at the weight that it will keep, so a peaked input needs few slots.
    A prefix of a `wanted` sequence, such as a gold answer, is not left to chance, and nor is one
    on the `paths`. The weights still sum to 1.
    """

    def init(self, key: Array, given: FloorAndWanted) -> _State:  # type: ignore[override]
        trail = given.paths and Trail.start(given.paths, self.k)
        return _State(given, jnp.int32(_LEAST_PLACES), trail)

    def report(self, state: PyTree) -> Report:
        return {"could_be_right": state.trail.dropped} if state.trail else {}

    def select(
        self, key: Array, state: PyTree, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, PyTree]:
        log_floor = jnp.log(jnp.maximum(state.given.floor, 1e-30))
        log_sizes = flatten(hypotheses.log_weight, log_probs)
        onward = state.trail and Onward.of(state.given.paths, state.trail, hypotheses, log_probs)
        sure = self._sure(state.given, onward, hypotheses, log_probs)
        sizes = Sizes.of(log_sizes.at[sure].set(_SURE, mode="drop"), self.k)

        is_sure = sizes.head == _SURE
        shares = jnp.where(is_sure, 0, jnp.exp(jnp.minimum(sizes.head - log_floor, 0)))
        asked = jnp.minimum(shares.sum() + jnp.exp(sizes.log_tail - log_floor), self.k)
        asked = jnp.where(state.given.floor > 0, asked, self.k)
        # Giving a place up again would drop a prefix that has been paid for.
        places = jnp.maximum(state.places, jnp.ceil(asked - 1e-3).astype(jnp.int32))
        index, log_least = self.draw(key, sizes, jnp.minimum(places + is_sure.sum(), self.k))

        log_size = pick(hypotheses.log_weight, log_probs, index)
        log_weight = jnp.where(jnp.isin(index, sure), log_size, jnp.maximum(log_size, log_least))
        choice = choose(index, log_probs, log_weight)
        trail = onward and onward.after(state.trail, hypotheses, choice)
        return choice, state._replace(places=places, trail=trail)

    def _sure(
        self, given: FloorAndWanted, onward: Onward | None, beam: Hypotheses, log_probs: Array
    ) -> Array:
        """The candidates to keep for sure, and K·V in place of a missing one."""
        if not len(given.wanted):
            return jnp.zeros(0, jnp.int32)
        floor, most = jnp.where(given.floor > 0, given.floor, 1 / self.k), self.k // 2
        index, follows = _following(given.wanted, beam, log_probs.shape[1])
        if onward is not None:  # most of these turn out wrong, so they get fewer slots
            parent, token, is_on_a_path = onward.heaviest(beam, self.k // 4)
            index = jnp.append(index, parent * log_probs.shape[1] + token)
            follows = jnp.append(follows, is_on_a_path)
        log_size = pick(beam.log_weight, log_probs, index)
        counts = follows & (log_size > jnp.log(_WANTED_DOWN_TO * floor))
        counts &= ~jnp.tril((index[:, None] == index) & counts, -1).any(axis=1)
        # They get up to half of the slots: the wanted sequences first, and the likeliest first.
        is_only_on_a_path = jnp.arange(len(index)) >= len(given.wanted)
        best = jnp.lexsort((-log_size, is_only_on_a_path, ~counts))[:most]
        return jnp.where(counts, index, log_probs.size)[best]


def _following(
    wanted: Array | np.ndarray, beam: Hypotheses, vocabulary: int
) -> tuple[Array, Array]:
    """The candidate [S] that goes on with each wanted sequence, and whether there is one."""
    wanted = jnp.asarray(wanted)[:, : beam.tokens.shape[1]]
    length = wanted.shape[1]
    tokens, written = beam.tokens[:, :length], jnp.arange(length) < beam.length[:, None]
    follows = ((tokens == wanted[:, None]) | ~written).all(axis=2)  # [S, K]
    follows &= (beam.log_prob > -jnp.inf) & (beam.length <= length)
    parent = jnp.argmax(follows, axis=1).astype(jnp.int32)
    # A finished sequence has one child, token 0.
    following = wanted.at[:, beam.step].get(mode="fill", fill_value=-1)
    token = jnp.where(beam.finished[parent], 0, following)
    return parent * vocabulary + token, follows.any(axis=1) & (token >= 0)
