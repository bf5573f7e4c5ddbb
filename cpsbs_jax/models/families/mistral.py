"""Mistral: Llama with a sliding window in every layer."""

import dataclasses
from collections.abc import Container

from cpsbs_jax.models.families import llama
from cpsbs_jax.models.stored import Config, Sources
from cpsbs_jax.models.transformer import Transformer

_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8}


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    config = _DEFAULTS | config
    model, sources = llama.describe(config | {"sliding_window": None}, stored)
    span = dataclasses.replace(model.spans[0], window=config["sliding_window"])
    return dataclasses.replace(model, spans=(span,)), sources
