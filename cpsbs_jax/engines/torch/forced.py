"""The first ids of a transformers model's decoder."""

from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from cpsbs_jax.engines.forced import find_tag, first_ids
from cpsbs_jax.engines.torch.prefixes import Module

# Stands for a language tag that Whisper picks for each clip.
DETECTED = -1


def special_id(module: Module, name: str) -> Any:
    """From the generation config, which lacks the ids that config.json leaves at their default."""
    stated = getattr(module.generation_config, name)
    return getattr(module.config, name, None) if stated is None else stated


def decoder_start(module: Module, tag: int | None, tags: set[int]) -> tuple[int, ...]:
    """The decoder's first ids, with the target language's `tag`, which is one of `tags`."""
    config = module.generation_config
    start = config.decoder_start_token_id
    if tag is not None and start is None:
        return (tag,)
    if start is None:
        start = special_id(module, "bos_token_id")
    if start is None:
        start = special_id(module, "pad_token_id")  # as T5 does
    if start is None:
        raise ValueError("the checkpoint names no token for its decoder to start from")
    return first_ids(start, config.forced_bos_token_id, tag, tags)


def whisper_start(module: Module, language: str | None) -> tuple[int, ...]:
    """Whisper's first ids: its start, the language and the task, and no timestamps."""
    config = module.generation_config
    start = [config.decoder_start_token_id]
    # Older checkpoints name their language and their task by position.
    listed = getattr(config, "forced_decoder_ids", None) or getattr(
        module.config, "forced_decoder_ids", None
    )
    forced = {token for _, token in listed or ()}

    def forced_one(ids: dict[str, int]) -> str | None:
        return next((name for name, token in ids.items() if token in forced), None)

    if getattr(config, "is_multilingual", False):
        tags = {tag.strip("<|>"): tag for tag in config.lang_to_id}
        tags |= {name: tags[code] for name, code in TO_LANGUAGE_CODE.items() if code in tags}
        language = language or getattr(config, "language", None) or forced_one(config.lang_to_id)
        start.append(config.lang_to_id[find_tag(language.lower(), tags)] if language else DETECTED)
        task = getattr(config, "task", None) or forced_one(config.task_to_id) or "transcribe"
        start.append(config.task_to_id[task])
    elif language and language.lower() not in ("en", "english"):
        raise ValueError(f"this model knows English alone, and has no language {language!r}")
    no_timestamps = getattr(config, "no_timestamps_token_id", None)
    return tuple(start if no_timestamps is None else [*start, no_timestamps])
