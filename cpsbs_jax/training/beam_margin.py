"""Beam-search optimisation (Wiseman and Rush 2016), with log-probabilities as the scores."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import largest
from cpsbs_jax.cps.draw import EMPTY
from cpsbs_jax.search.loop import decode
from cpsbs_jax.strategies.candidates import choose, flatten, possible
from cpsbs_jax.training.batches import Pairs
from cpsbs_jax.types import Choice, Decoder, Hypotheses, PyTree, Report, Strategy


class _Violations(NamedTuple):
    """Each rival left the reference after the last restart, so all of them fit in one row [T]."""

    rival: Array  # tokens
    rival_goes_on: Array  # False once that rival has ended
    covered: Array  # the step lies between a restart and the violation that followed it
    violated: Array  # the search restarted after this step


class _Search(NamedTuple):
    reference: Array  # [T]
    length: Array
    start: Array  # the first step since the last restart
    violations: _Violations


class _RestartingBeam(Strategy):
    """Beam search with the reference in slot 0. When it would fall off, it goes on alone."""

    margin: float = 1.0

    weighted = False

    def init(self, key: Array, given: tuple[Array, Array]) -> _Search:  # type: ignore[override]
        never = jnp.zeros(given[0].shape, bool)
        return _Search(*given, jnp.int32(0), _Violations(given[0], never, never, never))

    def select(
        self, key: Array, state: _Search, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, _Search]:
        t, at = hypotheses.step, jnp.arange(state.reference.size)
        wanted, last = state.reference[t], t + 1 == state.length
        scores = flatten(hypotheses.log_prob, log_probs)
        best, index = largest(scores.at[wanted].set(-jnp.inf), self.k)
        # On the way the reference need only stay on the beam. At its end it must lead.
        place = jnp.where(last, 0, self.k - 1)
        violated = (t < state.length) & (scores[wanted] < best[place] + self.margin)
        parent, token = jnp.divmod(index[place], log_probs.shape[1])
        rival_length = hypotheses.length[parent] + ~hypotheses.finished[parent]
        latest = _Violations(
            hypotheses.tokens[parent].at[t].set(token), at < rival_length, at >= 0, at == t
        )
        span = violated & (at >= state.start) & (at <= t)
        violations = jax.tree.map(
            lambda new, old: jnp.where(span, new, old), latest, state.violations
        )
        others = jnp.where(violated, EMPTY, possible(best, index)[:-1])
        kept = jnp.where(t + 1 >= state.length, EMPTY, jnp.concatenate([wanted[None], others]))
        start = jnp.where(violated, t + 1, state.start)
        return choose(kept, log_probs), state._replace(start=start, violations=violations)

    def report(self, state: _Search) -> Report:
        return {"own": state.violations._asdict()}


@dataclasses.dataclass(frozen=True)
class BeamMargin:
    """Σ (margin + log p(rival) − log p(reference)) over the steps where that is positive.

    The rival is the k-th best other prefix, or the best at the reference's last token. After
    each such step the search restarts from the reference.
    """

    decoder: Decoder
    k: int = 4
    margin: float = 1.0

    def __call__(self, params: PyTree, batch: Pairs) -> Array:
        beams = decode(
            self.decoder,
            lax.stop_gradient(params),
            batch.inputs,
            jax.random.split(jax.random.key(0), (len(batch.tokens), 1)),
            _RestartingBeam(self.k, self.margin),
            max_new_tokens=batch.tokens.shape[1],
            given=(batch.tokens[:, None], batch.length[:, None]),
        )
        violations = _Violations(
            **{name: value[:, 0] for name, value in beams.report["own"].items()}
        )
        losses = jax.vmap(self._one, (None, 0, 0, 0))(
            params, batch.inputs, batch.tokens, violations
        )
        return jnp.where(beams.failed[:, 0], jnp.nan, losses).mean()

    def _one(
        self, params: PyTree, inputs: PyTree, reference: Array, violations: _Violations
    ) -> Array:
        """Steps through the reference and its rivals side by side. What they share cancels."""
        shared, *first = self.decoder.prefill(params, inputs, reference.size)

        def step(both: PyTree, item: tuple[Array, Array, _Violations]) -> tuple[PyTree, Array]:
            (caches, logits), (t, wanted, now) = both, item
            tokens = jnp.stack([wanted, now.rival])
            log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))[jnp.arange(2), tokens]
            gap = jnp.where(now.rival_goes_on, log_probs[1], 0) - log_probs[0]
            both = jax.vmap(self.decoder.step, (None, None, 0, 0, None))(
                params, shared, caches, tokens, t
            )
            sides = jnp.array([0, 1]) * ~now.violated
            return jax.tree.map(lambda leaf: leaf[sides], both), jnp.where(now.covered, gap, 0)

        both = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), tuple(first))
        gaps = lax.scan(step, both, (jnp.arange(reference.size), reference, violations))[1]
        return gaps.sum() + self.margin * violations.violated.sum()
