"""Reads a checkpoint with transformers, and makes a Model of what is in memory."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging

from cpsbs_jax.engines.forced import find_tag, language_tags
from cpsbs_jax.engines.input_format import InputFormat
from cpsbs_jax.engines.model import INSTALL
from cpsbs_jax.engines.torch import forced
from cpsbs_jax.engines.torch.model import TorchModel
from cpsbs_jax.engines.torch.network import Network
from cpsbs_jax.engines.torch.pieces import wrap_tokenizer
from cpsbs_jax.engines.torch.prefixes import Module
from cpsbs_jax.models.checkpoint import ADAPTER, Checkpoint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# In the order of preference: BART and Whisper also have a causal class, for their decoder alone.
_KINDS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_AUDIO_INPUTS = ("input_features", "input_values")


def read(checkpoint: Checkpoint, dtype: str) -> tuple[Module, object]:
    """The model, with its adapter if it has one, and its tokenizer or processor."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    adapter, base = checkpoint.settings(ADAPTER), checkpoint
    if adapter and importlib.util.find_spec("peft") is None:
        raise ValueError(f"{checkpoint} has an adapter ({ADAPTER}); run: pip install peft")
    if adapter.get("alora_invocation_tokens"):
        raise ValueError(f"{checkpoint} is an aLoRA adapter, which is not implemented")
    if adapter and not checkpoint.settings("config.json"):
        name, revision = adapter["base_model_name_or_path"], adapter.get("revision")
        base = Checkpoint.find(name, revision, weights=False)
    kind = _auto_class(base)
    with _one_line(checkpoint):
        module, report = getattr(transformers, kind).from_pretrained(
            **_where(base), dtype=DTYPES[dtype], output_loading_info=True, weights_only=True
        )
        if adapter and base is not checkpoint:
            where = {"revision": checkpoint.revision} if checkpoint.name else {}
            module.load_adapter(checkpoint.name or str(checkpoint.folder), adapter_kwargs=where)
        has_tokenizer = checkpoint.settings("tokenizer_config.json")
        tokenizer = _read_tokenizer(checkpoint if has_tokenizer else base, module)
    if adapter:
        _check_adapter(checkpoint, module)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{checkpoint} lacks the tensor {missing[0]}, so it has no whole language model"
        )
    return module.to("cuda") if torch.cuda.is_available() else module, tokenizer


def _check_adapter(checkpoint: Checkpoint, module: Module) -> None:
    """transformers passes over tensors whose names fit no layer, which leaves the base model."""
    from peft import load_peft_weights

    place, revision = checkpoint.name or str(checkpoint.folder), checkpoint.revision
    stored = load_peft_weights(place, device="cpu", revision=revision)
    loaded = (name for name, _ in module.named_parameters() if "lora_" in name)
    expected = {name.replace(".default", "") for name in loaded}
    present = {name.removeprefix("base_model.model.") for name in stored if "lora_" in name}
    # A mixture of experts joins its tensors as it loads, so their names change.
    if odd := sorted(name for name in expected ^ present if "experts" not in name):
        raise ValueError(f"the adapter of {checkpoint} does not fit its model, as at {odd[0]}")


def wrap(
    module: Module,
    given: Any,
    prefix: str,
    chat: bool,
    input_format: InputFormat,
    language: str | None,
    source_language: str | None,
) -> TorchModel:
    """`given` is the tokenizer, or a processor that holds it."""
    module, extractor = language_model(module), None
    if module.main_input_name in _AUDIO_INPUTS:
        extractor = getattr(given, "feature_extractor", None)
        if extractor is None:
            raise ValueError("a speech model needs its processor, and not the tokenizer alone")
        if not all(map(importlib.util.find_spec, ("soundfile", "soxr"))):
            raise ValueError(f"speech needs soundfile and soxr; {INSTALL}")
        if prefix or chat:
            raise ValueError("a speech model takes no prefix and no chat template")
    elif module.main_input_name != "input_ids":
        raise ValueError(f"this model reads {module.main_input_name}, not text or speech")
    given = getattr(given, "tokenizer", given)
    if not isinstance(given, transformers.PreTrainedTokenizerBase):
        raise ValueError(f"a {type(given).__name__} is no tokenizer of transformers")

    vocabulary = given.get_vocab() | getattr(given, "lang_token_to_id", {})  # M2M100's tags
    tags = language_tags(vocabulary) if module.config.is_encoder_decoder else {}
    if source_language:
        source_language = find_tag(source_language, tags).strip("_")
    start: tuple[int, ...] = ()
    if module.config.model_type == "whisper":
        start = forced.whisper_start(module, language)
    else:
        tag = find_tag(language, tags) if language else None
        if tag and tag.startswith(">>"):
            prefix, tag = f"{tag} {prefix}", None  # Marian reads its target tag in the source
        if module.config.is_encoder_decoder:
            tag_ids = {vocabulary[each] for each in tags.values()}
            start = forced.decoder_start(module, vocabulary[tag] if tag else None, tag_ids)
    tokenizer = wrap_tokenizer(given, source_language)
    if module.config.model_type == "whisper":
        tokenizer.hide(token for text, token in vocabulary.items() if _TIMESTAMP.fullmatch(text))
    return TorchModel(
        network=Network(module, start, extractor),
        tokenizer=tokenizer,
        prefix=prefix,
        chat=chat,
        input_format=input_format,
    )


def language_model(module: Module) -> Module:
    """The model inside any wrapper. LoRA's layers are part of it."""
    module = getattr(module, "_orig_mod", module)  # from torch.compile
    if hasattr(module, "get_base_model"):
        config = module.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"adapters that add to the prompt ({type(config).__name__}) are not implemented"
            )
        module = module.get_base_model()
    config = getattr(module, "config", None)
    if config is None or not isinstance(module, transformers.GenerationMixin):
        raise ValueError(f"{type(module).__name__} has no language-model head")
    if getattr(config, "is_causal", True) is False:
        raise ValueError(f"{type(module).__name__} has is_causal = false, so it is no decoder")
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", True)
    if not is_decoder and config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise ValueError(f"{type(module).__name__} is an encoder, with no language-model head")
    return module


def _read_tokenizer(checkpoint: Checkpoint, module: Module) -> object:
    if module.main_input_name in _AUDIO_INPUTS:
        return transformers.AutoProcessor.from_pretrained(**_where(checkpoint))
    file = checkpoint.folder / "tokenizer.json"
    if file.exists() and not checkpoint.settings("tokenizer_config.json"):
        # transformers would guess a class from the model's type, and rebuild the file as that.
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(file))
    return transformers.AutoTokenizer.from_pretrained(**_where(checkpoint))


def _auto_class(checkpoint: Checkpoint) -> str:
    """The class that loads this checkpoint, from its config and before any download."""
    config = checkpoint.settings("config.json", required=True)
    kind, stated = config.get("model_type", ""), config.get("architectures") or []
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in config:
            raise ValueError(
                f"{checkpoint} needs remote code, and no code from a checkpoint is run"
            )
        raise ValueError(f"transformers {transformers.__version__} has no model_type {kind!r}")
    known = {auto: names[kind] for auto, names in _KINDS.items() if kind in names}
    for auto, name in known.items():
        if name in stated:
            return auto
    # Older checkpoints state older names, such as T5WithLMHeadModel.
    has_head = any(
        name.endswith(("LMHeadModel", "CausalLM", "ConditionalGeneration")) for name in stated
    )
    # BART's base class has the same tensors, as its head is its embedding.
    is_base = (
        stated == [modeling_auto.MODEL_MAPPING_NAMES.get(kind)] and "AutoModelForSeq2SeqLM" in known
    )
    if not known or (stated and not has_head and not is_base):
        raise ValueError(
            f"{checkpoint} is a {(stated or [kind])[0]}, which has no language-model head"
        )
    return next(iter(known))


def _where(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "pretrained_model_name_or_path": checkpoint.name or str(checkpoint.folder),
        "revision": checkpoint.revision or "main",
        "trust_remote_code": False,
    }


@contextlib.contextmanager
def _one_line(checkpoint: Checkpoint) -> Iterator[None]:
    """Keeps transformers' reports off the terminal, and makes one line of its errors."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if bars and not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # each file format has errors of its own
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            reason = "it needs remote code, and no code from a checkpoint is run"
        raise ValueError(f"transformers cannot load {checkpoint}: {reason}") from None
    finally:
        logging.set_verbosity(verbosity)
        if bars and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()
