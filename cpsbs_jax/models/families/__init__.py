"""For each model family: its config as a Transformer, and where each parameter is stored."""

import re
from collections.abc import Callable, Container

from cpsbs_jax.models.families import bart, gemma, gpt2, llama, mistral, qwen, t5
from cpsbs_jax.models.stored import Config, Sources, Unsupported, refuse
from cpsbs_jax.models.transformer import Transformer

_FAMILIES: dict[str, Callable[[Config, Container[str]], tuple[Transformer, Sources]]] = {
    "t5": t5.describe,
    "mt5": t5.describe,
    "bart": bart.describe,
    "m2m_100": bart.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen.describe,
    "qwen3": qwen.describe,
    "gemma3_text": gemma.describe,
}


def describe(config: Config, stored: Container[str]) -> tuple[Transformer, Sources]:
    """The decoder for a Hugging Face config, given the names of the checkpoint's tensors."""
    kind = config.get("model_type")
    if kind not in _FAMILIES:
        raise Unsupported(
            f"model_type {kind!r} is not implemented; these are: {', '.join(_FAMILIES)}"
        )
    refuse(config, quantization_config=(), pruned_heads=({},), is_causal=(True,))
    for name in config.get("architectures") or ():
        # Such a model has all the tensors of a language model whose head is tied.
        if re.search("Classification|QuestionAnswering|Reward|EncoderModel", name):
            raise Unsupported(f"its architectures has {name}, which has no language-model head")
    try:
        return _FAMILIES[kind](config, stored)
    except KeyError as missing:
        raise ValueError(f"the checkpoint's config.json lacks {missing}") from None
