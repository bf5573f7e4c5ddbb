"""For each model family: its config as a Transformer, and where each parameter is stored."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from cpsbs_jax.models.layers import ACTIVATIONS, Shape
from cpsbs_jax.models.transformer import Transformer

Config = dict[str, Any]


class Stored(NamedTuple):
    """The tensors that, joined along their output axis, make one of our parameters."""

    names: tuple[str, ...]
    transposed: bool = False


# Our parameter's path, with "/" between its parts -> its tensors.
Sources = dict[str, Stored]


def _refuse(config: Config, **implemented: tuple) -> None:
    for name, values in implemented.items():
        if config.get(name) is not None and config[name] not in values:
            raise ValueError(
                f"the checkpoint sets {name} = {config[name]!r}, which is not implemented"
            )


def _first(stored: Container[str], *names: str) -> Stored:
    return Stored((next((name for name in names if name in stored), names[0]),))


def _head(stored: Container[str], tied: bool) -> Sources:
    own = not tied or "lm_head.weight" in stored
    return {"head": Stored(("lm_head.weight",))} if own else {}


def _layer(ours: str, theirs: str, bias: bool = False, **parts: str) -> Sources:
    """Linear maps and norms by our names; theirs are apart by spaces where we join several."""
    sources = {}
    for part, names in parts.items():
        leaves = {"scale" if part.endswith("norm") else "kernel": "weight"}
        for leaf, suffix in (leaves | ({"bias": "bias"} if bias else {})).items():
            stored = tuple(f"{theirs}{name}.{suffix}" for name in names.split())
            sources[f"{ours}/{part}/{leaf}"] = Stored(stored)
    return sources


def _t5(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    kind = config.get("feed_forward_proj", "relu")
    _refuse(config, feed_forward_proj=(*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS)))
    shape = Shape(
        width=config["d_model"],
        heads=config["num_heads"],
        kv_heads=config["num_heads"],
        head_size=config["d_kv"],
        hidden=config["d_ff"],
        activation="gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        gated=kind.startswith("gated-"),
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
        start_id=config.get("decoder_start_token_id") or 0,
        buckets=config.get("relative_attention_num_buckets", 32),
        bucket_reach=config.get("relative_attention_max_distance", 128),
        output_scale=shape.width**-0.5 if config.get("scale_decoder_outputs", tied) else 1.0,
    )
    embeddings = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
    sources = {"embedding": _first(stored, *embeddings)} | _head(stored, tied)
    for side, layers, mlp in (("encoder", model.encoder_layers, 1), ("decoder", model.layers, 2)):
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        sources[f"{side}_bias"] = Stored((bias,))
        sources |= _layer(side, f"{side}.", norm="final_layer_norm")
        dense = f"{mlp}.DenseReluDense"
        for i in range(layers):
            ours, theirs = f"{side}/layer_{i}", f"{side}.block.{i}.layer."
            sources |= _layer(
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
                sources |= _layer(ours, theirs, False, cross_norm="1.layer_norm", **parts)
                names = f"{theirs}{cross}.k.weight", f"{theirs}{cross}.v.weight"
                sources[f"cross_memory/{i}"] = Stored(names)
    return model, sources


def _gpt2(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    _refuse(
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
        eos_ids=(),
        positions="learned",
        max_positions=config["n_positions"],
        query_scale=shape.head_size**-0.5 if config.get("scale_attn_weights", True) else 1.0,
    )
    root = "transformer." if "transformer.wte.weight" in stored else ""
    sources = _layer("decoder", root, True, norm="ln_f")
    for i in range(model.layers):
        sources |= _layer(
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
    return model, sources | _head(stored, config.get("tie_word_embeddings", True))


def _llama(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    rope = config.get("rope_parameters") or {}
    qwen = config["model_type"] == "qwen2"
    _refuse(rope, rope_type=("default",), type=("default",), partial_rotary_factor=(1,))
    _refuse(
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
        eos_ids=(),
        positions="rotary",
        max_positions=config.get("max_position_embeddings"),
        rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
        query_scale=shape.head_size**-0.5,
    )
    sources = {"embedding": Stored(("model.embed_tokens.weight",))}
    sources |= _layer("decoder", "model.", norm="norm")
    for i in range(model.layers):
        ours, theirs = f"decoder/layer_{i}", f"model.layers.{i}."
        sources |= _layer(
            ours, theirs, attention_norm="input_layernorm", mlp_norm="post_attention_layernorm"
        )
        sources |= _layer(ours, f"{theirs}self_attn.", shape.qkv_bias, qkv="q_proj k_proj v_proj")
        sources |= _layer(ours, f"{theirs}self_attn.", shape.output_bias, attention_out="o_proj")
        sources |= _layer(
            ours, f"{theirs}mlp.", shape.mlp_bias, mlp_in="gate_proj up_proj", mlp_out="down_proj"
        )
    return model, sources | _head(stored, config.get("tie_word_embeddings", False))


_FAMILIES: dict[str, Callable[[Config, Container[str]], tuple[Transformer, Sources]]] = {
    "t5": _t5,
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": _llama,
}


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    """The decoder for a Hugging Face config, given the names of the checkpoint's tensors."""
    kind = config.get("model_type")
    if kind not in _FAMILIES:
        raise ValueError(
            f"model_type {kind!r} is not implemented; these are: {', '.join(_FAMILIES)}"
        )
    _refuse(config, quantization_config=(), pruned_heads=({},))
    try:
        return _FAMILIES[kind](config, stored)
    except KeyError as missing:
        raise ValueError(f"the checkpoint's config.json lacks {missing}") from None
