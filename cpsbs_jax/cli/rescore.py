"""For each input, the sample with the best weighted sum of several models' scores."""

import dataclasses
from pathlib import Path
from typing import Any

from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.engines.loading import load
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import paths
from cpsbs_jax.records.jsonl import notes_of
from cpsbs_jax.records.notes import StoredNotes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import stored_notes
from cpsbs_jax.tasks.rescore import RescoreOptions, Rescoring, Scorer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorerFlags(Checked):
    title = "The models"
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


EXAMPLE = "cpsbs rescore --samples=samples.jsonl --language_model=distilbert/distilgpt2"
COMMON = "samples", "model", "reverse_model", "language_model", "text_output"
FLAGS = ScorerFlags, RescoreOptions, TextFlags
# How the job that sampled loaded its model, where no flag here says otherwise.
_INHERITED = ("prefix", "chat", "language", "source_language", "control_tokens", "backend")
_INHERITED_ALONE = ("dtype", "precision", "chat_args")


def run(flags: ScorerFlags, options: RescoreOptions, text: TextFlags) -> None:
    begun = stored_notes(options.output)
    if flags.model is None and not options.output.overwrite:  # an older default may still hold
        flags = dataclasses.replace(flags, model=begun.get("kept_defaults", {}).get("model"))
    if not flags.samples:
        raise ValueError("--samples is required")
    saved = Saved(flags.samples, options.files.encoding)
    common: dict[str, Any] = {"backend": flags.backend, "model_shards": flags.model_shards}
    scorers = []
    if flags.model != "":
        scorers.append(Scorer(_forward_model(flags, flags.samples, saved, begun), flags.weight))
    if flags.reverse_model:
        model = load(flags.reverse_model, prefix=flags.reverse_prefix, **common)
        scorers.append(Scorer(model, flags.reverse_weight, "reverse"))
    if flags.language_model:
        model = load(flags.language_model, prefix="", **common)
        scorers.append(Scorer(model, flags.language_weight, "language"))
    watch(Rescoring(saved, scorers, options, flags), text.text_output)


def _forward_model(flags: ScorerFlags, samples: str, saved: Saved, begun: StoredNotes) -> Model:
    """The model that drew the samples, as it was loaded then, unless the flags name another."""
    notes = notes_of(samples)
    sampled = notes.get("settings", {})
    name = flags.model or sampled.get("model")
    if name is None:
        raise ValueError(f"--model is required, as no notes beside {samples} name its model")
    if sampled.get("server") and not flags.model:
        raise ValueError(f"a server drew {samples}, and cannot score; give --model with weights")
    how = {flag: getattr(flags, flag) for flag in (*_INHERITED, "revision", "model_shards")}
    inherits = name == sampled.get("model") and "model" not in begun.get("kept_defaults", {})
    if inherits and sampled.get("server"):
        how |= {flag: sampled[flag] for flag in {"prefix", "chat", "chat_args"} - flags.given}
    elif inherits:
        names = [*set(_INHERITED) - flags.given, *_INHERITED_ALONE]
        how |= {flag: sampled[flag] for flag in names if flag in sampled}
        if not flags.revision and not Path(name).expanduser().is_dir():
            how["revision"] = sampled["revision"]
    how["chat"] = how["chat"] or any(saved.of(each)[0].messages for each in saved.examples)
    folder = paths.resolved(samples).parent / notes.get("audio_folder", "")
    model = load(name, date=(notes | begun).get("date"), audio_folder=str(folder), **how)
    is_as_sampled = (
        model.backend != sampled.get("backend") or model.fingerprint == sampled["revision"]
    )
    if flags.model is None and not flags.revision and not is_as_sampled:
        raise ValueError(
            f"{name} has changed since it drew {samples}; give --model to use it still"
        )
    return model
