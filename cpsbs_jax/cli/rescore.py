"""For each input, the sample with the best weighted sum of several models' scores."""

import dataclasses
from typing import Any

from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.common.checked import option
from cpsbs_jax.engines.loading import DEFAULT_MODEL, load
from cpsbs_jax.records.jsonl import notes_of
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import stored_notes
from cpsbs_jax.tasks.rescore import RescoreOptions, Rescoring, Scorer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorerFlags(RescoreOptions):
    samples: str | None = option(None, str, "The candidates: a file from `cpsbs sample`.")
    model: str = option(DEFAULT_MODEL, str, "Gives log p(text | source).")
    prefix: str | None = option(None, str, "Its prefix.")
    weight: float = option(1.0, float, "Its weight.")
    chat: bool = option(False, bool, "Wrap each source in its chat template.")
    revision: str | None = option(None, str, "Its branch, tag or commit on the hub.")
    language: str | None = option(None, str, "Its language, or its target tag.")
    source_language: str | None = option(None, str, "Its source tag.")
    control_tokens: str | None = option(None, str, "As for `cpsbs sample`: prefix or input.")
    reverse_model: str | None = option(None, str, "Gives log p(source | text).")
    reverse_prefix: str = option("", str, "Its prefix.")
    reverse_weight: float = option(1.0, float, "Its weight.")
    language_model: str | None = option(None, str, "A decoder-only model. Gives log p(text).")
    language_weight: float = option(1.0, float, "Its weight.")
    backend: str = option("auto", str, "For every model: flax, transformers or auto.")
    model_shards: int = option(1, int, "Split each Flax model over this many devices.", 1)


FLAGS = ScorerFlags, TextFlags


def run(own: ScorerFlags, text: TextFlags) -> None:
    if not own.samples:
        raise ValueError("--samples is required")
    saved = Saved(own.samples, own.encoding)
    # The sources are read as the run that sampled them read them.
    sampled = notes_of(own.samples) | stored_notes(own)
    forward: dict[str, Any] = {name: sampled.get(name) for name in ("date", "audio_folder")}
    names = "prefix", "chat", "revision", "language", "source_language", "control_tokens"
    forward |= {name: getattr(own, name) for name in names}
    forward["chat"] = own.chat or any(saved.of(each)[0].messages for each in saved.examples)
    terms: list[tuple[str | None, dict[str, Any], float, str]] = [
        (own.model, forward, own.weight, "forward"),
        (own.reverse_model, {"prefix": own.reverse_prefix}, own.reverse_weight, "reverse"),
        (own.language_model, {"prefix": ""}, own.language_weight, "language"),
    ]
    backend: dict[str, Any] = {"backend": own.backend, "model_shards": own.model_shards}
    scorers = [
        Scorer(load(name, **how, **backend), weight, direction)
        for name, how, weight, direction in terms
        if name
    ]
    watch(Rescoring(saved, scorers, own), text.text_output)
