"""For each input, the sample with the best weighted sum of several models' scores."""

import dataclasses
from pathlib import Path
from typing import Any

from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.common.checked import option
from cpsbs_jax.engines.loading import load
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import paths
from cpsbs_jax.records.jsonl import notes_of
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import stored_notes
from cpsbs_jax.tasks.rescore import RescoreOptions, Rescoring, Scorer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorerFlags(RescoreOptions):
    samples: str | None = option(None, str, "The candidates: a file from `cpsbs sample`.")
    model: str | None = option(None, str, "Gives log p(text | source). By default, the sampler's.")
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
# How the run that sampled loaded its model, where no flag here says otherwise.
_INHERITED = ("prefix", "chat", "language", "source_language", "control_tokens", "backend")
_INHERITED_ALONE = ("dtype", "precision", "chat_args")


def run(own: ScorerFlags, text: TextFlags) -> None:
    if not own.samples:
        raise ValueError("--samples is required")
    saved = Saved(own.samples, own.encoding)
    common: dict[str, Any] = {"backend": own.backend, "model_shards": own.model_shards}
    scorers = []
    if own.model != "":
        scorers.append(Scorer(_forward_model(own, own.samples, saved), own.weight))
    if own.reverse_model:
        model = load(own.reverse_model, prefix=own.reverse_prefix, **common)
        scorers.append(Scorer(model, own.reverse_weight, "reverse"))
    if own.language_model:
        model = load(own.language_model, prefix="", **common)
        scorers.append(Scorer(model, own.language_weight, "language"))
    watch(Rescoring(saved, scorers, own), text.text_output)


def _forward_model(own: ScorerFlags, samples: str, saved: Saved) -> Model:
    """The model that drew the samples, as it was loaded then, unless the flags name another."""
    notes, begun = notes_of(samples), stored_notes(own)
    sampled = notes.get("settings", {})
    name = own.model or sampled.get("model")
    if name is None:
        raise ValueError(f"--model is required, as no notes beside {samples} name its model")
    if sampled.get("server") and not own.model:
        raise ValueError(f"a server drew {samples}, and cannot score; give --model with weights")
    how = {flag: getattr(own, flag) for flag in (*_INHERITED, "revision", "model_shards")}
    inherits = name == sampled.get("model") and "model" not in begun.get("kept_defaults", {})
    if inherits and sampled.get("server"):
        how |= {flag: sampled[flag] for flag in {"prefix", "chat", "chat_args"} - own.given}
    elif inherits:
        names = [*set(_INHERITED) - own.given, *_INHERITED_ALONE]
        how |= {flag: sampled[flag] for flag in names if flag in sampled}
        if not own.revision and not Path(name).expanduser().is_dir():
            how["revision"] = sampled["revision"]
    how["chat"] = how["chat"] or any(saved.of(each)[0].messages for each in saved.examples)
    folder = paths.resolved(samples).parent / notes.get("audio_folder", "")
    model = load(name, date=(notes | begun).get("date"), audio_folder=str(folder), **how)
    is_as_sampled = (
        model.backend != sampled.get("backend") or model.fingerprint == sampled["revision"]
    )
    if own.model is None and not own.revision and not is_as_sampled:
        raise ValueError(
            f"{name} has changed since it drew {samples}; give --model to use it still"
        )
    return model
