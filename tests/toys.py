"""Small models for the tests. Their shapes are shared, so that compiled programs are too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from cpsbs_jax import Target, decode, strategies
from cpsbs_jax.estimators import stepwise
from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.search.chunks import take

K, RUNS, BLOCK = 3, 20_000, 1000
TOY = ToyDecoder(vocabulary=4, depth=3)
PARAMS = np.random.default_rng(0).normal(size=(21, 4)).astype(np.float32)
# Three possible tokens of the four keep every run of width 3 countable.
SMALL = np.where(np.arange(4) == 3, -np.inf, PARAMS).astype(np.float32)
# Most of its candidates lie outside the head, which the samplers treat one by one.
WIDE = ToyDecoder(vocabulary=150, depth=2)
WIDE_PARAMS = np.random.default_rng(2).normal(size=(151, 150)).astype(np.float32) * 0.3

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


def edge_cases():
    """Parameters of TOY, by what is unusual about them."""
    two_outputs = np.full_like(PARAMS, -np.inf)
    two_outputs[:, 0], two_outputs[0, 2] = 0, 1
    early_ends = np.log(np.full_like(PARAMS, 0.1 / 3))
    early_ends[:, 0] = np.log(0.9)
    dead_end, nan, inf = PARAMS.copy(), PARAMS.copy(), PARAMS.copy()
    dead_end[3] = -np.inf  # after the token 2
    for params, bad in ((nan, np.nan), (inf, np.inf)):
        params[1:, 2], params[0, 0] = bad, -np.inf
    return {
        "two_outputs": two_outputs,
        "early_ends": early_ends,
        "dead_end": dead_end,
        "no_output": np.full_like(PARAMS, -np.inf),
        "nan": nan,
        "inf": inf,
    }


EDGES = edge_cases()
# For a Clock: 200 steps, with no end.
LONG = np.random.default_rng(1).normal(size=(201, 3, 3)).astype(np.float32)
LONG[..., 0] = -np.inf


def entropy_and_length(log_probs, cache):
    return jnp.stack(
        [stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)], axis=1
    )


def run(
    strategy,
    params=PARAMS,
    temperature=1.0,
    decoder=TOY,
    runs=RUNS,
    steps=None,
    engine=decode,
    truncation=None,
    given=None,
):
    """Results [runs, ...] in NumPy, for the input of zeros. Run i has one key, whatever `runs`.

    They are made in blocks, so a test of a block and a test of 20,000 runs share a program.
    """
    keys = jax.random.split(jax.random.key(0), (1, RUNS))[:, :runs]
    options = {
        "max_new_tokens": steps or decoder.depth,
        "target": Target(temperature, **(truncation or {})),
        "per_token": entropy_and_length if strategy.weighted else None,
    }
    inputs, blocks = jnp.zeros((1, params.shape[-1])), []
    for start in range(0, runs, BLOCK):
        own = np.s_[:, start : start + BLOCK]
        more = {} if given is None else {"given": take(given, own)}
        blocks.append(engine(decoder, params, inputs, keys[own], strategy, **options, **more))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1)[0], *blocks)


def sequences(beams):
    """Each run's results, as tuples of tokens."""
    parts = beams.tokens.tolist(), beams.length.tolist(), beams.valid.tolist()
    return [
        [tuple(tokens[:length]) for tokens, length, valid in zip(*one, strict=True) if valid]
        for one in zip(*parts, strict=True)
    ]


def final_sets(beams):
    return [frozenset(results) for results in sequences(beams)]


def weights_by_sequence(beams, support):
    """The weight [runs, sequences] that each run gives each sequence; its mean should be p."""
    place = {tokens: i for i, tokens in enumerate(support)}
    table = np.zeros((len(beams.valid), len(place)))
    for row, found, weights in zip(table, sequences(beams), np.exp(beams.log_weight), strict=True):
        for tokens, weight in zip(found, weights, strict=False):
            row[place[tokens]] += weight
    return table


def prefix_masses(log_probs):
    mass = {}
    for tokens, log_prob in log_probs.items():
        for n in range(1, len(tokens) + 1):
            mass[tokens[:n]] = mass.get(tokens[:n], 0) + np.exp(log_prob)
    return mass


def plain_beam_search(log_probs, k):
    """Beam search in Python, on a model given as {sequence: log p}."""
    mass, beam = prefix_masses(log_probs), [()]
    for _ in range(max(map(len, log_probs))):
        options = [y for y in mass if y[:-1] in beam or (y in beam and y in log_probs)]
        beam = sorted(options, key=lambda y: -mass[y])[:k]
    return beam
