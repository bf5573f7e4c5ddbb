"""Llama, and the families that share its layout."""

from collections.abc import Container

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
    rope = config.get("rope_parameters") or {}
    qwen = config["model_type"] == "qwen2"
    refuse(rope, rope_type=("default",), type=("default",), partial_rotary_factor=(1,))
    refuse(
        config,
        hidden_act=tuple(ACTIVATIONS),
        rope_scaling=({"rope_type": "default"}, {"type": "default"}),
        rope_interleaved=(False,),
        partial_rotary_factor=(1,),
        use_sliding_window=(False,),
        layer_types=(["full_attention"] * config["num_hidden_layers"],),
        # Qwen2 states a window that applies only under use_sliding_window.
        **({} if qwen else {"sliding_window": ()}),
    )
    width, heads = config["hidden_size"], config["num_attention_heads"]
    attention_bias = not qwen and config.get("attention_bias", False)
    shape = Shape(
        width=width,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or width // heads,
        hidden=config["intermediate_size"],
        activation=config.get("hidden_act", "silu"),
        gated=True,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        qkv_bias=qwen or attention_bias,
        output_bias=attention_bias,
        mlp_bias=not qwen and config.get("mlp_bias", False),
    )
    model = Transformer(
        shape,
        config["vocab_size"],
        layers=config["num_hidden_layers"],
        eos_ids=(2,) if "eos_token_id" not in config and not qwen else (),
        positions="rotary",
        max_positions=config.get("max_position_embeddings"),
        rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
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
    return model, sources | head_sources(stored, config.get("tie_word_embeddings", False))
