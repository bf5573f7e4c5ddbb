"""Our strategies inside transformers' `generate`."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.engines.keys import run_keys
from cpsbs_jax.engines.options import ABOVE_ZERO, CONSTRAINTS, Distribution, Resources
from cpsbs_jax.engines.target import plain_target
from cpsbs_jax.engines.torch.driver import drive
from cpsbs_jax.engines.torch.prefixes import Arguments, Module, Prefixes, evaluating, select_rows
from cpsbs_jax.search.steps import Rules, WithContext
from cpsbs_jax.strategies.named import build_strategy, chosen_method
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.types import Beams, PyTree, Strategy

_NOT_TAKEN = ("stop", "cut", "length_model", "coverage_penalty", *Resources.options(), *CONSTRAINTS)
# Settings of `generate` that we have too, by our names.
_SHARED = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "epsilon_cutoff": "epsilon",
    "min_new_tokens": "min_new_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "repetition_penalty": "repetition_penalty",
}
# Its other settings that are obeyed. One that is not listed here is refused.
_OBEYED = (
    *("inputs", "custom_generate", "return_dict_in_generate", "max_length", "max_new_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("decoder_start_token_id", "forced_bos_token_id"),
    *("do_sample", "num_beams", "num_return_sequences"),  # which must agree with the method
)
# Those that change no result.
_HARMLESS = (
    *("use_cache", "cache_implementation", "disable_compile", "renormalize_logits"),
    *("transformers_version", "_from_model_config"),
)
_CACHES = {"past_key_values", "cache", *ALL_CACHE_NAMES}
# Those that 1 turns off. Any other is off at 0, False or an empty list.
_OFF_AT_ONE = ("encoder_repetition_penalty", "guidance_scale", "typical_p", "num_beam_groups")


@dataclasses.dataclass
class GenerateOutput(ModelOutput):
    """K rows for each input, most probable first. An empty slot is padding, with −inf."""

    sequences: Tensor | None = None  # [B·K, length]
    log_probs: Tensor | None = None  # [B·K], under the distribution that was sampled
    # [B·K]: Σ exp(log_weight)·f estimates E[f]; None for a search
    log_weights: Tensor | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(Composed):
    distribution: Distribution = group(temperature=ABOVE_ZERO)
    method: MethodOptions = group()
    resources: Resources = group()


def decoding_method(options: GenerateOptions) -> Callable[..., object]:
    for name in (name for name in _NOT_TAKEN if options.given.get(name) is not None):
        raise ValueError(f"custom_generate does not take {name}; see from_transformers")
    strategy = build_strategy(chosen_method(options.method), options.method)

    # transformers reads this signature, to see which arguments it is to pass.
    def generate(model: Module, input_ids: Tensor, **model_kwargs: object) -> object:
        return _generate(strategy, options, model, input_ids, model_kwargs)

    return generate


def _generate(
    strategy: Strategy, options: GenerateOptions, module: Module, ids: Tensor, arguments: Arguments
) -> Tensor | GenerateOutput:
    config = arguments.pop("generation_config")
    if module.config.model_type == "whisper":
        raise ValueError("Whisper's generate keeps one row for a clip; use from_transformers")
    asked = _asked_of_generate()
    _refuse_unapplied(asked, strategy, options)
    wanted = _target_options(asked, options.distribution)
    del arguments["logits_processor"], arguments["stopping_criteria"]  # the checkpoint's
    ids, arguments = _one_row_each(config, ids, arguments)
    has_only_its_start = module.config.is_encoder_decoder and ids.shape[1] == 1
    if has_only_its_start and config.forced_bos_token_id is not None:
        ids = torch.cat([ids, torch.full_like(ids, config.forced_bos_token_id)], dim=1)
    steps = options.distribution.max_new_tokens
    if "max_new_tokens" not in options.given:
        steps = config.max_length - ids.shape[1]
    ends = () if config.eos_token_id is None else tuple(np.ravel(config.eos_token_id).tolist())
    # With no seed, each call draws afresh from PyTorch's generator, as `generate` itself does.
    seed = options.method.seed if "seed" in options.given else int(torch.randint(2**31, ()))
    keys = run_keys(np.uint32(seed), np.arange(1, len(ids) + 1), 1)
    with evaluating(module):
        rows = Prefixes(module, ids, arguments)
        target = plain_target(wanted, ends, rows.logits.shape[1])
        context: PyTree = ids.cpu().numpy().astype(np.int32)[:, None]
        given = WithContext(context) if target.reads_context else None
        beams = drive(
            rows, Rules(strategy, target, ends, steps), keys, given, np.ones(keys.shape, bool)
        )
    if beams.failed.any():
        raise FloatingPointError("the model gave NaN or infinite logits")
    filler = next((i for i in (config.pad_token_id, *ends) if i is not None), 0)
    output = _lay_out(beams, ids, filler)
    return output if config.return_dict_in_generate else output["sequences"]


def _asked_of_generate() -> Arguments:
    """What the user passed to the call of `generate` that we are inside.

    transformers merges that with the checkpoint's settings and its own defaults before it calls us.
    A value that equals one of those could then not be told from one that nobody asked for.
    """
    generate, frame = inspect.unwrap(GenerationMixin.generate), inspect.currentframe()
    while frame and frame.f_code is not generate.__code__:
        frame = frame.f_back
    # `generate` changes its own arguments, but the decorator around it still has them as given.
    wrapper = frame.f_back.f_locals if frame and frame.f_back else {}
    if not {"args", "kwargs"} <= wrapper.keys():
        raise ValueError("custom_generate cannot see what this version of generate was asked for")
    asked = dict(inspect.signature(generate).bind(*wrapper["args"], **wrapper["kwargs"]).arguments)
    config = asked.pop("generation_config", None)
    if config is None or config is asked["self"].generation_config:
        config = GenerationConfig()
    del asked["self"]
    # The other keywords are the model's inputs, which transformers checks and hands on.
    keywords = asked.pop("kwargs", {}).items()
    settings = {name: value for name, value in keywords if _is_setting(name, config)}
    asked = config.to_diff_dict() | asked | settings
    return {name: value for name, value in asked.items() if value is not None}


def _is_setting(name: str, config: GenerationConfig) -> bool:
    return hasattr(config, name) or name in _CACHES or name == "assistant_tokenizer"


def _is_off(name: str, value: object) -> bool:
    if name in _OFF_AT_ONE:
        return value == 1
    is_empty = isinstance(value, int | float | list | tuple | dict) and not value
    return is_empty and not name.endswith("token_id")


def _refuse_unapplied(asked: Arguments, strategy: Strategy, options: GenerateOptions) -> None:
    k = strategy.k
    for each in (*asked.get("logits_processor", ()), *asked.get("stopping_criteria", ())):
        raise ValueError(f"custom_generate does not apply {type(each).__name__}; leave it out")
    for name, value in asked.items():
        if name not in (*_SHARED, *_OBEYED, *_HARMLESS, *_CACHES) and not _is_off(name, value):
            raise ValueError(f"custom_generate does not implement {name}; leave it out")
    if strategy.weighted and not asked.get("do_sample", True):
        raise ValueError('do_sample is False, and this method samples; for a search, give "beam"')
    for name in asked.keys() & {"max_length", "max_new_tokens"}:
        is_same = (name, asked[name]) == ("max_new_tokens", options.distribution.max_new_tokens)
        if "max_new_tokens" in options.given and not is_same:
            raise ValueError(f"generate has {name}, and custom_generate its own max_new_tokens")
    for name in ("num_return_sequences", "num_beams"):
        if asked.get(name, k) != k and (name, asked[name]) != ("num_beams", 1):
            raise ValueError(
                f"{name} is {asked[name]}, and custom_generate returns k = {k} sequences for each "
                f"input; write custom_generate(k={asked[name]})"
            )
    for name in _CACHES & asked.keys():
        if not hasattr(asked[name], "get_seq_length") or asked[name].get_seq_length():
            raise ValueError(f"custom_generate reads the whole prompt itself; leave {name} out")


def _target_options(asked: Arguments, options: Distribution) -> Distribution:
    values = {ours: getattr(options, ours) for ours in (*_SHARED.values(), "processors")}
    for theirs, ours in _SHARED.items():
        if theirs in asked:
            value = asked[theirs] if ours == "temperature" else asked[theirs] or None  # 0 is off
            if ours in options.given and value != values[ours]:
                raise ValueError(f"{ours} is given to both generate and custom_generate")
            values[ours] = value
    ABOVE_ZERO.checked("temperature", values["temperature"])
    return Distribution.of(values)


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
    def as_rows(values: np.ndarray | jax.Array) -> Tensor:
        return torch.tensor(values.reshape(-1, *values.shape[3:]), device=prompts.device)

    tokens = np.asarray(beams.tokens)[..., : int(beams.length.max())]
    tokens = np.where(np.arange(tokens.shape[-1]) < beams.length[..., None], tokens, filler)
    before = prompts.repeat_interleave(tokens.shape[2], dim=0)
    sequences = torch.cat([before, as_rows(tokens).to(before.dtype)], dim=1)
    return GenerateOutput(
        sequences, as_rows(beams.log_prob), jax.tree.map(as_rows, beams.log_weight)
    )
