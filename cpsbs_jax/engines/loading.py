"""From a name to a model, on whichever back end can run it."""

import contextlib
import dataclasses
import importlib.util
import inspect
import os
from typing import TYPE_CHECKING, Literal, Unpack

from cpsbs_jax.engines.flax import loading as flax_loading
from cpsbs_jax.engines.flax.model import FlaxModel
from cpsbs_jax.engines.input_format import InputFormat, InputFormatKeywords
from cpsbs_jax.engines.model import INSTALL, Model
from cpsbs_jax.engines.options import CONCURRENCY, Resources
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.stored import Unsupported
from cpsbs_jax.text.lines import check_segment

if TYPE_CHECKING:
    from torch.nn import Module

DEFAULT_MODEL = "google-t5/t5-small"
DEFAULT_PREFIX = "translate English to French: "
BACKENDS = ("auto", "flax", "transformers")
USE_FROM_TRANSFORMERS = "for a PyTorch model, use cpsbs_jax.from_transformers(model, tokenizer)"

# JAX takes three quarters of a GPU's memory when it starts, and a PyTorch model may come later.
if importlib.util.find_spec("torch"):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def load(
    name: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    prefix: str | None = None,
    chat: bool = False,
    dtype: str = "float32",
    precision: str = "highest",
    backend: Literal["auto", "flax", "transformers"] = "auto",
    revision: str | None = None,
    language: str | None = None,
    source_language: str | None = None,
    model_shards: int = 1,
    server: str | None = None,
    served_model: str | None = None,
    concurrency: int | None = None,
    **input_format: Unpack[InputFormatKeywords],
) -> Model:
    """A checkpoint with its tokenizer, for the text-level calls.

    Args:
        name: A hub name or a folder.
        prefix: Text put before each input. The default model gets the English-to-French one, and
            a folder from `train` the one that it was trained with.
        chat: Whether to wrap each input in the checkpoint's chat template.
        dtype: The weights' type: "float32" or "bfloat16", and on transformers also "float16".
        precision: Of matrix products on Flax: "highest", "high" or "default".
        backend: "auto" is Flax where it implements the checkpoint, and otherwise transformers.
        revision: A branch, a tag or a commit on the hub.
        language: A speech model's language, or a multilingual model's target tag.
        source_language: A multilingual model's source tag, if it takes one.
        model_shards: Splits a Flax model's weights and cache over this many devices.
        server: The address of vLLM, SGLang or llama.cpp, to sample from in place of weights.
            `name` then only gives the tokenizer. A key is read from CPSBS_API_KEY.
        served_model: The server's name for the model, if that is not `name`.
        concurrency: The requests in flight, unless a call says otherwise.
        **input_format: `control_tokens="prefix"` lets text such as </s> in the prefix be a control
            token, and `"input"` in the inputs too. `date` is what a chat template prints as the
            date, in ISO form; by default, now. Paths of audio files are relative to
            `audio_folder`. `chat_args` are passed to the chat template.
    """
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"load takes a name or a folder; {USE_FROM_TRANSFORMERS}")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if type(model_shards) is not int or model_shards < 1:
        raise ValueError(f"model_shards must be a whole number from 1; got {model_shards!r}")
    how, checkpoint = InputFormat.of(input_format), Checkpoint.find(name, revision, weights=False)
    prefix = _prefix_for(name, checkpoint, prefix)
    arguments = {"model": os.fspath(name), "chat": chat, "dtype": dtype, "precision": precision}
    arguments |= {"language": language, "source_language": source_language}
    arguments |= {"model_shards": model_shards, "date": input_format.get("date")}
    if server is not None:
        from cpsbs_jax.engines.server.model import ServerModel, connect  # slow to import

        _refuse_with_server(arguments | {"backend": backend})
        arguments = {n: arguments[n] for n in ("model", "chat", "date")}
        arguments |= {"server": server, "served_model": served_model}
        in_flight = Resources(concurrency=concurrency).concurrency or CONCURRENCY
        connection = connect(server, str(name), served_model, checkpoint, in_flight)
        return ServerModel(
            server=connection,
            tokenizer=connection.endpoint.tokenizer,
            checkpoint=checkpoint,
            prefix=prefix,
            chat=chat,
            input_format=how,
            loaded_with=arguments,
        )
    if served_model is not None or concurrency is not None:
        raise ValueError("served_model and concurrency go with server")
    reason = "backend is transformers"
    if backend != "transformers":
        try:
            checkpoint.check_supported()
            decoder, tokenizer = flax_loading.read(
                checkpoint.with_weights(), precision, language, source_language
            )
            decoder, params, devices = flax_loading.read_weights(
                checkpoint, decoder, dtype, model_shards
            )
            return FlaxModel(
                decoder=decoder,
                params=params,
                tokenizer=tokenizer,
                prefix=prefix,
                chat=chat,
                input_format=how,
                checkpoint=checkpoint,
                loaded_with=arguments,
                has_encoder=decoder.encoder_layers > 0,
                max_positions=decoder.max_positions,
                sharded_over=devices,
            )
        except Unsupported as error:
            if backend == "flax":
                raise ValueError(f"{error}; try backend transformers") from None
            reason = f"on Flax, {error}"
    if model_shards > 1:
        raise ValueError(f"model_shards is for the flax back end, and {reason}")
    _require_extra(reason)
    if precision != "highest":
        raise ValueError("precision is for the flax back end; PyTorch has settings of its own")
    from cpsbs_jax.engines.torch import loading

    module, given = loading.read(checkpoint, dtype)
    model = loading.wrap(module, given, prefix, chat, how, language, source_language)
    with contextlib.suppress(Unsupported):
        # transformers rebuilds some tokenizers from their class, and they then read otherwise.
        checkpoint.check_supported()
        tokenizer = flax_loading.read_tokenizer(checkpoint, source_language)
        model = dataclasses.replace(model, tokenizer=tokenizer)
    return dataclasses.replace(model, checkpoint=checkpoint, loaded_with=arguments)


def from_transformers(
    model: "Module",
    tokenizer: object,
    *,
    prefix: str = "",
    chat: bool = False,
    language: str | None = None,
    source_language: str | None = None,
    **input_format: Unpack[InputFormatKeywords],
) -> Model:
    """A model for every text-level call, from PyTorch objects in memory. It changes neither.

    Args:
        model: A causal, encoder-decoder or speech model of transformers, with or without LoRA
            adapters. It runs on its own device and in its own dtype.
        tokenizer: Its tokenizer, or for a speech model its processor.
        prefix: Text put before each input.
        chat: Whether to wrap each input in the tokenizer's chat template.
        language: A speech model's language, or a multilingual model's target tag.
        source_language: A multilingual model's source tag; by default, the tokenizer's.
        **input_format: See `load`.
    """
    _require_extra("from_transformers was called")
    from cpsbs_jax.engines.torch import loading

    check_segment(prefix, "the prefix")
    how = InputFormat.of(input_format)
    return loading.wrap(model, tokenizer, prefix, chat, how, language, source_language)


def load_like(model: Model, name: str | os.PathLike[str]) -> Model:
    """Another checkpoint that reads its inputs as `model` does."""
    how = {name: value for name, value in model.loaded_with.items() if name != "model"}
    how |= dataclasses.asdict(model.input_format) | {"prefix": model.prefix, "chat": model.chat}
    return load(name, **how)


def reading_otherwise(
    model: Model, prefix: str | None, chat: bool, **input_format: Unpack[InputFormatKeywords]
) -> Model:
    """What `load` would give with these arguments changed. It shares the weights."""
    assert model.checkpoint is not None
    return dataclasses.replace(
        model,
        prefix=_prefix_for(model.loaded_with["model"], model.checkpoint, prefix),
        chat=chat,
        input_format=InputFormat.of(
            {"audio_folder": model.input_format.audio_folder, **input_format}
        ),
        loaded_with={**model.loaded_with, "chat": chat, "date": input_format.get("date")},
    )


def _prefix_for(name: str | os.PathLike[str], checkpoint: Checkpoint, given: str | None) -> str:
    prefix = given
    if prefix is None:
        prefix = DEFAULT_PREFIX if name in (DEFAULT_MODEL, "t5-small") else checkpoint.prefix
    check_segment(prefix, "the prefix")
    return prefix


def check_model(model: object) -> Model:
    if not isinstance(model, Model):
        kind = type(model).__name__
        raise ValueError(f"expected a model from `load`, not a {kind}; {USE_FROM_TRANSFORMERS}")
    return model


def _refuse_with_server(arguments: dict[str, object]) -> None:
    defaults = inspect.signature(load).parameters
    for name in ("dtype", "precision", "backend", "language", "source_language", "model_shards"):
        if arguments[name] != defaults[name].default:
            raise ValueError(f"{name} does nothing with a server, which holds the model itself")


def _require_extra(reason: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ValueError(f"{reason}, so PyTorch and transformers are needed; {INSTALL}")
