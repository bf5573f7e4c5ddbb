"""What every strategy promises. A new one joins by an entry in `toys.STRATEGIES`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cpsbs_jax import Target, decode, sequence_log_probs
from tests import toys
from tests.support import assert_mean
from tests.toys import BLOCK, EDGES, LONG, PARAMS, SAMPLERS, STRATEGIES, TOY, K, run, sequences


def optimised(names):
    return [pytest.param(name, marks=pytest.mark.optimised) for name in names]


@pytest.fixture(params=optimised(STRATEGIES))
def strategy(request):
    return STRATEGIES[request.param](K)


@pytest.fixture(params=optimised(SAMPLERS))
def sampler(request):
    return SAMPLERS[request.param](K)


@pytest.mark.parametrize("temperature", [0.01, 0.3, 2.0])
def test_results_are_whole_sequences_with_their_own_log_probs(strategy, temperature):
    beams = run(strategy, temperature=temperature, runs=BLOCK)
    exact, untempered = TOY.enumerate(PARAMS, temperature), TOY.enumerate(PARAMS)
    found = sequences(beams)
    flat = [tokens for results in found for tokens in results]
    assert beams.valid.all() and not beams.failed.any()
    np.testing.assert_allclose(beams.log_prob.ravel(), [exact[y] for y in flat], 1e-5, 1e-5)
    np.testing.assert_allclose(beams.model_log_prob.ravel(), [untempered[y] for y in flat], 1e-5)
    assert beams.finished.ravel().tolist() == [y[-1] == 0 for y in flat]
    assert (np.diff(beams.log_prob) <= 0).all()
    assert (beams.log_weight is not None) == strategy.weighted
    if strategy.distinct:
        assert all(len(set(results)) == K for results in found)


@pytest.mark.core
@pytest.mark.parametrize("name", STRATEGIES)
def test_jit_cannot_take_one_strategy_for_another(name):
    structures = [jax.tree.structure(kind(K)) for kind in STRATEGIES.values()]
    assert structures.count(jax.tree.structure(STRATEGIES[name](K))) == 1


def test_log_probs_equal_teacher_forcing(strategy):
    beams = run(strategy, temperature=0.3, runs=BLOCK)
    tokens, length = beams.tokens[:50].reshape(1, -1, 3), beams.length[:50].reshape(1, -1)
    own, model = sequence_log_probs(TOY, PARAMS, jnp.zeros((1, 4)), tokens, length, Target(0.3))
    np.testing.assert_allclose(beams.log_prob[:50].ravel(), own[0], 1e-5, 1e-5)
    np.testing.assert_allclose(beams.model_log_prob[:50].ravel(), model[0], 1e-5, 1e-5)


def test_k_above_the_support(strategy):
    params = EDGES["two_outputs"]
    beams, exact = run(strategy, params, runs=BLOCK), TOY.enumerate(params)
    assert list(exact) == [(0,), (2, 0)]
    assert all(set(results) <= set(exact) for results in sequences(beams))
    if strategy.distinct:
        assert all(results == [(2, 0), (0,)] for results in sequences(beams))
        assert (beams.log_prob[:, 2] == -np.inf).all()
    if strategy.distinct and strategy.weighted:
        np.testing.assert_allclose(beams.log_weight, beams.log_prob, atol=1e-6)


def test_no_two_results_differ_only_after_their_end(strategy):
    beams = run(strategy, EDGES["early_ends"], runs=BLOCK)
    assert (beams.tokens[np.arange(3) >= beams.length[..., None]] == 0).all()
    assert all(0 not in y[:-1] for results in sequences(beams) for y in results)
    if strategy.distinct:
        assert all(len(set(results)) == K for results in sequences(beams))


def test_a_prefix_with_no_possible_token_is_a_dead_end(strategy):
    beams = run(strategy, EDGES["dead_end"], runs=toys.RUNS if strategy.weighted else BLOCK)
    exact = TOY.enumerate(PARAMS)
    living = {y: x for y, x in exact.items() if y[0] != 2}
    assert not beams.failed.any() and {y for ys in sequences(beams) for y in ys} <= set(living)
    if strategy.weighted:
        assert_mean(np.exp(beams.log_weight).sum(axis=1), np.exp(list(living.values())).sum())
    nothing = run(strategy, EDGES["no_output"], runs=BLOCK)
    assert not nothing.failed.any() and not nothing.valid.any()


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_bad_logits_fail_the_run(strategy, bad):
    beams = run(strategy, EDGES[bad], runs=BLOCK)
    assert beams.failed.all() and np.isnan(beams.log_prob).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_k_of_one_inside_the_users_jit_and_vmap(name):
    strategy = STRATEGIES[name](K)
    one, temperatures = strategy.replace(k=1), np.float32([0.5, 1.0])

    def at(temperature):
        keys, inputs = jax.random.split(jax.random.key(0), (1, 4000)), jnp.zeros((1, 4))
        return decode(TOY, PARAMS, inputs, keys, one, max_new_tokens=3, target=Target(temperature))

    both = jax.jit(jax.vmap(at))(temperatures)
    for i, temperature in enumerate(temperatures):
        beams = jax.tree.map(lambda leaf, i=i: np.asarray(leaf[i, 0]), both)
        exact = TOY.enumerate(PARAMS, temperature)
        if not strategy.weighted:
            assert sequences(beams)[0] == toys.plain_beam_search(exact, 1)
        else:
            ends_at_once = np.exp(beams.log_weight[:, 0]) * (beams.length[:, 0] == 1)
            assert_mean(ends_at_once, np.exp(exact[(0,)]))


def assert_unbiased(beams, temperature):
    exact = TOY.enumerate(PARAMS, temperature)
    log_prob, length = np.array(list(exact.values())), np.array(list(map(len, exact)))
    weights, p = toys.weights_by_sequence(beams, exact), np.exp(log_prob)
    truth = p @ np.stack([-log_prob, length], axis=1)
    # A mean is only near normal for a sequence that is drawn often; the others are pooled.
    common = p > 2e-3
    assert common.sum() > 10
    assert_mean(weights[:, common], p[common])
    assert_mean(weights[:, ~common].sum(axis=1), p[~common].sum())
    assert_mean(weights @ np.stack([-log_prob, length], axis=1), truth)
    assert_mean(beams.stepwise, truth)


@pytest.mark.parametrize("temperature", [0.4, 2.0], ids=["peaked", "flat"])
def test_ht_and_stepwise_estimates_are_unbiased(sampler, temperature):
    assert sampler.unbiased
    assert_unbiased(run(sampler, temperature=temperature), temperature)


@pytest.mark.slow
def test_long_sequences_at_low_temperatures(sampler):
    for temperature in (0.01, 1.0):
        beams = run(sampler, LONG, temperature, toys.Clock(), runs=400, steps=200)
        table = np.asarray(jax.nn.log_softmax(LONG / temperature), np.float64)
        before = np.pad(beams.tokens[..., :-1], [(0, 0), (0, 0), (1, 0)])
        exact = table[np.arange(200), before, beams.tokens].sum(axis=-1)
        assert beams.valid.all() and np.isfinite(beams.log_weight).all()
        np.testing.assert_allclose(beams.log_prob, exact, rtol=1e-4, atol=1e-4)
    if type(sampler).__name__ in ("Arithmetic", "Ancestral", "Pivotal", "SumAndSample"):
        # These four keep a total weight of 1, so a z-test can see 200 steps, past a float's bits.
        chances = np.eye(3)[0]
        for t in range(200):
            chances = chances @ np.exp(table[t])
        weights = np.exp(beams.log_weight)
        np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-4)
        assert_mean((weights * (beams.tokens[..., -1] == 1)).sum(axis=1), chances[1])
