"""Small models for the tests. Their shapes are shared, so that compiled programs are too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from cpsbs_jax import Target, decode, strategies
from cpsbs_jax.estimators import stepwise
from cpsbs_jax.models import ToyDecoder

K, RUNS = 3, 20_000
TOY = ToyDecoder(vocabulary=4, depth=3)
PARAMS = np.random.default_rng(0).normal(size=(21, 4)).astype(np.float32)

SAMPLERS = {
    "cpsbs": strategies.CPSBS,
    "calibrated": strategies.Calibrated,
    "pivotal": strategies.Pivotal,
    "pivotal_plain": functools.partial(strategies.Pivotal, stratify=False),
    "sbs": strategies.StochasticBeam,
    "sum_and_sample": strategies.SumAndSample,
    "ancestral": strategies.Ancestral,
    "arithmetic": strategies.Arithmetic,
}
STRATEGIES = SAMPLERS | {
    "beam": strategies.BeamSearch,
    "diverse_beam": strategies.DiverseBeam,
    "scored_beam": strategies.ScoredBeam,
}


@dataclasses.dataclass(frozen=True)
class Clock:
    """Logits params[t, last token] for token t, so that long sequences have known expectations."""

    eos_ids: tuple[int, ...] = (0,)

    def prefill(self, params, inputs, max_steps):
        return inputs, jnp.float32(0), params[0, 0] + inputs

    def step(self, params, shared, cache, token, t):
        return cache, params[t + 1, token] + shared


def entropy_and_length(log_probs, cache):
    return jnp.stack(
        [stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)], axis=1
    )


def run(strategy, params=PARAMS, temperature=1.0, decoder=TOY, runs=RUNS, steps=None, **more):
    """Results [runs, ...] in NumPy, for the input of zeros."""
    beams = decode(
        decoder,
        params,
        jnp.zeros((1, params.shape[-1])),
        jax.random.split(jax.random.key(0), (1, runs)),
        strategy,
        max_new_tokens=steps or decoder.depth,
        target=Target(temperature, **more.pop("truncation", {})),
        per_token=entropy_and_length if strategy.weighted else None,
        **more,
    )
    return jax.tree.map(lambda leaf: np.asarray(leaf[0]), beams)


def sequences(beams):
    """Each run's results, as tuples of tokens."""
    parts = beams.tokens.tolist(), beams.length.tolist(), beams.valid.tolist()
    return [
        [tuple(tokens[:length]) for tokens, length, valid in zip(*one, strict=True) if valid]
        for one in zip(*parts, strict=True)
    ]


def weights_by_sequence(beams, support):
    """The weight [runs, sequences] that each run gives each sequence; its mean should be p."""
    place = {tokens: i for i, tokens in enumerate(support)}
    table = np.zeros((len(beams.valid), len(place)))
    for row, found, weights in zip(table, sequences(beams), np.exp(beams.log_weight), strict=True):
        for tokens, weight in zip(found, weights, strict=False):
            row[place[tokens]] += weight
    return table


def plain_beam_search(log_probs, k):
    """Beam search in Python, on a model given as {sequence: log p}."""
    mass = {}
    for tokens, log_prob in log_probs.items():
        for n in range(1, len(tokens) + 1):
            mass[tokens[:n]] = mass.get(tokens[:n], 0) + np.exp(log_prob)
    beam = [()]
    for _ in range(max(map(len, log_probs))):
        options = [y for y in mass if y[:-1] in beam or (y in beam and y in log_probs)]
        beam = sorted(options, key=lambda y: -mass[y])[:k]
    return beam
