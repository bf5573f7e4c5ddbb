"""Estimates of the chance (12) that a run's final beam holds a given sequence."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.search.loop import decode
from cpsbs_jax.strategies import CPSBS, Hindsight
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, Decoder, PyTree, Strategy


def hindsight_of(strategy: Strategy) -> Hindsight:
    """The proposal (14) with the same weights as `strategy`."""
    if not isinstance(strategy, CPSBS):
        raise ValueError(f"hindsight sampling is defined for CPSBS, not {type(strategy).__name__}")
    return Hindsight(**{f.name: getattr(strategy, f.name) for f in dataclasses.fields(strategy)})


def hindsight_log_inclusion(
    decoder: Decoder,
    params: PyTree,
    inputs: PyTree,
    keys: Array,
    strategy: CPSBS,
    tokens: Array,
    target: Target | None = None,
) -> Array:
    """log π̂ [B, n] of (17) for tokens [B, n, T], from one forced run for each of keys [B, n, M].

    Each sequence runs to its end token, or to the length limit T. π̂ is unbiased; 1/π̂ is not.
    """
    examples, _, runs = keys.shape
    beams = decode(
        decoder,
        params,
        inputs,
        keys.reshape(examples, -1),
        hindsight_of(strategy),
        max_new_tokens=tokens.shape[-1],
        target=target,
        given=jnp.repeat(tokens, runs, axis=1),
    )
    return mean_log_inclusion(jax.tree.map(lambda x: x.reshape(*keys.shape, *x.shape[2:]), beams))


def mean_log_inclusion(forced: Beams) -> Array:
    """log π̂ [...] of (17), from the runs [..., M] of `hindsight_of` that held one sequence."""
    products = jnp.where(forced.failed, jnp.nan, forced.report["log_inclusion"])
    return jax.nn.logsumexp(products, axis=-1) - jnp.log(products.shape[-1])


def frequency_inclusion(beams: Beams, tokens: Array) -> Array:
    """π̂ [B, n] of (13): the share of the runs [B, M] that hold tokens [B, n, T], zero-padded."""
    same = (beams.tokens[:, None] == tokens[:, :, None, None]).all(axis=-1)
    return (same & beams.valid[:, None]).any(axis=-1).mean(axis=-1)
