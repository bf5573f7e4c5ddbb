"""T5, Flan-T5 and mT5."""

from collections.abc import Container

from cpsbs_jax.models.layers import ACTIVATIONS, Shape
from cpsbs_jax.models.stored import (
    Config,
    Sources,
    Stored,
    first_of,
    head_sources,
    layer_sources,
    refuse,
)
from cpsbs_jax.models.transformer import Transformer


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    if config["model_type"] == "mt5":
        config = {"feed_forward_proj": "gated-gelu"} | config | {"scale_decoder_outputs": False}
    kind = config.get("feed_forward_proj", "relu")
    refuse(config, feed_forward_proj=(*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS)))
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    refuse(config, dense_act_fn=tuple(ACTIVATIONS))
    shape = Shape(
        width=config["d_model"],
        heads=config["num_heads"],
        kv_heads=config["num_heads"],
        head_size=config["d_kv"],
        hidden=config["d_ff"],
        activation=config.get("dense_act_fn") or activation,
        gated=config.get("is_gated_act", kind.startswith("gated-")),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
    )
    tied = config.get("tie_word_embeddings", True)
    model = Transformer(
        shape,
        config["vocab_size"],
        layers=config.get("num_decoder_layers") or config["num_layers"],
        eos_ids=(1,),
        positions="relative",
        encoder_layers=config["num_layers"],
        start_ids=(config.get("decoder_start_token_id") or 0,),
        buckets=config.get("relative_attention_num_buckets", 32),
        bucket_reach=config.get("relative_attention_max_distance", 128),
        output_scale=shape.width**-0.5 if config.get("scale_decoder_outputs", tied) else 1.0,
    )
    embeddings = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
    sources = {"embedding": first_of(stored, *embeddings)} | head_sources(stored, tied)
    for side, layers, mlp in (("encoder", model.encoder_layers, 1), ("decoder", model.layers, 2)):
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        sources[f"{side}_bias"] = Stored((bias,))
        of_side = Stored((f"{side}.embed_tokens.weight",))
        if of_side.names[0] in stored and of_side != sources["embedding"]:
            sources[f"{side}_embedding"] = of_side
        sources |= layer_sources(side, f"{side}.", norm="final_layer_norm")
        dense = f"{mlp}.DenseReluDense"
        for i in range(layers):
            ours, theirs = f"{side}/layer_{i}", f"{side}.block.{i}.layer."
            sources |= layer_sources(
                ours,
                theirs,
                attention_norm="0.layer_norm",
                qkv="0.SelfAttention.q 0.SelfAttention.k 0.SelfAttention.v",
                attention_out="0.SelfAttention.o",
                mlp_norm=f"{mlp}.layer_norm",
                mlp_in=f"{dense}.wi_0 {dense}.wi_1" if shape.gated else f"{dense}.wi",
                mlp_out=f"{dense}.wo",
            )
            if side == "decoder":
                cross = "1.EncDecAttention"
                parts = {"cross_query": f"{cross}.q", "cross_out": f"{cross}.o"}
                sources |= layer_sources(ours, theirs, False, cross_norm="1.layer_norm", **parts)
                names = f"{theirs}{cross}.k.weight", f"{theirs}{cross}.v.weight"
                sources[f"cross_memory/{i}"] = Stored(names)
    return model, sources
