"""BART; and M2M100 and NLLB, which put their norms first and have fixed positions."""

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
    is_bart = config["model_type"] == "bart"
    width, heads = config["d_model"], config["decoder_attention_heads"]
    refuse(
        config,
        activation_function=tuple(ACTIVATIONS),
        encoder_attention_heads=(heads,),
        encoder_ffn_dim=(config["decoder_ffn_dim"],),
        is_encoder_decoder=(True,),
        tie_word_embeddings=(True,),
    )
    # Other classes have other heads, or the decoder alone.
    whole = "ForConditionalGeneration", "BartModel", "M2M100Model"
    others = [name for name in config.get("architectures") or [] if not name.endswith(whole)]
    refuse({"architectures": others}, architectures=([],))
    shape = Shape(
        width=width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        hidden=config["decoder_ffn_dim"],
        activation=config.get("activation_function", "gelu" if is_bart else "relu"),
        centred_norm=True,
        norm_epsilon=1e-5,
        post_norm=is_bart,
        qkv_bias=True,
        output_bias=True,
        cross_bias=True,
        mlp_bias=True,
    )
    model = Transformer(
        shape,
        config["vocab_size"],
        layers=config["decoder_layers"],
        eos_ids=(2,),
        positions="learned" if is_bart else "sinusoidal",
        encoder_layers=config["encoder_layers"],
        start_ids=(2,),
        max_positions=config.get("max_position_embeddings", 1024),
        first_position=2 if is_bart else config.get("pad_token_id", 1) + 1,
        input_scale=width**0.5 if config.get("scale_embedding", not is_bart) else 1.0,
        query_scale=shape.head_size**-0.5,
    )
    return model, _sources(model, stored)


def _sources(model: Transformer, stored: Container[str]) -> Sources:
    root = "" if "encoder.layers.0.fc1.weight" in stored else "model."
    tables = "shared", "encoder.embed_tokens", "decoder.embed_tokens"
    embedding = first_of(stored, *(f"{root}{table}.weight" for table in tables))
    sources = {"embedding": embedding} | head_sources(stored, tied=True)
    if "final_logits_bias" in stored:
        sources["logit_bias"] = Stored(("final_logits_bias",))
    if model.positions == "learned":
        sources["positions"] = Stored((f"{root}decoder.embed_positions.weight",))
        sources["encoder_positions"] = Stored((f"{root}encoder.embed_positions.weight",))
    norm = "layernorm_embedding" if model.shape.post_norm else "layer_norm"
    for side, layers in (("encoder", model.encoder_layers), ("decoder", model.layers)):
        of_side = Stored((f"{root}{side}.embed_tokens.weight",))
        if of_side.names[0] in stored and of_side != embedding:
            sources[f"{side}_embedding"] = of_side
        sources |= layer_sources(side, f"{root}{side}.", True, norm=norm)
        for i in range(layers):
            sources |= layer_sources(
                f"{side}/layer_{i}",
                f"{root}{side}.layers.{i}.",
                True,
                attention_norm="self_attn_layer_norm",
                qkv="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
                attention_out="self_attn.out_proj",
                mlp_norm="final_layer_norm",
                mlp_in="fc1",
                mlp_out="fc2",
            )
    for i in range(model.layers):
        theirs = f"{root}decoder.layers.{i}.encoder_attn"
        parts = {"cross_norm": "_layer_norm", "cross_query": ".q_proj", "cross_out": ".out_proj"}
        sources |= layer_sources(f"decoder/layer_{i}", theirs, True, **parts)
        for ours, leaf in (("cross_memory", "weight"), ("cross_bias", "bias")):
            sources[f"{ours}/{i}"] = Stored((f"{theirs}.k_proj.{leaf}", f"{theirs}.v_proj.{leaf}"))
    return sources
