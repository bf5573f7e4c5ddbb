"""GPT-2."""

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
    refuse(
        config,
        activation_function=tuple(ACTIVATIONS),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    width, heads = config["n_embd"], config["n_head"]
    shape = Shape(
        width=width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        hidden=config.get("n_inner") or 4 * width,
        activation=config.get("activation_function", "gelu_new"),
        centred_norm=True,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )
    model = Transformer(
        shape,
        config["vocab_size"],
        layers=config["n_layer"],
        eos_ids=() if "eos_token_id" in config else (50256,),
        positions="learned",
        max_positions=config["n_positions"],
        query_scale=shape.head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0,
    )
    root = "transformer." if "transformer.wte.weight" in stored else ""
    sources = layer_sources("decoder", root, True, norm="ln_f")
    for i in range(model.layers):
        sources |= layer_sources(
            f"decoder/layer_{i}",
            f"{root}h.{i}.",
            True,
            attention_norm="ln_1",
            qkv="attn.c_attn",
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in="mlp.c_fc",
            mlp_out="mlp.c_proj",
        )
    sources = {path: Stored(s.names, path.endswith("kernel")) for path, s in sources.items()}
    sources["embedding"] = Stored((f"{root}wte.weight",))
    sources["positions"] = Stored((f"{root}wpe.weight",))
    return model, sources | head_sources(stored, config.get("tie_word_embeddings", True))
