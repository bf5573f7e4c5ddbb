"""Gemma 3's text models: a norm on both sides of each sublayer, and mostly sliding windows."""

import dataclasses
from collections.abc import Container

from cpsbs_jax.models.families import llama
from cpsbs_jax.models.families.rotary import FULL, SLIDING, rotary_span, spans_by_layer
from cpsbs_jax.models.layers import ACTIVATIONS
from cpsbs_jax.models.span import Span
from cpsbs_jax.models.stored import Config, Sources, layer_sources, refuse
from cpsbs_jax.models.transformer import Transformer

_DEFAULTS: Config = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 1e4,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
    "vocab_size": 262_208,
}


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    config = _DEFAULTS | config
    refuse(
        config,
        hidden_activation=tuple(ACTIVATIONS),
        attn_logit_softcapping=(),
        final_logit_softcapping=(),
        use_bidirectional_attention=(False,),
    )
    norms = {"head_norms": True, "output_norms": True, "scale_from_one": True}
    model, sources = llama.layout(
        config, stored, activation=config["hidden_activation"], mlp_bias=False, **norms
    )
    for i in range(model.layers):
        sources |= layer_sources(
            f"decoder/layer_{i}",
            f"model.layers.{i}.",
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        )
    model = dataclasses.replace(
        model,
        eos_ids=(1,),
        spans=_spans(config),
        input_scale=model.shape.width**0.5,
        query_scale=config["query_pre_attn_scalar"] ** -0.5,
    )
    return model, sources


def _spans(config: Config) -> tuple[Span, ...]:
    ropes = config.get("rope_parameters") or {}
    full = rotary_span(config | {"rope_parameters": ropes.get(FULL)})
    local = {"rope_theta": config["rope_local_base_freq"], "rope_parameters": ropes.get(SLIDING)}
    sliding = dataclasses.replace(rotary_span(local), window=config["sliding_window"])
    pattern = [SLIDING] * (config["sliding_window_pattern"] - 1) + [FULL]
    return spans_by_layer(config.get("layer_types") or pattern, full, sliding)
