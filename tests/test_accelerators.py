"""What a GPU or a TPU would be given, as far as a CPU can tell."""

import dataclasses
import os
from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from cpsbs_jax import decode, hardware, sequence_log_probs
from cpsbs_jax.cli import process
from cpsbs_jax.cli.common import HostFlags
from cpsbs_jax.models.layers import Shape
from cpsbs_jax.models.span import Span
from cpsbs_jax.models.transformer import Prompt, Transformer
from cpsbs_jax.search.cache.layout import Layout
from cpsbs_jax.search.loop import decode_in_pool
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.strategies import BeamSearch
from cpsbs_jax.targets.target import Target
from tests.toys import STRATEGIES

MODEL = Transformer(Shape(8, 2, 1, 4, 8), 700, 1, (), "rotary", spans=(Span(window=6),))
PROMPTS = Prompt(jnp.array([[3, 4, 5], [6, 7, 0]]), jnp.array([3, 2]))
KEYS = jax.random.split(jax.random.key(0), (2, 1))


@pytest.fixture(autouse=True)
def as_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "chosen", hardware.ACCELERATOR)


def loop(model, strategy, steps):
    """A function of the parameters that has not been traced before."""
    return jax.jit(
        lambda p: decode.__wrapped__(model, p, PROMPTS, KEYS, strategy, max_new_tokens=steps)
    )


def loops_in(jaxpr):
    inner = (loops_in(each) for each in jax.extend.core.subjaxprs(jaxpr))
    return sum(inner) + sum(each.primitive.name in ("while", "scan") for each in jaxpr.eqns)


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_method_lowers_with_loops_that_do_not_grow_with_the_layers(name):
    counts = []
    for layers, platform in ((1, "cuda"), (3, "tpu"), (1, "tpu"), (3, "cuda")):
        model = dataclasses.replace(MODEL, layers=layers)
        params = jax.eval_shape(model.init, jax.random.key(0))
        traced = loop(model, STRATEGIES[name](3), 16).trace(params)
        assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()
        counts.append(loops_in(traced.jaxpr.jaxpr))
    assert len(set(counts)) == 1


def trips_for_a_step(layers, steps):
    """Of the loops whose length depends on data, on average over the steps."""
    model, trips, fori_loop = dataclasses.replace(MODEL, layers=layers), [], jax.lax.fori_loop

    def counted(lower, upper, body, start):
        jax.debug.callback(trips.append, upper - lower)
        return fori_loop(lower, upper, body, start)

    with mock.patch.object(jax.lax, "fori_loop", counted):
        loop(model, BeamSearch(2), steps)(model.init(jax.random.key(0)))
        jax.effects_barrier()
    return sum(map(int, trips)) / steps


def test_a_steps_trips_grow_with_the_position_and_the_layers_on_a_cpu_alone(monkeypatch):
    # One trip each to select, to run the decoder and to store its keys.
    assert trips_for_a_step(1, 8) <= 3 and trips_for_a_step(2, 40) <= 3
    monkeypatch.setattr(hardware, "chosen", hardware.CPU)
    assert trips_for_a_step(2, 40) > trips_for_a_step(1, 8) + 2


@pytest.mark.parametrize("tuning", [hardware.ACCELERATOR, hardware.CPU], ids=["accelerator", "cpu"])
def test_a_history_is_read_rightly_from_a_pool_that_holds_nan(monkeypatch, tuning):
    monkeypatch.setattr(hardware, "chosen", tuning)
    params, rules = MODEL.init(jax.random.key(0)), Rules(BeamSearch(3), Target(), (), 20)
    shapes = Layout.plan(MODEL, params, PROMPTS, KEYS.shape, 3, 20).pool
    pool = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), shapes)
    run = jax.jit(lambda pool: decode_in_pool(MODEL, params, PROMPTS, KEYS, rules, pool=pool)[0])
    beams = run(pool)
    forced = sequence_log_probs(MODEL, params, PROMPTS, beams.tokens[:, 0], beams.length[:, 0])[0]
    assert beams.valid.all()
    np.testing.assert_allclose(beams.log_prob[:, 0], forced, atol=1e-3)


@pytest.mark.parametrize(
    ("coordinator", "setting", "bound"),
    [
        ("127.0.0.1:7", "", "127.0.0.1:7"),
        ("head.invalid:7", "", None),
        ("127.0.0.1:7", "127.0.0.2:8", "127.0.0.2:8"),
    ],
)
def test_a_cluster_given_in_full_is_not_detected(monkeypatch, coordinator, setting, bound):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", setting)
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        HostFlags(coordinator, 2, 0).join()
    how = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bound}
    initialize.assert_called_once_with(coordinator, 2, 0, **how)


@pytest.mark.parametrize("own", ["--other", "--xla_gpu_deterministic_ops=false"])
def test_training_asks_for_a_fixed_order_of_sums_unless_the_user_chose(monkeypatch, own):
    monkeypatch.setenv("XLA_FLAGS", own)
    process.be_repeatable()
    added = ["--xla_gpu_deterministic_ops=true"] * (own == "--other")
    assert os.environ["XLA_FLAGS"].split() == [own, *added]
