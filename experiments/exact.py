"""Enumerable models, and every run that CPSBS can make on one, in float64."""

import itertools
import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax import Beams, Strategy, Target, decode
from cpsbs_jax.models import ToyDecoder

Tokens = tuple[int, ...]
# A run's probability, and for each of its results ∏_t π_t.
Run = tuple[float, dict[Tokens, float]]


def every_run(log_probs: dict[Tokens, float], k: int) -> list[Run]:
    """All runs of width k with the paper's weights, for a model given as its sequences."""
    mass: dict[Tokens, float] = defaultdict(float)
    for tokens, log_prob in log_probs.items():
        for length in range(1, len(tokens) + 1):
            mass[tokens[:length]] += math.exp(log_prob)
    runs: list[Run] = [(1.0, {(): 1.0})]
    for _ in range(max(map(len, log_probs))):
        following = []
        for chance, beam in runs:
            products = {y: beam[y[:-1]] for y in mass if y[:-1] in beam}
            products |= {y: product for y, product in beam.items() if y in log_probs}
            sets = list(itertools.combinations(products, min(k, len(products))))
            scores = np.array([math.prod(mass[y] / (1 - mass[y]) for y in s) for s in sets])
            shares = scores / scores.sum()
            pi = {y: shares[[y in s for s in sets]].sum() for y in products}
            for members, share in zip(sets, shares, strict=True):
                following.append((chance * share, {y: products[y] * pi[y] for y in members}))
        runs = following
    return runs


def inclusion(runs: list[Run], tokens: Tokens) -> float:
    """π_P of (12)."""
    return sum(chance for chance, results in runs if tokens in results)


def toy_runs(
    toy: ToyDecoder, params: Array, strategy: Strategy, temperature: float, count: int, seed: int
) -> Beams:
    """`count` runs on the input of zeros, as NumPy arrays [count, ...]."""
    keys = jax.random.split(jax.random.key(seed), (1, count))
    inputs, target = jnp.zeros((1, toy.vocabulary)), Target(temperature)
    beams = decode(toy, params, inputs, keys, strategy, max_new_tokens=toy.depth, target=target)
    return jax.tree.map(lambda leaf: np.asarray(leaf[0]), beams)


def padded(sequences: list[Tokens], size: int) -> np.ndarray:
    return np.array([tokens + (0,) * (size - len(tokens)) for tokens in sequences], np.int32)


def matches(tokens: np.ndarray) -> np.ndarray:
    """A reward for tokens [..., T]: the share of places at which they read 1, 2, 3, 1, 2, …"""
    return (tokens == np.arange(tokens.shape[-1]) % 3 + 1).mean(axis=-1)
