"""What a GPU or a TPU would be given, as far as a CPU can tell."""

import dataclasses
import os
import re
from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from cpsbs_jax import decode, sequence_log_probs
from cpsbs_jax.cli import process
from cpsbs_jax.cli.common import EngineFlags
from cpsbs_jax.common import hardware
from cpsbs_jax.models.layers import Shape
from cpsbs_jax.models.span import Span
from cpsbs_jax.models.transformer import Prompt, Transformer
from cpsbs_jax.strategies import BeamSearch
from tests.toys import STRATEGIES

MODEL = Transformer(Shape(8, 2, 1, 4, 8), 700, 1, (), "rotary", spans=(Span(window=6),))
WITH_ENCODER = Transformer(Shape(8, 2, 2, 4, 8), 700, 1, (), "relative", encoder_layers=1)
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
    for layers, platform in ((1, "cuda"), (3, "tpu")):
        model = dataclasses.replace(MODEL, layers=layers)
        params = jax.eval_shape(model.init, jax.random.key(0))
        traced = loop(model, STRATEGIES[name](3), 16).trace(params)
        assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()
        counts.append(loops_in(traced.jaxpr.jaxpr))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("tuning", [hardware.ACCELERATOR, hardware.CPU], ids=["accelerator", "cpu"])
@pytest.mark.parametrize("model", [MODEL, WITH_ENCODER], ids=["causal", "encoder"])
def test_a_cache_that_forks_and_grows_gives_what_teacher_forcing_gives(monkeypatch, tuning, model):
    monkeypatch.setattr(hardware, "chosen", tuning._replace(first_room=10))
    # A pool starts as whatever the memory held, and prompts this small would be copied to each row.
    monkeypatch.setattr(jax.lax, "empty", lambda shape, dtype: jnp.full(shape, jnp.nan, dtype))
    monkeypatch.setattr("cpsbs_jax.search.cache.packed._SMALL_BYTES", 0)
    params = jax.jit(model.init)(jax.random.key(0))
    beams = loop(model, BeamSearch(20), 20)(params)
    forced = sequence_log_probs(model, params, PROMPTS, beams.tokens[:, 0], beams.length[:, 0])[0]
    assert beams.valid.all()
    np.testing.assert_allclose(beams.log_prob[:, 0], forced, atol=1e-3)


def test_the_environment_chooses_a_tuning(monkeypatch):
    monkeypatch.setattr(hardware, "chosen", None)
    monkeypatch.setenv("CPSBS_TUNING", "accelerator")
    assert hardware.tuning() == hardware.ACCELERATOR
    monkeypatch.setenv("CPSBS_TUNING", "gpu")
    with pytest.raises(ValueError, match="must be cpu or accelerator"):
        hardware.tuning()


@pytest.mark.parametrize(
    ("coordinator", "setting", "bound"),
    [
        ("127.0.0.1:7", "", "127.0.0.1:7"),
        ("127.0.0.1:7", "127.0.0.2:8", "127.0.0.2:8"),
    ],
)
def test_a_cluster_given_in_full_is_not_detected(monkeypatch, coordinator, setting, bound):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", setting)
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        EngineFlags(coordinator=coordinator, num_processes=2, process_id=0).join()
    how = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bound}
    initialize.assert_called_once_with(coordinator, 2, 0, **how)


@pytest.mark.parametrize("own", ["--other", "--xla_gpu_deterministic_ops=false"])
def test_training_asks_for_a_fixed_order_of_sums_unless_the_user_chose(monkeypatch, own):
    monkeypatch.setenv("XLA_FLAGS", own)
    process.be_repeatable()
    added = ["--xla_gpu_deterministic_ops=true"] * (own == "--other")
    assert os.environ["XLA_FLAGS"].split() == [own, *added]


@pytest.mark.slow
@pytest.mark.optimised
def test_a_cpu_makes_no_wide_call_unless_enough_rows_are_live(monkeypatch):
    """With 40 rows one wide call covers them all, and XLA must still leave it in its own loop."""
    monkeypatch.setattr(hardware, "chosen", hardware.CPU)
    params = jax.eval_shape(MODEL.init, jax.random.key(0))
    program = loop(MODEL, BeamSearch(20), 4).lower(params).compile().as_text()
    wide = [body for body in program.split("\n\n") if re.search(r"f32\[64,\S+ dot\(", body)]
    # The body of the beam loop is the one that sorts the slots.
    assert wide and not any(" sort(" in body for body in wide)
