"""Beam search, its corrected scores, and the loop's handling of ends."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.strategies import CPSBS, BeamSearch, DiverseBeam, ScoredBeam
from cpsbs_jax.strategies.length_model import LengthModel
from tests import toys
from tests.toys import BLOCK, PARAMS, TOY, K, run, sequences

ATTENTION = np.float32([[0.1, 0.1], [0.7, 0.0], [0.1, 0.6], [0.3, 0.3]])
FLAT_LENGTHS = np.zeros((1, 1, 4), np.float32)


@dataclasses.dataclass(frozen=True)
class Attending(ToyDecoder):
    """Reading a token pays its row of ATTENTION to two source tokens."""

    def prefill(self, params, inputs, max_steps):
        shared, row, logits = super().prefill(params, inputs, max_steps)
        return shared, (row, jnp.full(2, 0.05)), logits

    def step(self, params, shared, cache, token, t):
        row, logits = super().step(params, shared, cache[0], token, t)
        return (row, cache[1] + jnp.asarray(ATTENTION)[token]), logits

    def coverage(self, cache):
        return cache[1]


def scored(k, params=PARAMS, lengths=FLAT_LENGTHS, **options):
    strategy = ScoredBeam(k, **{"coverage_penalty": 0.0, "prune_mass": 1.0} | options)
    return run(strategy, params, decoder=Attending(4, 3), runs=1, given=lengths)


@pytest.mark.parametrize("seed", range(5))
def test_beam_search_equals_a_plain_one(seed):
    params = np.random.default_rng(seed).normal(size=PARAMS.shape).astype(np.float32)
    expected = toys.plain_beam_search(TOY.enumerate(params), K)
    assert sequences(run(BeamSearch(K), params, runs=BLOCK))[0] == expected
    assert sequences(scored(K, params))[0] == expected


LENGTHS = np.log(np.float32([1e-9, 0.01, 0.9, 0.09]))
SCORES = {
    "none": ({}, lambda y, x: x),
    "length": ({"length_penalty": 1.0}, lambda y, x: x / len(y)),
    "wu": ({"wu_length_penalty": 4.0}, lambda y, x: x / ((5 + len(y)) / 6) ** 4),
    "coverage": (
        {"coverage_penalty": 0.8},
        lambda y, x: x + 0.8 * np.log(np.minimum(0.05 + ATTENTION[list(y[:-1])].sum(0), 1)).sum(),
    ),
    "length_model": ({"lengths": LENGTHS[None, None]}, lambda y, x: x + LENGTHS[len(y)]),
    "siblings": ({"sibling_penalty": 3.0}, lambda y, x: x),
}


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("seed", range(3))
def test_a_beam_as_wide_as_the_support_finds_the_best_under_each_score(name, seed):
    params = np.random.default_rng(seed).normal(size=PARAMS.shape).astype(np.float32)
    options, score = SCORES[name]
    truth = {y: score(y, x) for y, x in TOY.enumerate(params).items()}
    beams = scored(len(truth), params, **options)
    found = sequences(beams)[0]
    assert found[beams.score[0].argmax()] == max(truth, key=truth.get) and set(found) == set(truth)
    np.testing.assert_allclose(beams.score[0], [truth[y] for y in found], 1e-5, 1e-5)


def test_an_exact_future_cost_makes_greedy_search_exact():
    params = np.log(np.full_like(PARAMS, 0.25))
    params[0], params[3] = np.log([0.01, 0.5, 0.4, 0.09]), np.log([0.97, 0.01, 0.01, 0.01])

    def future_cost(hypotheses, log_probs):
        best_rest = jnp.log(jnp.array([1, 0.25, 0.97, 0.25]))
        return jnp.where(hypotheses.step == 0, best_rest, 0) + jnp.zeros_like(log_probs)

    log_probs = TOY.enumerate(params)
    beams = run(ScoredBeam(1, future_cost=future_cost), params, runs=1)
    assert sequences(beams)[0] == [max(log_probs, key=log_probs.get)] == [(2, 0)]
    assert toys.plain_beam_search(log_probs, 1)[0][0] == 1
    assert beams.score[0, 0] == pytest.approx(log_probs[2, 0])


def test_a_finished_best_is_not_lost_to_prefixes_that_only_look_better():
    params = np.log(np.full_like(PARAMS, 0.25))
    params[0], params[2] = np.log([0.3, 0.7, 1e-9, 1e-9]), np.log([1e-9, 0.34, 0.33, 0.33])
    beams = scored(K, params, length_penalty=0.5)
    assert sequences(beams)[0][beams.score[0].argmax()] == (0,)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"prune_threshold": 0.7}, 2),
        ({"prune_threshold": 0.0}, 1),
        ({"prune_mass": 0.75}, 2),
        ({}, 3),
    ],
)
def test_pruning_narrows_the_beam(options, kept):
    params = np.full_like(PARAMS, -np.inf)
    params[:, 0], params[0] = 0, np.log([1e-9, 0.5, 0.3, 0.2])
    assert sequences(scored(K, params, **options))[0] == [(1, 0), (2, 0), (3, 0)][:kept]


def test_the_sibling_penalty_spreads_the_beam_over_parents():
    params = np.log(np.full_like(PARAMS, 0.25))
    params[0], params[5:, 0] = np.log([1e-9, 0.9, 0.06, 0.04]), 20
    assert {y[0] for y in sequences(scored(K, params))[0]} == {1}
    assert {y[0] for y in sequences(scored(K, params, sibling_penalty=9.0))[0]} == {1, 2, 3}


def test_diverse_beam_search():
    greedy = toys.plain_beam_search(TOY.enumerate(PARAMS), 1)
    assert sequences(run(DiverseBeam(K, diversity_penalty=0.0), runs=BLOCK))[0] == greedy * K
    apart = sequences(run(DiverseBeam(K, diversity_penalty=1e38), runs=BLOCK))[0]
    assert len({y[0] for y in apart}) == K and greedy[0] in apart
    crowded = run(DiverseBeam(6, groups=3, diversity_penalty=1e38), runs=1)
    assert crowded.valid.all() and np.isfinite(crowded.log_prob).all()


def test_a_support_of_eight_under_k_of_twenty():
    toy = ToyDecoder(2, 3, eos_ids=())
    beams = run(CPSBS(20), PARAMS[:7, :2], decoder=toy, runs=2)
    assert sorted(sequences(beams)[0]) == list(toy.enumerate(PARAMS[:7, :2]))
    assert beams.valid.sum() == 16 and not beams.finished.any()
    np.testing.assert_allclose(beams.log_weight, beams.log_prob, atol=1e-6)


def test_either_end_id_ends_a_sequence_early_or_late():
    logits = np.full((13, 4, 4), -np.inf, np.float32)
    logits[..., 3], logits[0, 0, 1], logits[1, 1], logits[8, 3] = (
        0,
        0.5,
        [0, -9, -9, -9],
        [-9, -9, 0, -9],
    )
    beams = run(BeamSearch(2), logits, decoder=toys.Clock(eos_ids=(2, 0)), runs=1, steps=12)
    assert sequences(beams)[0] == [(1, 0), (3,) * 8 + (2,)] and beams.finished.all()
    first, end = np.log(1 + np.exp(0.5)), np.log(1 + 3 * np.exp(-9))
    np.testing.assert_allclose(beams.log_prob[0], [0.5 - first - end, -first - end], rtol=1e-5)


def test_the_length_model_recovers_a_ratio():
    sources = np.arange(5, 40)
    log_probs = LengthModel.fit(sources, 2 * sources).log_probs(12, 100)
    assert log_probs.argmax() == 24 and np.exp(log_probs).sum() == pytest.approx(1)
