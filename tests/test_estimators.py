"""Error bars, and the stepwise estimate of a divergence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from cpsbs_jax import Estimate, corpus_means, decode
from cpsbs_jax.estimators import error_bar, stepwise, weighted_estimate
from cpsbs_jax.estimators.weighted import effective_sample_size, weights_are_uneven
from cpsbs_jax.records.kinds import as_figure
from cpsbs_jax.strategies import Ancestral
from cpsbs_jax.strategies.named import DEFAULT_METHOD
from experiments import coverage
from experiments.lab import Lab
from experiments.settings import Places, Settings
from tests.support import assert_mean
from tests.toys import PARAMS, TOY


def test_weighted_estimates_of_a_vector_ignore_empty_slots():
    log_weight = np.array([np.log(0.5), np.log(0.25), -np.inf])
    values = np.array([[1, 10], [3, 30], [np.nan, np.inf]])
    np.testing.assert_allclose(weighted_estimate(log_weight, values), [1.25, 12.5])
    traced = jax.jit(weighted_estimate, static_argnums=2)(log_weight, values, True)
    np.testing.assert_allclose(traced, [5 / 3, 50 / 3], rtol=1e-6)


@pytest.mark.core
def test_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=7)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(error_bar(values).interval, expected, atol=1e-5)


def test_the_corpus_interval_is_welchs():
    rng = np.random.default_rng(0)
    one, other = rng.normal(size=5), 3 * rng.normal(size=9)
    expected = stats.ttest_ind(one, -other, equal_var=False).confidence_interval()
    lines = [
        Estimate(line, "m", "ht", "f", True, *map(as_figure, error_bar(own)), own.tolist())
        for line, own in enumerate((one, other), 1)
    ]
    np.testing.assert_allclose(corpus_means(lines)[0].interval, np.array(expected) / 2, atol=1e-4)


def test_one_repeat_or_identical_ones_give_no_interval():
    assert error_bar([3.0])[1:] == (None, None)
    assert error_bar([3.0] * 10).interval is None


def test_an_exact_interval_allows_for_mass_below_rounding():
    p = np.array([1 - 1e-6, 1e-6])
    low, high = error_bar([-np.log(p[0])] * 5, exact=True).interval
    assert low < -p @ np.log(p) < high < 1e-3


def test_dominant_weights_are_noticed():
    peaked = np.log(np.tile([0.97, 0.01, 0.01, 0.01], (20, 1)))
    assert effective_sample_size(np.zeros((20, 4))) == pytest.approx(80)
    assert not weights_are_uneven(peaked)
    assert weights_are_uneven(peaked + np.where(np.arange(20) == 0, 3, -3)[:, None])


def test_a_small_but_sure_lack_of_weight_is_noticed():
    totals = 1 + 0.05 * np.resize([1, -1], (600, 1))
    assert not weights_are_uneven(np.log(totals))
    assert weights_are_uneven(np.log(totals - 0.03))
    assert not weights_are_uneven(np.log(totals[:20] - 0.03))
    assert not weights_are_uneven(np.log(totals[:1]))
    assert not weights_are_uneven(np.full((20, 1), -1e-5))


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.3, 0.5, 1.0])
@pytest.mark.optimised
def test_the_default_methods_intervals_cover(temperature):
    lab = Lab(Settings(), Places())
    for outcomes in coverage.measure(lab, "wide", DEFAULT_METHOD, temperature)["outcomes"][
        "ht"
    ].values():
        assert len(outcomes) == 1000 and outcomes.count("held") >= 900


def test_the_stepwise_kl_divergence_is_unbiased():
    other = np.random.default_rng(1).normal(size=PARAMS.shape).astype(np.float32)
    p, q = TOY.enumerate(PARAMS), TOY.enumerate(other)
    beams = decode(
        stepwise.Paired(TOY, TOY),
        (PARAMS, other),
        (jnp.zeros((1, 4)),) * 2,
        jax.random.split(jax.random.key(0), (1, 5000)),
        Ancestral(3),
        max_new_tokens=3,
        per_token=stepwise.kl_divergence,
    )
    assert_mean(beams.stepwise[0], sum(np.exp(p[y]) * (p[y] - q[y]) for y in p))
