"""Arithmetic sampling (Vilnis et al. 2023)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import takes_first, uniform
from cpsbs_jax.cps import tree
from cpsbs_jax.strategies.ancestral import Ancestral
from cpsbs_jax.types import Choice, Hypotheses

# Once an interval is this narrow, half of a float32 code's bits are spent.
_SPENT = 2.0**-12


class _Codes(NamedTuple):
    position: Array  # [K], in [0, 1] within the current interval
    width: Array  # [K]: that interval's share of the whole


class Arithmetic(Ancestral):
    """Decodes k evenly spaced points of [0, 1) with one random offset; each weighs 1/k.

    Given its prefix, a code is uniform in its interval. So where its bits run out, fresh uniforms
    take over with no change to its distribution; by then no other code shares the interval.
    """

    def init(self, key: Array) -> _Codes:
        position = (jnp.arange(self.k) + uniform(key)) / self.k
        return _Codes(position, jnp.ones_like(position))

    def select(
        self, key: Array, state: _Codes, hypotheses: Hypotheses, log_probs: Array
    ) -> tuple[Choice, _Codes]:
        def narrow(codes: _Codes, left: Array, right: Array, u: Array) -> tuple[Array, _Codes]:
            point = codes.position * (left + right)
            goes_left = jnp.where(codes.width > _SPENT, point < left, takes_first(u, left, right))
            goes_left |= right == 0
            side = jnp.where(goes_left, left, right)
            position = jnp.clip((point - jnp.where(goes_left, 0, left)) / side, 0, 1)
            return goes_left, _Codes(position, codes.width * side / (left + right))

        forest, parent = tree.build_forest(jnp.exp(log_probs)), self.parents(hypotheses)
        token, state = tree.descend(
            uniform(key, (forest.depth, self.k)), forest, parent, state, narrow
        )
        return self.choice(parent, token), state
