"""Every engine gives what `decode` gives for the same keys, so its distributions are those too."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cpsbs_jax import Target
from cpsbs_jax.estimators import hindsight_log_inclusion, inclusion
from cpsbs_jax.strategies import CPSBS, Ancestral, Hindsight, Pivotal
from experiments import exact
from tests import set_designs, test_contract, test_designs, toys
from tests.engines import ENGINES, as_accelerator
from tests.support import LEVEL, chi_square_p
from tests.toys import (
    BLOCK,
    EDGES,
    PARAMS,
    SMALL,
    STRATEGIES,
    TOY,
    WIDE,
    WIDE_PARAMS,
    K,
    final_sets,
    run,
)

pytestmark = pytest.mark.slow

# Rounding puts tied candidates in an order that differs between engines and between processors.
UNTIED = EDGES | {"early_ends": EDGES["early_ends"] + 0.1 * PARAMS}
CASES = [(PARAMS, t) for t in (0.01, 0.3, 2.0)] + [(params, 1.0) for params in UNTIED.values()]
EXACT, CLOSE = ("tokens", "length", "finished", "valid"), {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(
    params=["steps", "accelerator", pytest.param("transformers", marks=pytest.mark.torch)]
)
def engine(request):
    return ENGINES[request.param]


def assert_same(found, expected):
    """`expected` may have further runs. Of a run that failed, only that and its NaNs count."""
    expected = jax.tree.map(lambda leaf: leaf[: len(found.failed)], expected)
    np.testing.assert_array_equal(found.failed, expected.failed)
    assert np.isnan(found.log_prob[found.failed]).all()
    found, expected = jax.tree.map(lambda leaf: leaf[~found.failed], (found, expected))
    for name in EXACT:
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **CLOSE), found, expected)


# Stratified pivotal sampling meets exact ties, which rounding decides. It has tests of its own.
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "pivotal"])
def test_a_strategy_gives_the_results_of_decode(engine, name):
    for params, temperature in CASES:
        arguments = STRATEGIES[name](K), params, temperature
        assert_same(run(*arguments, runs=BLOCK, engine=engine), run(*arguments, runs=BLOCK))


def test_long_sequences_are_those_of_decode(engine):
    how = {"decoder": toys.Clock(), "steps": 200}
    found = run(Ancestral(K), toys.LONG, runs=4, engine=engine, **how)
    assert_same(found, run(Ancestral(K), toys.LONG, runs=400, **how))


def test_hindsight_gives_the_runs_and_the_inclusion_of_decode(engine):
    tokens = np.resize(exact.padded(list(TOY.enumerate(SMALL)), 3), (1, BLOCK, 3))
    expected = run(Hindsight(K), SMALL, runs=BLOCK, given=tokens)
    assert_same(run(Hindsight(K), SMALL, runs=BLOCK, engine=engine, given=tokens), expected)
    keys = jax.random.split(jax.random.key(0), (1, toys.RUNS, 1))[:, :BLOCK]
    arguments = TOY, SMALL, jnp.zeros((1, 4)), keys, CPSBS(K), tokens, Target(1.0)
    with mock.patch.object(inclusion, "decode", wraps=engine) as used:
        found = hindsight_log_inclusion(*arguments)
    used.assert_called_once()
    np.testing.assert_allclose(found[0], expected.report["log_inclusion"], **CLOSE)


@pytest.mark.parametrize("temperature", [0.4, 2.0], ids=["peaked", "flat"])
def test_pivotal_follows_its_design_however_its_ties_fall(engine, temperature):
    log_probs = TOY.enumerate(SMALL, temperature)
    design = set_designs.chances_of_sets(set_designs.stratified_pivotal, log_probs, K)
    found = final_sets(run(Pivotal(K), SMALL, temperature, engine=engine))
    assert chi_square_p(found, design) > LEVEL
    beams = run(Pivotal(K), PARAMS, temperature, engine=engine)
    test_contract.assert_unbiased(beams, temperature)


@pytest.mark.parametrize("case", ["two_outputs", "no_output", "nan"])
def test_pivotal_gives_the_results_of_decode_where_it_has_no_choice(engine, case):
    arguments = Pivotal(K), EDGES[case]
    assert_same(run(*arguments, runs=BLOCK, engine=engine), run(*arguments, runs=BLOCK))


@pytest.mark.parametrize("temperature", [0.4, 2.0], ids=["peaked", "flat"])
def test_cpsbs_follows_its_design_under_the_accelerators_tuning(temperature):
    design = test_designs.chances_of_sets(exact.every_run(TOY.enumerate(SMALL, temperature), K))
    found = final_sets(run(CPSBS(K), SMALL, temperature, engine=as_accelerator))
    assert chi_square_p(found, design) > LEVEL
    beams = run(CPSBS(K), PARAMS, temperature, engine=as_accelerator)
    test_contract.assert_unbiased(beams, temperature)


@pytest.mark.parametrize("kind", [CPSBS, Pivotal])
def test_the_tail_is_unbiased_under_the_accelerators_tuning(kind):
    beams = run(kind(2), WIDE_PARAMS, 1.0, WIDE, engine=as_accelerator)
    test_designs.assert_unbiased_in_the_tail(beams)
