"""Llama, and the families that share its layout."""

import dataclasses
from collections.abc import Container
from typing import Any

from cpsbs_jax.models.families.rotary import FULL, rotary_span
from cpsbs_jax.models.layers import ACTIVATIONS, Shape
from cpsbs_jax.models.stored import (
    Config,
    Sources,
    Stored,
    head_sources,
    layer_sources,
    refuse,
)
from cpsbs_jax.models.transformer import Transformer


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    refuse(
        config,
        use_sliding_window=(False,),
        sliding_window=(),
        layer_types=([FULL] * config["num_hidden_layers"],),
    )
    model, sources = layout(config, stored)
    ends = () if "eos_token_id" in config else (2,)
    return dataclasses.replace(model, eos_ids=ends, spans=(rotary_span(config),)), sources


def layout(config: Config, stored: Container[str], **variant: Any) -> tuple[Transformer, Sources]:
    """All but the end ids and the spans. `variant` has the fields in which a `Shape` differs."""
    refuse(
        config, hidden_act=tuple(ACTIVATIONS), rope_interleaved=(False,), partial_rotary_factor=(1,)
    )
    width, heads = config["hidden_size"], config["num_attention_heads"]
    attention_bias = config.get("attention_bias", False)
    shape = Shape(
        width=width,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or width // heads,
        hidden=config["intermediate_size"],
        activation=config.get("hidden_act", "silu"),
        gated=True,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.get("mlp_bias", False),
    )
    shape = dataclasses.replace(shape, **variant)
    model = Transformer(
        shape,
        config["vocab_size"],
        layers=config["num_hidden_layers"],
        eos_ids=(),
        positions="rotary",
        max_positions=config.get("max_position_embeddings"),
        query_scale=shape.head_size**-0.5,
    )
    sources = {"embedding": Stored(("model.embed_tokens.weight",))}
    sources |= layer_sources("decoder", "model.", norm="norm")
    for i in range(model.layers):
        ours, theirs = f"decoder/layer_{i}", f"model.layers.{i}."
        sources |= layer_sources(
            ours, theirs, attention_norm="input_layernorm", mlp_norm="post_attention_layernorm"
        )
        sources |= layer_sources(
            ours, f"{theirs}self_attn.", shape.qkv_bias, qkv="q_proj k_proj v_proj"
        )
        sources |= layer_sources(
            ours, f"{theirs}self_attn.", shape.output_bias, attention_out="o_proj"
        )
        sources |= layer_sources(
            ours, f"{theirs}mlp.", shape.mlp_bias, mlp_in="gate_proj up_proj", mlp_out="down_proj"
        )
        if shape.head_norms:
            sources |= layer_sources(
                ours, f"{theirs}self_attn.", query_norm="q_norm", key_norm="k_norm"
            )
    return model, sources | head_sources(stored, config.get("tie_word_embeddings", False))
