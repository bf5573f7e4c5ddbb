"""Qwen2, with biases on its queries, keys and values; and Qwen3, with norms on the first two."""

import dataclasses
from collections.abc import Container

from cpsbs_jax.models.families import llama
from cpsbs_jax.models.families.rotary import FULL, SLIDING, rotary_span, spans_by_layer
from cpsbs_jax.models.stored import Config, Sources
from cpsbs_jax.models.transformer import Transformer


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    variant = {"qkv_bias": True, "output_bias": False}
    if config["model_type"] == "qwen3":
        config, variant = {"head_dim": 128} | config, {"head_norms": True}
    model, sources = llama.layout(config, stored, mlp_bias=False, **variant)
    # The config states a window whether or not it is used.
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first_sliding = config.get("max_window_layers", 28)
    kinds = [SLIDING if i >= first_sliding else FULL for i in range(model.layers)]
    full = rotary_span(config)
    sliding = dataclasses.replace(full, window=window)
    spans = spans_by_layer(config.get("layer_types") or kinds, full, sliding)
    return dataclasses.replace(model, spans=spans), sources
