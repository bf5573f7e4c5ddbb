"""Our strategies inside transformers' own `generate`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from cpsbs_jax.engines.keys import run_keys
from cpsbs_jax.engines.options import CONSTRAINTS, DecodeOptions
from cpsbs_jax.engines.torch.driver import drive
from cpsbs_jax.engines.torch.prefixes import Arguments, Module, Prefixes, evaluating, select_rows
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.strategies.named import Method, build_strategy
from cpsbs_jax.targets.target import Target
from cpsbs_jax.types import Beams, Strategy

_NOT_TAKEN = ("stop", "length_model", "coverage_penalty", "batch_size", "memory_gb", *CONSTRAINTS)
# Settings of `generate` that we have too, by our names.
_SHARED = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "epsilon_cutoff": "epsilon",
}
# Its other settings that would change the distribution.
_REFUSED = (
    *("bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size"),
    *("encoder_repetition_penalty", "eta_cutoff", "exponential_decay_length_penalty"),
    *("forced_eos_token_id", "guidance_scale", "max_time", "min_length", "min_new_tokens"),
    *("no_repeat_ngram_size", "repetition_penalty", "sequence_bias", "stop_strings"),
    *("suppress_tokens", "top_h", "typical_p", "watermarking_config"),
)


@dataclasses.dataclass
class GenerateOutput(ModelOutput):
    """K rows for each input, most probable first. An empty slot is padding, with −inf."""

    sequences: Tensor | None = None  # [B·K, length]
    log_probs: Tensor | None = None  # [B·K], under the distribution that was sampled
    log_weights: Tensor | None = (
        None  # [B·K]: Σ exp(log_weight)·f estimates E[f]; None for a search
    )


def decoding_method(method: Method, options: DecodeOptions) -> Callable[..., Any]:
    for name in _NOT_TAKEN:
        if getattr(options, name) is not None:
            raise ValueError(f"custom_generate does not take {name}; see from_transformers")
    strategy = build_strategy(method, options)

    # transformers reads this signature, to see which arguments it is to pass.
    def generate(model: Module, input_ids: Tensor, **model_kwargs: Any) -> object:
        return _generate(strategy, options, model, input_ids, model_kwargs)

    return generate


def _generate(
    strategy: Strategy, options: DecodeOptions, module: Module, ids: Tensor, arguments: Arguments
) -> Tensor | GenerateOutput:
    config = arguments.pop("generation_config")
    if module.config.model_type == "whisper":
        raise ValueError("Whisper's generate keeps one row for a clip; use from_transformers")
    target = _target(module, config, options)
    _refuse_own_objects(module, config, ids, arguments)
    ids, arguments = _one_row_each(config, ids, arguments)
    if (
        config.forced_bos_token_id is not None
        and ids.shape[1] == 1
        and module.config.is_encoder_decoder
    ):
        ids = torch.cat([ids, torch.full_like(ids, config.forced_bos_token_id)], dim=1)
    steps = (
        options.max_new_tokens
        if "max_new_tokens" in options.given
        else config.max_length - ids.shape[1]
    )
    ends = () if config.eos_token_id is None else tuple(np.ravel(config.eos_token_id).tolist())
    keys = run_keys(options.seed, np.arange(1, len(ids) + 1), 1)
    with evaluating(module):
        rows, rules = Prefixes(module, ids, arguments), Rules(strategy, target, ends, steps)
        beams = drive(rows, rules, keys, None, np.ones(keys.shape, bool))
    if beams.failed.any():
        raise FloatingPointError("the model gave NaN or infinite logits")
    filler = next((i for i in (config.pad_token_id, *ends) if i is not None), 0)
    output = _lay_out(beams, ids, filler)
    return output if config.return_dict_in_generate else output["sequences"]


def _asked_for(module: Module, config: GenerationConfig, name: str) -> bool:
    """Whether this call of `generate` set a value, and not the checkpoint or a default."""
    own = getattr(module.generation_config, name, None)
    unasked = config._get_default_generation_params().get(name) if own is None else own
    return bool(getattr(config, name, None) != unasked)


def _target(module: Module, config: GenerationConfig, options: DecodeOptions) -> Target:
    for name in _REFUSED:
        value = getattr(config, name, None)
        neutral = name.endswith(("penalty", "scale", "typical_p")) and value == 1
        neutral |= name == "min_length" and config.min_new_tokens is not None
        if value and not neutral and _asked_for(module, config, name):
            raise ValueError(f"custom_generate does not implement {name}; leave it out")
    values = {ours: getattr(options, ours) for ours in _SHARED.values()}
    for theirs, ours in _SHARED.items():
        if _asked_for(module, config, theirs) and getattr(config, theirs):
            if ours in options.given:
                raise ValueError(f"{ours} is given to both generate and custom_generate")
            values[ours] = getattr(config, theirs)
    return Target(**values)


def _refuse_own_objects(
    module: Module, config: GenerationConfig, ids: Tensor, arguments: Arguments
) -> None:
    """Drops the processors that the config made. One that the user gave must not be lost."""
    made = module._get_logits_processor(config, ids.shape[1], ids, device=ids.device)
    made = [*made, *module._get_stopping_criteria(config, [])]
    for each in (*arguments.pop("logits_processor"), *arguments.pop("stopping_criteria")):
        if type(each) not in map(type, made):
            raise ValueError(f"custom_generate does not apply {type(each).__name__}; leave it out")


def _one_row_each(
    config: GenerationConfig, ids: Tensor, arguments: Arguments
) -> tuple[Tensor, Arguments]:
    """Undoes the copies that `generate` made for its own beams."""
    index = torch.arange(0, len(ids), max(config.num_beams, config.num_return_sequences))
    for name in set(ALL_CACHE_NAMES) & arguments.keys():
        if getattr(arguments[name], "is_compileable", False) and config.cache_implementation:
            raise ValueError(
                "custom_generate needs a cache that can grow; set cache_implementation=None"
            )
    kept = {name: select_rows(value, index, len(ids)) for name, value in arguments.items()}
    return ids[index.to(ids.device)], kept


def _lay_out(beams: Beams, prompts: Tensor, filler: int) -> GenerateOutput:
    def as_rows(values: Any) -> Tensor:
        return torch.tensor(values.reshape(-1, *values.shape[3:]), device=prompts.device)

    tokens = np.asarray(beams.tokens)[..., : int(beams.length.max())]
    tokens = np.where(np.arange(tokens.shape[-1]) < beams.length[..., None], tokens, filler)
    before = prompts.repeat_interleave(tokens.shape[2], dim=0)
    sequences = torch.cat([before, as_rows(tokens).to(before.dtype)], dim=1)
    return GenerateOutput(
        sequences, as_rows(beams.log_prob), jax.tree.map(as_rows, beams.log_weight)
    )
