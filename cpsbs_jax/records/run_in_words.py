"""What a run did and with which settings, for readers who should not learn its user's folders."""

import json
import os
import re
from collections.abc import Mapping

from cpsbs_jax.grading.answers import ANSWER_METRICS
from cpsbs_jax.records.by_input import RunNotes, notes_part
from cpsbs_jax.records.folders import name_alone

_COMMANDS = {
    "sample": "drew distinct outputs for each input",
    "score": "worked out the probability of a given output for each input",
    "estimate": "estimated the average of a metric over all the outputs that the model could give",
    "answers": "estimated how likely each answer is, for each input",
    "mbr": "chose for each input the output that agrees best with the model's samples",
    "rescore": "ranked saved outputs by their probability under one or more models",
}
_SETTINGS = {
    "data": "data set",
    "references": "reference files",
    "samples": "saved samples",
    "model": "model",
    "served_model": "served as",
    "backend": "software that ran the model",
    "revision": "model's revision",
    "prefix": "text before each input",
    "references_field": "gold answers' field",
    "temperature": "temperature (below 1 favours likely outputs)",
    "max_new_tokens": "most tokens in an output (max_new_tokens)",
    "cut": "an output that is cut at that limit",
    "budget": "most outputs drawn for an input",
    "corpus_error": "error asked for in the main figure (±)",
    "k": "outputs in a set",
    "repeats": "independent sets for an input",
    "method": "name of the sampling algorithm",
    "metric": "graded by",
    "normalize": "how answers are compared",
    "extract": "an output's answer is found by (regex)",
    "pass_at": "tries (k) for pass@k",
    "majority_at": "voters (k) for maj@k",
    "chat": "chat template",
    "regex": "constraint (regex)",
    "choices": "constraint (choices)",
    "json_schema": "constraint (JSON schema)",
    "stop": "stop strings",
    "top_k": "truncation (top-k)",
    "top_p": "truncation (top-p)",
    "min_p": "truncation (min-p)",
    "epsilon": "truncation (epsilon)",
    "seed": "random seed",
}
_VALUES = {
    ("cut", "text"): "is graded as it stands",
    ("cut", "wrong"): "counts as wrong",
    ("data", "-"): "standard input",
    ("normalize", "plain"): "Case, spacing, quotes, closing punctuation and a leading “a”, “an” or "
    "“the” do not count. 1,200.0 equals 1200.",
    ("normalize", "math"): "The final answer counts, by its mathematical value.",
    ("normalize", "squad"): "Case, spacing, punctuation and every “a”, “an” or “the” do not count.",
    ("normalize", "lower"): "Case and spacing do not count.",
    ("normalize", "none"): "Every character counts.",
}
# These decide no figure, or another setting that is shown says the same.
_NOT_SHOWN = ("command", "batch_size", "memory_gb", "model_shards", "server", "concurrency")
_NOT_SHOWN_IF = {
    "dtype": "float32",
    "precision": "highest",
    "inclusion_runs": 10,
    "max_repeats": 1000,
    "estimator": "ht",
    "top": 1,
    "tokenize": "13a",
    "encoding": "utf-8",
}
# A slash in these belongs to their text. Any other setting may be a path, a new one too.
_TEXTS = ("prefix", "reverse_prefix", "template", "system", "chat_args", "date", "columns")
_TEXTS_OF_OUTPUTS = ("regex", "choices", "stop", "extract", "thought_end")
# These hold a file's name, or else the content itself.
_FILE_OR_CONTENT = ("shots", "json_schema")
# Each setting that may name a model on the hub, and the one with that model's fingerprint.
_MODELS = {"model": "revision", "served_model": "revision", "against": "against_revision"}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FOLDER_DIGEST = re.compile("[0-9a-f]{64}")  # a commit on the hub is shorter
_HASH_SHOWN = 12
_EDITIONS_WITH_SQUAD = (1, 2)  # as their default normal form


def purpose(notes: RunNotes) -> str:
    command = str(notes_part(notes, "settings").get("command"))
    return f"The command cpsbs {command} {_COMMANDS[command]}." if command in _COMMANDS else ""


def what_was_run(notes: RunNotes) -> dict[str, str]:
    """Every setting that can change a result, by its name in words."""
    every = settings_in_force(notes)
    shown = {}
    for name in [*_SETTINGS, *(name for name in every if name not in _SETTINGS)]:
        value = every.get(name)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        is_off = value is None or value is False or value in ("", [], {})
        is_hidden = (
            name in _NOT_SHOWN or name.endswith("_sha256") or _NOT_SHOWN_IF.get(name) == value
        )
        if not is_off and not is_hidden:
            label = _SETTINGS.get(name, name.replace("_", " "))
            shown[label] = _as_text(name, _without_folders(name, value, every))
    return shown


def stored_without_folders(shown: Mapping[str, str]) -> dict[str, str]:
    """Settings that an older release put in words, with names alone for their paths."""
    names = {label: name for name, label in _SETTINGS.items()}
    cleaned = {}
    for label, text in shown.items():
        name = names.get(label, label.replace(" ", "_"))
        is_list_of_shots = name == "shots" and text.startswith(("[", "{"))
        cleaned[label] = text if is_list_of_shots else str(_without_folders(name, text, {}))
    return cleaned


def settings_in_force(notes: RunNotes) -> dict[str, object]:
    """Those that are not None, with those of saved samples and the default normal form."""
    every: dict[str, object] = {}
    for part in ("sampled", "files", "table", "settings"):
        given = notes_part(notes, part).items()
        every |= {name: value for name, value in given if value is not None}
    if every.get("budget"):  # it chose these two
        every |= {"k": None, "repeats": None}
    metrics = every.get("metric")
    metrics = metrics if isinstance(metrics, list) else [metrics]
    if every.get("command") == "answers" or any(metric in ANSWER_METRICS for metric in metrics):
        is_older = "format" in notes and notes.get("edition", 1) in _EDITIONS_WITH_SQUAD
        every.setdefault("normalize", "squad" if is_older else "plain")
    return every


def _without_folders(name: str, value: object, every: Mapping[str, object]) -> object:
    if name in _TEXTS or name in _TEXTS_OF_OUTPUTS or name.endswith("_field"):
        return value
    if name in _FILE_OR_CONTENT and (not isinstance(value, str) or value.lstrip()[:1] == "{"):
        return value
    if isinstance(value, list):
        return [_without_folders(name, item, every) for item in value]
    if isinstance(value, dict):
        return {key: _without_folders(key, item, value) for key, item in value.items()}
    if not isinstance(value, str) or _is_hub_name(name, value, every):
        return value
    return name_alone(value)


def _is_hub_name(name: str, value: str, every: Mapping[str, object]) -> bool:
    """The owner in owner/model is part of its name, unless that was a folder after all."""
    if name not in _MODELS or not _HUB_NAME.fullmatch(value):
        return False
    return not _FOLDER_DIGEST.fullmatch(str(every.get(_MODELS[name]))) and not os.path.exists(value)


def _as_text(name: str, value: object) -> str:
    if value is True:
        return "yes"
    if isinstance(value, list) and name not in ("stop", "choices", "shots"):
        return ", ".join(map(str, value))
    if isinstance(value, str) and name != "stop":
        is_hash = name == "revision" and value.isalnum()
        return value[:_HASH_SHOWN] if is_hash else _VALUES.get((name, value), value)
    return json.dumps(value, ensure_ascii=False)
