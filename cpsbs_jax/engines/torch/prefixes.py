"""A transformers model in the middle of decoding, with one row for each distinct live prefix."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import EncoderDecoderCache, GenerationConfig, GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

# transformers' models differ in their arguments, and state no common type for them.
Module = Any
Arguments = dict[str, Any]


@contextlib.contextmanager
def evaluating(module: Module) -> Iterator[None]:
    """No dropout and no gradients; each part's mode is put back afterwards."""
    training = [part for part in module.modules() if part.training]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


def prepare(module: Module, inputs: Arguments, new_tokens: int) -> tuple[Tensor, Arguments]:
    """The first ids and the other arguments as `generate` makes them, with the encoder's output."""

    def stop_here(model: Module, input_ids: Tensor, **arguments: Any) -> tuple[Tensor, Arguments]:
        for name in ("logits_processor", "stopping_criteria", "generation_config"):
            del arguments[name]
        return input_ids, arguments

    # A copy with a blank config, so that none of the checkpoint's settings applies.
    stated, plain = module.generation_config, copy.copy(module)
    names = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"
    plain.generation_config = GenerationConfig(**{name: getattr(stated, name) for name in names})
    if plain.generation_config.pad_token_id is None:
        plain.generation_config.pad_token_id = 0
    if "decoder_input_ids" in inputs:
        plain.generation_config.decoder_start_token_id = int(inputs["decoder_input_ids"][0, 0])
    length = inputs["decoder_input_ids" if module.config.is_encoder_decoder else "input_ids"].shape[
        1
    ]
    plain.generation_config.max_length = length + new_tokens
    # Some models, such as Whisper, wrap `generate` in a procedure of their own.
    prepared = GenerationMixin.generate(plain, custom_generate=stop_here, **inputs)
    return cast(tuple[Tensor, Arguments], prepared)


class Prefixes:
    """`logits` [rows, V] is for the token after each row. At first, row b is input b."""

    def __init__(self, module: Module, ids: Tensor, arguments: Arguments):
        self._module, self._ids, self._arguments = module, ids, dict(arguments)
        self._owner = np.arange(len(ids))
        self._forward(is_first_iteration=True)

    def extend(self, parent: np.ndarray, token: np.ndarray) -> None:
        """Makes row i the old row parent[i], followed by token[i]."""
        if not np.array_equal(parent, np.arange(len(self._ids))):
            self._reorder(parent)
        new = torch.as_tensor(token, dtype=self._ids.dtype, device=self._ids.device)
        self._ids = torch.cat([self._ids, new[:, None]], dim=1)
        self._forward(next_sequence_length=1 if self._arguments["use_cache"] else None)

    def cache_bytes(self) -> int:
        return sum(t.numel() * t.element_size() for t in _tensors(self._arguments, set()))

    def _forward(self, **when: Any) -> None:
        module = self._module
        inputs = module.prepare_inputs_for_generation(self._ids, **when, **self._arguments)
        outputs = module(**inputs, return_dict=True)
        self._arguments = module._update_model_kwargs_for_generation(
            outputs, self._arguments, is_encoder_decoder=module.config.is_encoder_decoder
        )
        self.logits: Tensor = outputs.logits[:, -1]

    def _reorder(self, parent: np.ndarray) -> None:
        index = torch.as_tensor(parent, dtype=torch.long, device=self._ids.device)
        # What depends on the input alone stays in place while each row keeps its input.
        same_inputs = np.array_equal(self._owner[parent], self._owner)
        for name, value in self._arguments.items():
            if name in ALL_CACHE_NAMES and value is not None:
                self._arguments[name] = self._reorder_cache(value, index, same_inputs)
            elif name != "encoder_outputs" or not same_inputs:
                self._arguments[name] = select_rows(value, index, len(self._ids))
        self._ids, self._owner = self._ids[index], self._owner[parent]

    def _reorder_cache(self, cache: Any, index: Tensor, same_inputs: bool) -> Any:
        if hasattr(self._module, "_reorder_cache"):
            return self._module._reorder_cache(cache, index)
        if not hasattr(cache, "reorder_cache"):
            raise ValueError(f"{type(self._module).__name__} has a cache that no beam can reorder")
        only_own = same_inputs and type(cache) is EncoderDecoderCache
        (cache.self_attention_cache if only_own else cache).reorder_cache(index)
        return cache


def select_rows(value: Any, index: Tensor, rows: int) -> Any:
    """An argument with `rows` rows, at `index`. What has no rows is left as it is."""
    if isinstance(value, dict):
        return type(value)(**{name: select_rows(v, index, rows) for name, v in value.items()})
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    # Positions along several axes are stacked in front of the rows.
    stacked = value.ndim == 3 and not value.is_floating_point() and value.shape[1] == rows
    if stacked or len(value) == rows:
        return value.index_select(int(stacked), index.to(value.device))
    return value


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    value = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    for part in value.values() if isinstance(value, dict) else value:
        yield from _tensors(part, seen)
