"""Loading checkpoints, and adapting a user's own model."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from cpsbs_jax import decode, models, sequence_log_probs
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.transformer import Prompt
from cpsbs_jax.search.scoring import forced_logits, stepped_logits
from cpsbs_jax.strategies import BeamSearch
from tests.support import fixture, nnx_or_skip
from tests.toys import PARAMS, TOY
from tests.variants import PROMPT, TOKENS, VARIANTS, write_variant

EXPECTED = fixture("variant_scores.json")
PADDED = Prompt(np.array([*PROMPT, 1, 5, 5]), np.int32(len(PROMPT)))


def variant(folder, name, change=None, **storage):
    folder.mkdir(exist_ok=True)
    config = VARIANTS[name] | (change or {})
    return Checkpoint.find(write_variant(folder, config, EXPECTED[name]["shapes"], **storage))


def log_probs(checkpoint, logits=forced_logits, dtype="float32"):
    compute = jax.jit(logits, static_argnums=0)
    found = compute(checkpoint.decoder(), checkpoint.params(dtype), PADDED, np.array([TOKENS]))
    return np.asarray(jax.nn.log_softmax(found[0]))[range(len(TOKENS)), TOKENS]


@pytest.mark.slow
@pytest.mark.parametrize("logits", [forced_logits, stepped_logits])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.core] * (n == "gemma3")) for n in VARIANTS]
)
def test_variants_match_transformers(tmp_path, name, logits):
    found = log_probs(variant(tmp_path, name), logits)
    np.testing.assert_allclose(found, EXPECTED[name]["log_probs"], atol=1e-4)


@pytest.mark.core
def test_sharded_bfloat16_checkpoints(tmp_path):
    stored = variant(tmp_path, "qwen2", shards=3, dtype=ml_dtypes.bfloat16)
    assert stored.params("bfloat16")["embedding"].dtype == jnp.bfloat16
    for dtype in ("float32", "bfloat16"):
        found = log_probs(stored, dtype=dtype)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, EXPECTED["qwen2"]["log_probs"], atol=0.05)


@pytest.mark.parametrize("name", VARIANTS)
def test_an_export_loads_with_the_same_weights(tmp_path, name):
    stored = variant(tmp_path / "old", name)
    params = jax.tree.map(lambda leaf: np.asarray(leaf) + 1, stored.params())
    stored.export(params, "say: ", tmp_path)
    jax.tree.map(np.testing.assert_array_equal, Checkpoint.find(tmp_path).params(), params)
    assert Checkpoint.find(tmp_path).prefix == "say: "


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0}}),
        ("llama", {"sliding_window": 16}),
        ("llama", {"quantization_config": {"bits": 4}}),
        ("llama", {"model_type": "mamba"}),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("bart", {"encoder_ffn_dim": 8}),
        ("bart", {"architectures": ["BartForSequenceClassification"]}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("t5", {"feed_forward_proj": "gated-tanh"}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        variant(tmp_path, name, change).decoder()


def test_only_the_end_ids_of_a_generation_config_apply(tmp_path):
    plain = variant(tmp_path, "llama").decoder()
    settings = {"eos_token_id": [2, 0], "top_k": 1, "temperature": 0.1, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert Checkpoint.find(tmp_path).decoder() == dataclasses.replace(plain, eos_ids=(2, 0))


def test_pickled_weights_are_not_loaded(tmp_path):
    variant(tmp_path, "llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only safetensors"):
        Checkpoint.find(tmp_path).with_weights()


class Linen(nn.Module):
    causal: bool = True

    @nn.compact
    def __call__(self, inputs, tokens):
        x = nn.Embed(5, 8)(tokens) + inputs[:, None]
        return nn.Dense(5)(jnp.tanh(jnp.cumsum(x, axis=1) if self.causal else x + x.sum(1)))


def assert_decodes_as(decoder, params, full_pass):
    inputs, keys = jnp.ones((1, 8)), jax.random.split(jax.random.key(0), (1, 1))
    beams = decode(decoder, params, inputs, keys, BeamSearch(2), max_new_tokens=4)
    tokens, length = beams.tokens[0, 0, 1], beams.length[0, 0, 1]
    logits = full_pass(inputs, jnp.concatenate([jnp.array([4]), tokens[:-1]])[None])[0]
    expected = jax.nn.log_softmax(logits)[jnp.arange(4), tokens][:length].sum()
    assert beams.log_prob[0, 0, 1] == pytest.approx(float(expected), abs=1e-5)
    models.check_decoder(decoder, params, inputs[0], tokens)


@pytest.mark.core
def test_a_linen_module():
    params = Linen().init(jax.random.key(0), jnp.ones((1, 8)), jnp.zeros((1, 4), int))
    decoder = models.from_linen(Linen(), start_id=4, eos_ids=(0,))
    assert_decodes_as(decoder, params, lambda *x: Linen().apply(params, *x))
    peeking = models.from_linen(Linen(causal=False), start_id=4, eos_ids=(0,))
    with pytest.raises(ValueError, match="at step 0"):
        models.check_decoder(peeking, params, jnp.ones(8), jnp.array([1, 2, 3]))


@pytest.mark.core
def test_an_nnx_module():
    nnx = nnx_or_skip()

    class Module(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.out = nnx.Embed(5, 8, rngs=rngs), nnx.Linear(8, 5, rngs=rngs)

        def __call__(self, inputs, tokens):
            return self.out(jnp.tanh(jnp.cumsum(self.embed(tokens) + inputs[:, None], axis=1)))

    module = Module(nnx.Rngs(0))
    assert_decodes_as(*models.from_nnx(module, start_id=4, eos_ids=(0,)), module)


def test_a_plain_function_and_the_check_of_a_cached_step():
    def next_logits(params, inputs, tokens, length):
        row = jax.lax.fori_loop(0, length, lambda i, row: row * 4 + tokens[i] + 1, 0)
        return jnp.asarray(params)[row] + inputs

    def forward(params, inputs, tokens):
        return jnp.stack([next_logits(params, inputs, tokens, t) for t in range(3)])

    tokens, inputs = jnp.array([2, 1, 3]), jnp.zeros(4)
    decoder = models.FunctionDecoder(next_logits, eos_ids=(0,))
    found = sequence_log_probs(decoder, PARAMS, inputs[None], tokens[None, None], jnp.array([[3]]))
    assert found[0][0, 0] == pytest.approx(TOY.enumerate(PARAMS)[2, 1, 3], abs=1e-5)

    class Forgetful(models.ToyDecoder):
        def step(self, params, shared, cache, token, t):
            return cache, super().step(params, shared, cache, token, t)[1]

    models.check_decoder(TOY, jnp.asarray(PARAMS), inputs, tokens, forward)
    with pytest.raises(ValueError, match="at step 2"):
        models.check_decoder(Forgetful(4, 3), jnp.asarray(PARAMS), inputs, tokens, forward)
