"""Each sampler's distribution over whole sets, against enumeration."""

import itertools
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cpsbs_jax import Target
from cpsbs_jax.estimators import frequency_inclusion, hindsight_log_inclusion, weighted_estimate
from cpsbs_jax.strategies import CPSBS, Hindsight, StochasticBeam, SumAndSample
from experiments import exact
from tests import set_designs, toys
from tests.support import LEVEL, assert_mean, chi_square_p, float64_inclusion
from tests.toys import (
    PARAMS,
    SAMPLERS,
    SMALL,
    TOY,
    WIDE,
    WIDE_PARAMS,
    K,
    final_sets,
    run,
    sequences,
)

pytestmark = pytest.mark.optimised

peaked_and_flat = pytest.mark.parametrize("temperature", [0.4, 2.0], ids=["peaked", "flat"])


def chances_of_sets(runs):
    chances = defaultdict(float)
    for chance, results in runs:
        chances[frozenset(results)] += chance
    return chances


@peaked_and_flat
def test_cpsbs_sets_follow_the_design_and_a_wrong_sampler_does_not(temperature):
    design = chances_of_sets(exact.every_run(TOY.enumerate(SMALL, temperature), K))
    assert chi_square_p(final_sets(run(CPSBS(K), SMALL, temperature)), design) > LEVEL
    assert chi_square_p(final_sets(run(StochasticBeam(K), SMALL, temperature)), design) < LEVEL


@pytest.mark.slow
@peaked_and_flat
@pytest.mark.parametrize("method", set_designs.DESIGNS)
def test_sets_by_size_follow_their_own_design_and_no_other(method, temperature):
    """All three aim at the same inclusion probabilities, so only whole sets tell them apart."""
    found = final_sets(run(SAMPLERS[method](K), SMALL, temperature))
    for name, design in set_designs.DESIGNS.items():
        chances = set_designs.chances_of_sets(design, TOY.enumerate(SMALL, temperature), K)
        assert sum(chances.values()) == pytest.approx(1)
        assert (chi_square_p(found, chances) > LEVEL) == (name == method)


@peaked_and_flat
def test_the_exact_expectation_of_the_loops_ht_weights_is_the_truth(temperature):
    log_probs = TOY.enumerate(SMALL, temperature)
    runs = exact.every_run(log_probs, K)
    for tokens, log_prob in log_probs.items():
        held = [(chance, results[tokens]) for chance, results in runs if tokens in results]
        assert sum(c * np.exp(log_prob) / pi for c, pi in held) == pytest.approx(np.exp(log_prob))
    # And each run of the loop has the weights of an enumerated run with the same results.
    by_set = defaultdict(list)
    for _, results in runs:
        by_set[frozenset(results)].append(results)
    beams = run(CPSBS(K), SMALL, temperature, runs=2000)
    for found, log_weight in zip(sequences(beams), beams.log_weight, strict=True):
        options = [[log_probs[y] - np.log(r[y]) for y in found] for r in by_set[frozenset(found)]]
        assert np.abs(np.array(options) - log_weight).max(axis=1).min() < 1e-4


def test_the_normalized_estimate_is_biased_as_labelled():
    log_probs = TOY.enumerate(SMALL, 2.0)
    expected = 0
    for chance, results in exact.every_run(log_probs, K):
        log_prob = np.array([log_probs[y] for y in results])
        expected += chance * np.average(
            -log_prob, weights=np.exp(log_prob) / list(results.values())
        )
    beams = run(CPSBS(K), SMALL, 2.0)
    assert_mean(weighted_estimate(beams.log_weight, -beams.log_prob, normalized=True), expected)
    assert abs(expected + sum(np.exp(x) * x for x in log_probs.values())) > 0.02


@pytest.mark.slow
@peaked_and_flat
def test_inclusion_estimates_have_the_exact_mean(temperature):
    log_probs = TOY.enumerate(SMALL, temperature)
    runs, tokens = exact.every_run(log_probs, K), exact.padded(list(log_probs), 3)
    truth = np.array([exact.inclusion(runs, y) for y in log_probs])
    beams = jax.tree.map(lambda leaf: leaf[:, None], run(CPSBS(K), SMALL, temperature))
    shares = frequency_inclusion(beams, np.tile(tokens, (toys.RUNS, 1, 1)))
    seen = truth * toys.RUNS > 50
    assert_mean(shares[:, seen], truth[seen])
    keys = jax.random.split(jax.random.key(0), (len(tokens), 1, toys.BLOCK // 2, 2))
    for own, sequence, pi in zip(keys, tokens, truth, strict=True):
        forced = np.tile(sequence, (1, toys.BLOCK // 2, 1))
        arguments = TOY, SMALL, jnp.zeros((1, 4)), own, CPSBS(K), forced, Target(temperature)
        assert_mean(np.exp(hindsight_log_inclusion(*arguments)[0]) / pi, 1)


@peaked_and_flat
def test_hindsight_runs_follow_identity_15(temperature):
    log_probs = TOY.enumerate(SMALL, temperature)
    forced = min(log_probs, key=log_probs.get)
    runs = [(c / r[forced], r) for c, r in exact.every_run(log_probs, K) if forced in r]
    assert sum(chance for chance, _ in runs) == pytest.approx(1)
    given = np.tile(exact.padded([forced], 3), (1, toys.RUNS, 1))
    beams = run(Hindsight(K), SMALL, temperature, given=given)
    assert chi_square_p(final_sets(beams), chances_of_sets(runs)) > LEVEL


@pytest.mark.slow
def test_hindsight_with_its_forced_item_in_the_tail():
    log_probs = np.asarray(jax.nn.log_softmax(WIDE_PARAMS[0]), np.float64)
    forced, log_weights = int(log_probs.argmin()), log_probs - np.log1p(-np.exp(log_probs))
    beams = run(
        Hindsight(2), WIDE_PARAMS, 1.0, WIDE, steps=1, given=np.full((1, toys.RUNS, 1), forced)
    )
    pi = float64_inclusion(log_weights, 2)[forced]
    np.testing.assert_allclose(np.exp(beams.report["log_inclusion"]), pi, rtol=1e-5)
    assert (beams.tokens[:, 1, 0] == forced).all()
    others = np.where(np.arange(150) == forced, 0, np.exp(log_weights))
    assert (
        chi_square_p(beams.tokens[:, 0, 0].tolist(), dict(enumerate(others / others.sum()))) > LEVEL
    )


@pytest.mark.slow
@pytest.mark.parametrize("weight_temperature", [0.5, 2.0])
def test_the_loops_inclusion_is_exact_for_likely_and_unlikely_tokens(weight_temperature):
    p = np.concatenate([[0.3, 0.1, 0.03, 0.0157, 0.0155], np.linspace(1, 2, 145)])
    p[5:] *= (1 - p[:5].sum()) / p[5:].sum()
    params = np.broadcast_to(np.log(p), (151, 150)).astype(np.float32)
    beams = run(CPSBS(2, weight_temperature=weight_temperature), params, 1.0, WIDE, steps=1)
    pi = float64_inclusion(np.log(p / (1 - p)) / weight_temperature, 2)
    tokens = beams.tokens[..., 0]
    assert np.isin([0, 3, 4, 5], tokens).all()
    np.testing.assert_allclose(np.exp(beams.log_prob - beams.log_weight), pi[tokens], rtol=1e-5)


def assert_unbiased_in_the_tail(beams):
    log_probs = WIDE.enumerate(WIDE_PARAMS)
    p, tokens = np.exp(list(log_probs.values())), exact.padded(list(log_probs), 2)
    assert all(len(set(results)) == 2 for results in sequences(beams))
    # Ten classes by probability at each place. The head holds 64 of the second step's 300.
    rank = np.argsort(np.argsort(-WIDE_PARAMS, axis=1), axis=1) // 15
    assert p[rank[tokens[:, 0] + 1, tokens[:, 1]] >= 3].sum() > 0.55

    def classes(tokens):
        first, second = rank[0, tokens[..., 0]], rank[tokens[..., 0] + 1, tokens[..., 1]]
        return np.concatenate([np.eye(10)[first], np.eye(10)[second]], axis=-1)

    assert_mean(weighted_estimate(beams.log_weight, classes(beams.tokens)), p @ classes(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cpsbs", "calibrated", "pivotal"])
def test_weights_are_unbiased_with_most_mass_in_the_tail(method):
    assert_unbiased_in_the_tail(run(SAMPLERS[method](2), WIDE_PARAMS, 1.0, WIDE))


@peaked_and_flat
def test_sbs_is_sequential_sampling_without_replacement(temperature):
    p = {y: np.exp(x) for y, x in TOY.enumerate(SMALL, temperature).items()}
    design = defaultdict(float)
    for a, b, c in itertools.permutations(p, 3):
        design[frozenset((a, b, c))] += p[a] * p[b] / (1 - p[a]) * p[c] / (1 - p[a] - p[b])
    assert chi_square_p(final_sets(run(StochasticBeam(K), SMALL, temperature)), design) > LEVEL
    assert chi_square_p(final_sets(run(CPSBS(K), SMALL, temperature)), design) < LEVEL


@pytest.mark.parametrize("temperature", [0.1, 0.4, 2.0])
def test_sum_and_sample_is_a_beam_and_one_exact_draw_from_the_rest(temperature):
    log_probs = TOY.enumerate(PARAMS, temperature)
    beam = set(toys.plain_beam_search(log_probs, K - 1))
    rest = {y: np.exp(x) for y, x in log_probs.items() if y not in beam}
    design = {frozenset({y, *beam}): p / sum(rest.values()) for y, p in rest.items()}
    beams = run(SumAndSample(K), temperature=temperature)
    assert chi_square_p(final_sets(beams), design) > LEVEL
    weights = [
        np.exp(log_probs[y]) if y in beam else sum(rest.values()) for y in sequences(beams)[0]
    ]
    np.testing.assert_allclose(np.exp(beams.log_weight[0]), weights, rtol=1e-4)


@peaked_and_flat
def test_annealed_cpsbs_is_beam_search(temperature):
    beam = toys.plain_beam_search(TOY.enumerate(PARAMS, temperature), K)
    annealed = run(CPSBS(K, weight_temperature=1e-4), temperature=temperature, runs=toys.BLOCK)
    assert all(results == beam for results in sequences(annealed))
    assert not CPSBS(K, weight_temperature=1e-4).unbiased


@pytest.mark.slow
def test_truncation_is_labelled_biased_and_reports_what_it_dropped():
    strategy = CPSBS(K, keep_mass=0.8)
    beams = run(strategy, temperature=2.0)
    total, dropped = np.exp(beams.log_weight).sum(axis=1), beams.report["dropped_mass"]
    assert not strategy.unbiased and total.mean() < 0.8
    assert_mean(total + dropped, 1.0)


def test_sampling_without_replacement_from_a_nucleus():
    p = np.asarray(jax.nn.softmax(PARAMS))
    above = (p[:, None, :] * (p[:, None, :] > p[:, :, None])).sum(axis=2)
    log_probs = TOY.enumerate(np.where(above < 0.7, PARAMS, -np.inf))
    beams = run(StochasticBeam(K), truncation={"top_p": 0.7})
    assert K < len(log_probs) < 20
    assert_mean(toys.weights_by_sequence(beams, log_probs), np.exp(list(log_probs.values())))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, 2),
        ({"top_k": 9}, 4),
        ({"top_p": 0.81}, 3),
        ({"top_p": 1.0}, 4),
        ({"min_p": 0.5}, 2),
        ({"epsilon": 0.1}, 3),
        ({"epsilon": 0.9}, 1),
        ({"top_k": 3, "top_p": 0.81}, 2),
    ],
)
def test_truncations_renormalise(options, kept):
    p = np.array([0.5, 0.3, 0.15, 0.05])
    log_probs, offset = Target(**options).log_probs(jnp.log(p) + 7)
    np.testing.assert_allclose(np.exp(log_probs), p * (np.arange(4) < kept) / p[:kept].sum(), 1e-5)
    np.testing.assert_allclose(np.exp(log_probs + offset)[:kept], p[:kept], 1e-5)
