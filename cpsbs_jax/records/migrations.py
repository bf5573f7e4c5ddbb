"""All that opens or resumes what an older release stored. No other module knows of releases.

Stored notes name their *edition*: 1 for version 0.1, whose notes have none, and 2 for 0.2.
"""

import json
import math
from pathlib import Path
from typing import Any

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import listed
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import CONSTRAINTS, DEFAULT_LIMIT, DecodeOptions
from cpsbs_jax.grading.answers import ANSWER_METRICS
from cpsbs_jax.grading.metrics import REFERENCE_METRICS
from cpsbs_jax.models import checkpoint
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.families import describe
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.text.scripts import composed, is_unspaced
from cpsbs_jax.types import PyTree

EDITION = 3
Stored = dict[str, Any]
# Runs on saved samples noted these, and did not use them.
_UNUSED_WITH_SAMPLES = (
    *(*DecodeOptions.names(), "budget", "repeats", "method"),
    *("inclusion_runs", "target_error", "max_repeats", "features"),
)


def upgraded(stored: Stored) -> Stored:
    """Notes with the settings that this release would have written for the same run."""
    if not stored or stored.get("edition", 1) == EDITION:
        return stored
    settings = dict(stored["settings"])
    if "model" in settings:
        settings = {"backend": "flax"} | settings
    if "top_k" in settings and "k" in settings:
        settings = {"stratify": None} | settings
    if "samples_sha256" in settings:
        settings = {name: own for name, own in settings.items() if name not in _UNUSED_WITH_SAMPLES}
    elif settings.get("budget") is not None:
        settings |= _budget_as_it_was_spent(settings)
    kept = _defaults_that_changed(stored["settings"])
    return stored | {"settings": settings | kept, "kept_defaults": kept}


def _defaults_that_changed(settings: Stored) -> Stored:
    """The values that a run began with, for the options whose defaults are now others."""
    command, drew = settings.get("command"), "samples_sha256" not in settings
    kept = {}
    if command in ("sample", "mbr") and drew:
        kept["method"] = settings["method"]
    if command == "mbr":
        kept["tokenize"] = settings["tokenize"]
    if command == "rescore":
        kept["model"] = settings["model"]
    if drew and any(settings.get(name) for name in CONSTRAINTS):
        kept["cut"] = "wrong"
    return kept


def _budget_as_it_was_spent(settings: Stored) -> Stored:
    """A large limit used to narrow a run, and `estimate` did not note the runs that it made."""
    budget, limit, least_runs = settings["budget"], settings["max_new_tokens"], 1
    if any(settings.get(name) for name in CONSTRAINTS):
        least_runs = 4
    elif settings["command"] == "estimate":
        built_in = {*REFERENCE_METRICS, "entropy", "length", "kl"}
        fits = budget >= 32 and settings["temperature"] >= 0.5 and limit >= 17
        least_runs += bool(settings["features"] or (fits and set(settings["metric"]) - built_in))
    widest = min(max(65_536 // limit, 16), 256)
    runs = max(math.ceil(budget / widest), min(least_runs, budget))
    made = {"k": math.ceil(budget / runs), "repeats": runs}
    if settings["command"] == "answers" and not made.items() <= settings.items():
        return {"budget": None}  # its user gave k or repeats
    return made


def unchecked(stored: Stored, is_regraded: bool) -> list[str]:
    """The settings in which a job may differ from the stored run, and still be the same command."""
    if stored.get("edition") == EDITION:
        return []
    # A shot that asks a row's own question is now left out.
    names = ["input_sha256"] if "shots" in stored.get("table", {}) else []
    return [*names, "references_sha256", "tokenize"] if is_regraded else names


def is_regraded(stored: Stored, notes: Notes, records: Path) -> bool:
    """Whether today's grading could give other figures for the stored run's lines."""
    if stored.get("edition") == EDITION:
        return False
    settings, command = stored["settings"], stored["settings"].get("command")
    if command != "estimate":
        return command == "answers" or (command == "mbr" and bool(notes.graded))
    references = [example.references for example in notes.graded]
    our_limit_cut = settings.get("max_new_tokens") == DEFAULT_LIMIT and any(
        b'"unfinished": 0' not in line for line in storage.whole_lines(records)
    )
    return bool(
        "samples_sha256" in settings
        or set(settings["metric"]) & {*ANSWER_METRICS, "wer"}
        or any(not each.golds and each.prompt for each in notes.graded)
        or any(
            is_unspaced(own) or composed(own) != own for each in references for own in each or ()
        )
        or our_limit_cut
        or settings.get("choices")
        or stored.get("table", {}).keys() & {"system", "shots"}
        or any("think>" in model.tokenizer.template.source for model in notes.models)
    )


def is_measured_again(stored: Stored) -> bool:
    """Whether an experiment's stored cells cannot stand in one table with today's.

    These three measure the library itself: its intervals, or its speed.
    """
    is_older = stored["versions"].get("cpsbs-jax") == "0.1.0"  # 0.2 noted that too
    return is_older and stored["settings"]["experiment"] in ("coverage", "timing", "finetune")


def comparable(settings: Stored, stored: Stored) -> Stored:
    """A job's settings, as far as the stored run could note them."""
    if stored.get("edition") != EDITION and settings.get("cut") == "text":
        settings = settings | {"cut": None}  # that is how a cut output always counted
    if "edition" not in stored and isinstance(settings.get("stop"), list):
        return settings | {"stop": settings["stop"][-1]}  # the only one that 0.1 kept
    if stored.get("edition") != EDITION and settings.get("choices"):
        as_stored = [own.strip() for own in settings["choices"]]  # the command dropped the spaces
        settings = settings | {"choices": as_stored}
    # `answers` noted a budget even where its user gave the k and the repeats that it chooses.
    if stored.get("edition") == 2 and settings.get("budget", 0) is None:
        return settings | {"budget": stored["settings"].get("budget")}
    return settings


def corrected(stored: Stored, notes: Notes, place: str | None) -> str | None:
    """Where and how a run's results change, if an older release began it and it goes on."""
    edition = stored.get("edition", 1)
    if edition == EDITION or place is None:
        return stored.get("corrected")
    changes = [change for model in notes.models for change in _since_0_2(model, notes, stored)]
    if edition == 1:
        changes += [change for model in notes.models for change in _since_0_1(model, notes)]
        if notes.settings.get("command") == "rescore":
            changes.append("the saved tokens are scored, where the tokenizer is the same")
        if notes.settings.get("command") == "estimate" and "metric_sha256" in notes.settings:
            changes.append("each component of a vector has its own interval, or none")
    if not changes:
        return stored.get("corrected")
    listing = "; ".join(dict.fromkeys(changes))
    return (
        f"version 0.{edition} began this run, and results are corrected from {place} on: {listing}"
    )


def _since_0_2(model: Model, notes: Notes, stored: Stored) -> list[str]:
    changes = {
        "a choice may begin with a space": notes.settings.get("choices") and model.is_base,
        "the regex is read as Python reads it": notes.settings.get("regex"),
        "no shot asks a row's own question": "shots" in stored.get("table", {}),
        "a target follows the template's empty thought": (
            notes.scored and model.chat and "think>" in model.tokenizer.template.source
        ),
    }
    return [change for change, applies in changes.items() if applies]


def _since_0_1(model: Model, notes: Notes) -> list[str]:
    template, tokenizer = model.tokenizer.template, model.tokenizer
    stops = listed(notes.settings.get("stop") or ())
    ends = list(model.eos_ids[:1]) if notes.settings.get("end_token", True) else []
    changes = {
        "the checkpoint is read as transformers reads it": (
            model.backend == "flax" and model.checkpoint and _read_otherwise(model.checkpoint)
        ),
        "the chat template is rendered as transformers renders it": (
            model.chat and any(word in template.source for word in ("documents", "tojson"))
        ),
        "the chat template's date is fixed": model.chat and template.prints_date,
        "a text keeps its first space": (
            "k" in notes.settings and tokenizer.drops_first_space and model.continues_prompt
        ),
        "a control token stops a sequence": set(stops) & tokenizer.pieces.controls.keys(),
        "a stop string does not match the space before a text": (
            not model.first_space_counts and any(stop.startswith(" ") for stop in stops)
        ),
        "every stop string counts": len(stops) > 1,
        "a target is tokenised as the model would write it": any(
            source and ids != tokenizer.encode(str(target), framed=False) + ends
            for target, (source, ids) in notes.scored
        ),
    }
    return [change for change, applies in changes.items() if applies]


def _read_otherwise(files: Checkpoint) -> bool:
    """Whether version 0.1 made another model of these files."""
    (model, sources), config = files.description, files.settings("config.json")
    plain = {n: v for n, v in config.items() if n not in ("dense_act_fn", "is_gated_act")}
    has_end = any("eos_token_id" in files.settings(file) for file in checkpoint.SETTINGS_FILES[:2])
    return bool(
        all((files.folder / name).exists() for name in (checkpoint.INDEX, checkpoint.WEIGHTS))
        or sources.keys() & {"encoder_embedding", "decoder_embedding"}
        or describe(plain, ())[0].shape != model.shape
        or (model.eos_ids and not has_end and not model.encoder_layers)
    )


def params_like(params: PyTree, saved_state: Path) -> PyTree:
    """`params`, with the embeddings that a training run saved. Version 0.1 tied other ones."""
    names = " ".join(json.loads((saved_state / "_METADATA").read_bytes())["tree_metadata"])

    def is_saved(name: str) -> bool:
        return f"'params-{name}'" in names or f"'params-0-{name}'" in names

    params = {"head": params["embedding"]} | params
    optional = "head", "encoder_embedding", "decoder_embedding"
    return {name: part for name, part in params.items() if name not in optional or is_saved(name)}
