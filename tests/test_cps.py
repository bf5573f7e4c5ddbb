import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cpsbs_jax import cps
from cpsbs_jax.common.arrays import largest, nucleus_floor
from cpsbs_jax.cps.stratified import round_by_group
from tests.support import (
    LEVEL,
    as_sets,
    assert_mean,
    chi_square_p,
    fixture,
    float64_inclusion,
    set_distribution,
    shared,
)


def logs(values):
    return np.array([-np.inf if value is None else value for value in values])


def draws(log_weights, k, n):
    keys = jax.random.split(jax.random.key(0), n)
    return np.asarray(
        jax.lax.map(lambda key: cps.sample(key, log_weights, k), keys, batch_size=500)
    )


def test_table_has_the_right_base_case():
    table = np.exp(cps.weight_table(np.log([2.0, 3.0, 4.0]), 2))
    np.testing.assert_allclose(table, [[1, 0, 0], [1, 2, 0], [1, 5, 6], [1, 9, 26]], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", fixture("cps_exact.json"), ids=lambda case: case["name"])
def test_edge_cases_at_fifty_digits(case):
    weights, k = logs(case["log_weights"]), case["k"]
    close = {"atol": 1e-4, "rtol": 1e-6}
    exact = logs(case["log_inclusion"])
    np.testing.assert_allclose(cps.log_inclusion_probs(weights, k), exact, **close)
    np.testing.assert_allclose(
        cps.log_partition(weights, k), logs([case["log_partition"]]), **close
    )
    if case["log_partition"] is not None:
        gradient = jax.grad(cps.log_partition)(jnp.float32(weights), k)
        np.testing.assert_allclose(gradient, np.exp(exact), atol=1e-5)


def test_the_float64_reference_equals_enumeration():
    weights = np.random.default_rng(0).normal(size=11) * 2
    sets = set_distribution(weights, 4)
    exact = [sum(p for members, p in sets.items() if i in members) for i in range(11)]
    np.testing.assert_allclose(float64_inclusion(weights, 4), exact, rtol=1e-10)


FAMILIES = {
    "flat": lambda rng, n: rng.normal(size=n) * 0.1,
    "normal": lambda rng, n: rng.normal(size=n) * 3 - 20,
    "zipf": lambda rng, n: -1.1 * np.log(rng.permutation(n) + 1),
    "wide": lambda rng, n: rng.uniform(-300, 0, n),
    "steps": lambda rng, n: np.where(
        np.arange(n) < n // 2, 0, np.where(np.arange(n) % 99, -9, -0.1)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "n", "k"),
    [(family, 321_280, 10) for family in FAMILIES]
    + [(family, 1_606_400, 50) for family in ("flat", "zipf")]
    + [(family, 16_000, 1000) for family in FAMILIES]
    + [("wide", 32_000, 50)],
)
def test_inclusion_matches_float64_at_scale(family, n, k):
    weights = FAMILIES[family](np.random.default_rng(1), n).astype(np.float32)
    found = np.exp(np.float64(cps.log_inclusion_probs(weights, k)))
    np.testing.assert_allclose(found, float64_inclusion(weights, k), rtol=1e-4)
    assert found.sum() == pytest.approx(k, rel=1e-5)


def test_inclusion_is_the_gradient_of_the_literal_and_the_fast_table():
    weights = jnp.float32(np.random.default_rng(2).normal(size=400)).at[::7].set(-jnp.inf)
    literal = jax.grad(lambda w: cps.weight_table(w, 5)[-1, -1])(weights)
    np.testing.assert_allclose(cps.inclusion_probs(weights, 5), literal, rtol=1e-4)
    np.testing.assert_allclose(jax.grad(cps.log_partition)(weights, 5), literal, rtol=1e-4)


def test_the_gradient_of_inclusion_is_the_covariance():
    weights = jnp.float32(np.random.default_rng(3).normal(size=90)).at[4].set(-jnp.inf)
    single, joint = cps.inclusion_probs(weights, 3), cps.joint_inclusion_probs(weights, 3)
    jacobian = jax.jacrev(cps.inclusion_probs)(weights, 3)
    np.testing.assert_allclose(jacobian, joint - np.outer(single, single), atol=1e-6)


@pytest.mark.core
def test_sets_follow_the_design_and_successive_sampling_does_not():
    weights = np.log([100.0, 10, 1, 1])
    exact = set_distribution(weights, 2)
    assert chi_square_p(as_sets(draws(weights, 2, 30_000)), exact) > LEVEL
    weights = np.log([5.0, 4, 1, 1])
    gumbels = weights + np.random.default_rng(0).gumbel(size=(30_000, 4))
    wrong = as_sets(np.argsort(-gumbels)[:, :2])
    assert chi_square_p(wrong, set_distribution(weights, 2)) < LEVEL


@pytest.mark.slow
@pytest.mark.optimised
def test_sets_follow_the_design_with_most_mass_in_the_tail():
    weights = np.random.default_rng(4).normal(size=180) * 0.2
    assert np.sort(float64_inclusion(weights, 2))[:-64].sum() > 1.1
    assert chi_square_p(as_sets(draws(weights, 2, 100_000)), set_distribution(weights, 2)) > LEVEL


@pytest.mark.slow
@pytest.mark.optimised
def test_the_tail_count_is_exact_where_tail_items_collide():
    # With two weights, the number of heavy items follows Fisher's noncentral hypergeometric law.
    k, heavy, light = 20, 160, 60
    index = draws(np.log([1.0] * heavy + [0.95] * light), k, 40_000)
    law = stats.nchypergeom_fisher(heavy + light, heavy, k, 1 / 0.95)
    assert (np.diff(np.sort(index), axis=1) > 0).all()
    exact = {count: law.pmf(count) for count in range(k + 1)}
    assert chi_square_p((index < heavy).sum(axis=1).tolist(), exact) > LEVEL


@pytest.mark.optimised
def test_bfloat16_logits_are_sampled_in_float32():
    logits = jnp.zeros(1000, jnp.bfloat16).at[0].set(8)
    first = np.exp(8) / (np.exp(8) + 999)
    outcomes = (draws(logits, 1, 20_000)[:, 0] == 0).tolist()
    assert chi_square_p(outcomes, {True: first, False: 1 - first}) > LEVEL


def test_too_few_possible_items_are_all_taken():
    index = cps.sample(jax.random.key(0), [0.0, -np.inf, 3.0], 5)
    assert sorted(index[:2].tolist()) == [0, 2] and index[2:].tolist() == [-1] * 3
    assert cps.inclusion_probs([0.0, -np.inf, 3.0], 5).tolist() == [1, 0, 1]
    assert cps.sample(jax.random.key(0), [-np.inf] * 3, 2).tolist() == [-1, -1]
    assert cps.inclusion_probs([-np.inf] * 3, 2).tolist() == [0, 0, 0]
    assert cps.set_log_prob([0.0, -np.inf, 3.0], index) == pytest.approx(0, abs=1e-6)


def test_infinite_weights_are_certain():
    found = cps.inclusion_probs([np.inf, 0.0, np.log(3.0)], 2)
    np.testing.assert_allclose(found, [1, 0.25, 0.75], rtol=1e-6)
    found = cps.inclusion_probs([np.inf] * 100 + [0.0], 2)
    np.testing.assert_allclose(found, [0.02] * 100 + [0], rtol=1e-5)


@pytest.mark.parametrize("place", [0, 150])
def test_a_nan_is_reported(place):
    weights = jnp.linspace(0, -5, 200).at[place].set(jnp.nan)
    with pytest.raises(ValueError, match="NaN"):
        cps.sample(jax.random.key(0), weights, 2)
    traced = jax.jit(cps.sample, static_argnums=2)(jax.random.key(0), weights, 2)
    assert traced.tolist() == [cps.NO_SAMPLE] * 2 and jnp.isnan(jnp.take(jnp.ones(3), traced)).all()
    assert np.isnan(cps.inclusion_probs(weights, 2)).all()


@pytest.mark.parametrize(("weights", "k"), [([[0.0]], 1), ([], 1), ([0.0], -1), ([0.0], 1.5)])
def test_bad_arguments_are_refused(weights, k):
    with pytest.raises(ValueError, match=r"vector|integer"):
        cps.inclusion_probs(weights, k)


def test_set_log_prob_equals_enumeration():
    weights = np.random.default_rng(5).normal(size=80).astype(np.float32) - 500
    exact = set_distribution(weights, 2)
    found = jax.vmap(cps.set_log_prob, (None, 0))(weights, np.array([*exact, (3, 3), (3, 80)]))
    np.testing.assert_allclose(np.exp(found), [*exact.values(), 0, 0], rtol=1e-5)


@pytest.mark.core
def test_tille_table():
    case = fixture("tille_2006.json")
    joint = cps.joint_inclusion_probs(cps.fit_weights(case["inclusion"], 3), 3)
    np.testing.assert_allclose(joint, case["joint_inclusion"], atol=5e-5)


def test_r_sampling_package():
    case = json.loads(shared("cases/r_sampling.json").read_text())
    weights = cps.fit_weights(case["target_inclusion"], case["n"])
    np.testing.assert_allclose(cps.inclusion_probs(weights, 20), case["r_inclusion"], rtol=1e-4)
    offset = weights - np.log(case["weights"])
    assert np.ptp(offset) < 1e-4
    row = cps.joint_inclusion_probs(weights, 20)[case["joint_row_index"]]
    np.testing.assert_allclose(row, case["r_joint_row"], rtol=1e-4)


@pytest.mark.parametrize(
    "targets",
    [
        [0.9, 0.1, 0, 0],
        [1, 0, 0.3, 0.7],
        [1, 1, 0, 0],
        [0.99999, 0.5, 0.5, 1e-5],
        [0.999, 1e-3, 0, 0],
    ],
)
def test_fit_meets_extreme_targets(targets):
    k = round(sum(targets))
    found = cps.inclusion_probs(cps.fit_weights(targets, k), k)
    np.testing.assert_allclose(found, targets, atol=2e-6)


@pytest.mark.parametrize(
    ("targets", "reason"),
    [([1.5, 0.5, 0], "target 0 is 1.5"), ([0.5] * 3, "sum to 1.5"), ([1, np.nan, 1], "target 1")],
)
def test_infeasible_targets(targets, reason):
    with pytest.raises(ValueError, match=reason):
        cps.fit_weights(targets, 2)
    assert np.isnan(jax.jit(cps.fit_weights, static_argnums=1)(jnp.array(targets), 2)).all()


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.floats(-3000, 3000, width=32) | st.just(-np.inf), min_size=1, max_size=9),
    st.integers(0, 2**31 - 1),
)
def test_any_weights_give_a_distinct_possible_set(levels, seed):
    rng = np.random.default_rng(seed)
    weights = rng.choice(levels, 150, p=rng.dirichlet([0.2] * len(levels))).astype(np.float32)
    size = min(4, int((weights > -np.inf).sum()))
    index = np.asarray(cps.sample(jax.random.key(seed), weights, 4))
    assert len(set(index[:size])) == size and (index[size:] == -1).all()
    inclusion = np.asarray(cps.inclusion_probs(weights, 4))
    assert (inclusion[index[:size]] > 0).all()
    assert inclusion.sum() == pytest.approx(size, abs=1e-4)


def test_rounding_by_group_keeps_each_mean_and_the_sum_and_offsets_the_groups():
    def rounded(expected, group):
        keys, label = jax.random.split(jax.random.key(0), 20_000), jnp.zeros(12, int)
        one = functools.partial(
            round_by_group, expected=expected, group=group, label=label, groups=6
        )
        return np.asarray(jax.jit(jax.vmap(one))(keys))

    expected = np.float32([0.02, 0.3, 2.4, 0.6, 1.0, 0.0, 0.08, 0.1, 0.7, 0.9, 0.45, 0.45])
    counts = rounded(expected, jnp.array([0, 0, 1, 1, 1, 2, 3, 3, 3, 3, 4, 5]))
    assert (counts.sum(axis=1) == 7).all() and (np.abs(counts - expected) < 1).all()
    assert_mean(counts, expected)
    counts = rounded(np.float32([0.25, 0.75] * 6), jnp.arange(12) // 2)
    assert set(counts[:, ::2].sum(axis=1)) == {1, 2}


def test_largest_equals_a_sort():
    x = np.random.default_rng(6).integers(0, 5000, 50_001).astype(np.float32)
    values, index = largest(jnp.asarray(x), 20)
    assert index.tolist() == np.argsort(-x, kind="stable")[:20].tolist()
    assert values.tolist() == x[index].tolist()


@pytest.mark.parametrize(("share", "kept"), [(0.1, 1), (0.5, 1), (0.6, 2), (0.8, 4), (1.0, 4)])
def test_nucleus_keeps_the_fewest_that_hold_the_share_and_their_ties(share, kept):
    mass = jnp.array([0.125, 0.5, 0.125, 0.25])
    assert (mass >= nucleus_floor(mass, share)).sum() == kept
