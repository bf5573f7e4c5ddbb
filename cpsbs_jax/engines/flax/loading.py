"""A checkpoint as a Flax model, with the language tags and the shards that it is asked for."""

import dataclasses
import functools

from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax import shards
from cpsbs_jax.engines.flax.devices import Devices
from cpsbs_jax.engines.forced import find_tag, first_ids, language_tags
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.text.pieces import JsonPieces
from cpsbs_jax.text.tokenizer import Tokenizer
from cpsbs_jax.types import PyTree

_FORCES_TOKENS = ("bart", "m2m_100")
_DEFAULT_SOURCES = "eng_Latn", "en"  # of NLLB's and M2M100's tokenizers


def read(
    checkpoint: Checkpoint, precision: str, language: str | None, source_language: str | None
) -> tuple[Transformer, Tokenizer]:
    decoder, tokenizer = checkpoint.decoder(precision), read_tokenizer(checkpoint, source_language)
    forces, ids = _forces_tokens(checkpoint), tokenizer.pieces.controls
    tags = language_tags(ids) if forces else {}
    tag = ids[find_tag(language, tags)] if language else None
    if forces:
        start = checkpoint.special_id("decoder_start_token_id", decoder.start_ids[0])
        forced = checkpoint.special_id("forced_bos_token_id")
        start_ids = first_ids(start, forced, tag, [ids[each] for each in tags.values()])
        decoder = dataclasses.replace(decoder, start_ids=start_ids)
    return decoder, tokenizer


def read_tokenizer(checkpoint: Checkpoint, source_language: str | None) -> Tokenizer:
    tokenizer = checkpoint.tokenizer()
    tags = language_tags(tokenizer.pieces.controls) if _forces_tokens(checkpoint) else {}
    if tags or source_language:
        _tag_sources(checkpoint, tokenizer, tags, source_language)
    return tokenizer


def _forces_tokens(checkpoint: Checkpoint) -> bool:
    return checkpoint.settings("config.json")["model_type"] in _FORCES_TOKENS


def read_weights(
    checkpoint: Checkpoint, decoder: Transformer, dtype: str, count: int
) -> tuple[Transformer, PyTree, Devices | None]:
    """The weights in `count` shards, the decoder for them, and the devices if they are several."""
    weights, device = checkpoint.weight_bytes(dtype), memory.device_bytes()
    if weights / count > device:
        enough = memory.shards_for(weights, 0.8 * device)
        raise ValueError(
            f"the weights take {weights / memory.GB:.1f} GB in {dtype}, and a device has "
            f"{device / memory.GB:.1f} GB; model_shards = {enough} would fit"
        )
    if count == 1:
        return decoder, checkpoint.params(dtype), None
    devices = Devices.of(count, decoder.shape.kv_heads)
    decoder = shards.for_devices(decoder, devices)
    place = functools.partial(shards.place_weight, decoder.shape, devices)
    return decoder, checkpoint.params(dtype, place), devices


def _tag_sources(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tags: dict[str, str], language: str | None
) -> None:
    """tokenizer.json frames a source with whatever tag was last in use, so it is set afresh."""
    config = checkpoint.settings("tokenizer_config.json")
    default = next((name for name in _DEFAULT_SOURCES if name in tags), _DEFAULT_SOURCES[0])
    tag = find_tag(language or config.get("src_lang") or default, tags)
    assert isinstance(tokenizer.pieces, JsonPieces)
    tag_last = config.get("legacy_behaviour")
    tokenizer.pieces.frame_as(f"$A </s> {tag}" if tag_last else f"{tag} $A </s>")
