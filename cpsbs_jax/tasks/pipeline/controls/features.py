"""Control variates from the next-token distribution.

For any feature φ of a prefix and its next token, Σ_t (φ(y_t) − E[φ | prefix]) has the mean zero.
The expectation is exact, as the whole distribution is at hand. So any multiple of that sum can be
taken from f(y) with no bias, as long as the multiple does not depend on the run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.search.chunks import take, update_live, zeros
from cpsbs_jax.strategies.floor_pivotal import FloorAndWanted, FloorPivotal
from cpsbs_jax.tasks.pipeline.controls import matching
from cpsbs_jax.tasks.pipeline.controls.matching import Progress, Reference
from cpsbs_jax.types import Choice, Hypotheses, PyTree, Report

GENERAL = ("log_prob", "words", "characters", "ends", "ends_early")
WITH_REFERENCE = ("likeliest", "ends_excess", "words_in_excess", "log_prob_early", *matching.NAMES)
NAMES = (*GENERAL, *WITH_REFERENCE)
_ROWS_AT_ONCE = 8


class _Tracked(NamedTuple):
    selection: PyTree  # the state of `FloorPivotal`
    reference: Reference
    progress: Progress
    sums: Array  # [K, D]


class _Expected(NamedTuple):
    """What takes a pass over the vocabulary, for each prefix."""

    features: Array  # [K, 4]: the means of log p, words, characters and ending
    best: Array  # [K]: the largest log p
    best_mass: Array  # [K]: of the tokens that have it


def token_sizes(token_bytes: Sequence[bytes]) -> np.ndarray:
    """For each token, whether it opens a word, and its bytes that are not spaces: [2, V]."""
    sizes = [(piece[:1].isspace(), len(piece.strip())) for piece in token_bytes]
    return np.array(sizes, np.float32).T


class Controlled(FloorPivotal):
    """`FloorPivotal`, which also reports each sequence's centred sums of features.

    They are the GENERAL ones, or all the NAMES if it `compares` with a reference.
    """

    sizes: Array | np.ndarray = struct.field(kw_only=True)  # from `token_sizes`
    compares: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    def init(self, key: Array, given: tuple[FloorAndWanted, Reference]) -> _Tracked:  # type: ignore[override]
        floor_and_wanted, reference = given
        sums = jnp.zeros((self.k, len(NAMES if self.compares else GENERAL)), jnp.float32)
        selection = super().init(key, floor_and_wanted)
        return _Tracked(selection, reference, Progress.start(self.k, reference), sums)

    def select(
        self, key: Array, state: _Tracked, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, _Tracked]:
        choice, selection = super().select(key, state.selection, hypotheses, log_probs)
        reference, progress = state.reference, state.progress
        with jax.named_scope("controls"):
            expected = self._expected(hypotheses, log_probs)
            terms = self._general(hypotheses, log_probs, choice, expected)
            if self.compares:
                more, progress = self._against_reference(
                    state, hypotheses, log_probs, choice, terms, expected
                )
                terms = jnp.concatenate([terms, more], axis=1)
        grows = (choice.valid & ~hypotheses.finished[choice.parent])[:, None]
        sums = state.sums[choice.parent] + jnp.where(grows, terms, 0).astype(jnp.float32)
        return choice, _Tracked(selection, reference, progress, sums)

    def report(self, state: _Tracked) -> Report:
        return super().report(state.selection)

    def report_slots(self, state: _Tracked) -> Report:
        return {"own": {"sums": state.sums}}

    def _expected(self, beam: Hypotheses, log_probs: Array) -> _Expected:
        """For the live slots alone, and a few at a time, so that they stay in a CPU's cache."""

        def of_slot(slot: Array, _: object = None) -> _Expected:
            row = log_probs[slot]
            probs, best = jnp.exp(row), row.max()
            sizes = jnp.dot(self.sizes, probs, precision="highest")
            mean_log_prob = jnp.where(probs > 0, probs * row, 0).sum()
            ends = jnp.where(beam.ends[slot], probs, 0).sum()
            features = jnp.stack([mean_log_prob, *sizes, ends])
            return _Expected(features, best, jnp.where(row == best, probs, 0).sum())

        blank = zeros(jax.eval_shape(of_slot, jnp.int32(0)), self.k)
        live = (beam.log_prob > -jnp.inf) & ~beam.finished
        chunk = _ROWS_AT_ONCE if tuning().piecewise else self.k
        return update_live(of_slot, blank, live, chunk)

    def _general(
        self, beam: Hypotheses, log_probs: Array, choice: Choice, expected: _Expected
    ) -> Array:
        """The centred GENERAL features [K, D] of the chosen tokens."""
        parent, token = choice[:2]
        sizes = jnp.asarray(self.sizes)[:, token]
        taken = jnp.stack([log_probs[parent, token], *sizes, beam.ends[parent, token]])
        log_prob, words, characters, ends = taken - expected.features[parent].T
        steps_left = 1 - beam.step / beam.tokens.shape[1]
        return jnp.stack([log_prob, words, characters, ends, ends * steps_left], axis=1)

    def _against_reference(
        self,
        state: _Tracked,
        beam: Hypotheses,
        log_probs: Array,
        choice: Choice,
        general: Array,
        expected: _Expected,
    ) -> tuple[Array, Progress]:
        """The centred WITH_REFERENCE features [K, D], and each new slot's progress."""
        reference, (parent, token) = state.reference, choice[:2]
        claims, table = jax.vmap(matching.features, (None, 0, None))(
            reference, state.progress, beam.step
        )
        mean = _weighted_sums(jnp.exp(log_probs[:, reference.ids]), table)
        taken = _weighted_sums(reference.ids == token[:, None], table[parent])
        progress = jax.vmap(matching.follow, (None, 0, 0, 0))(
            reference, take(state.progress, parent), claims[parent], token
        )

        likeliest = (log_probs[parent, token] == expected.best[parent]) - expected.best_mass[parent]
        log_prob, words, _, ends, _ = general.T
        length = jnp.maximum((reference.ids >= 0).sum(), 1)
        # How far the prefix is ahead of the place that it has reached in the reference.
        ahead = jnp.clip(beam.step - state.progress.cursor[parent], -3, 3) / 3
        dense = [
            likeliest,
            ends * jnp.clip(beam.step - length, -length, length),
            words * ahead,
            log_prob * jnp.maximum(1 - beam.step / length, 0),
        ]
        return jnp.concatenate([jnp.stack(dense, axis=1), taken - mean[parent]], axis=1), progress


def _weighted_sums(weights: Array, table: Array) -> Array:
    """Σ_s weights[k, s]·table[k, s, d]."""
    return jnp.einsum("ks,ksd->kd", weights.astype(table.dtype), table, precision="highest")
