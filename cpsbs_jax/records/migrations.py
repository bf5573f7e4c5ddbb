"""All that opens or resumes what an older release stored. No other module knows of releases.

Stored notes name their *edition*: 1 for version 0.1, whose notes have none, 2 for 0.2, and so on.
"""

import hashlib
import inspect
import json
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import listed
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import CONSTRAINTS, DEFAULT_LIMIT, Distribution, Resources
from cpsbs_jax.grading.answers import ANSWER_METRICS
from cpsbs_jax.grading.metrics import REFERENCE_METRICS
from cpsbs_jax.models import checkpoint
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.families import describe
from cpsbs_jax.records.notes import Notes, StoredNotes
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.text.scripts import composed, is_unspaced
from cpsbs_jax.types import PyTree

EDITION = 4
# Runs on saved samples noted these, and did not use them.
_UNUSED_WITH_SAMPLES = (
    *(*Distribution.options(), *MethodOptions.options(), *Resources.options(), "budget", "repeats"),
    *("inclusion_runs", "target_error", "max_repeats", "features"),
)
_NEW_THOUGHT = r"<thinking>|\[THINK\]|<\|channel\|?>"  # the marks that 0.3 did not know
_ANY_THOUGHT = f"<think>|{_NEW_THOUGHT}"
_CONTROLLED = "(bleu|chrf|wer|entropy)"


def _edition(stored: StoredNotes) -> int:
    """An experiment's folder used to note only a version, and 0.2 noted itself as 0.1.0."""
    by_version = 3 if stored.get("versions", {}).get("cpsbs-jax") == "0.3.0" else 1
    return stored.get("edition", by_version if "experiment" in stored["settings"] else 1)


def upgraded(stored: StoredNotes) -> StoredNotes:
    """Notes with the settings that this release would have written for the same run."""
    if not stored or _edition(stored) >= 3:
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


def _defaults_that_changed(settings: StoredNotes) -> StoredNotes:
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


def _budget_as_it_was_spent(settings: StoredNotes) -> StoredNotes:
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


def unchecked(stored: StoredNotes, starts_again: bool) -> list[str]:
    """The settings in which a job may differ from the stored run, and still be the same command."""
    edition, table, names = _edition(stored), stored.get("table", {}), []
    if edition < 3 and "shots" in table:
        names += ["input_sha256"]  # a shot that asks a row's own question is now left out
    if edition < 3 and starts_again:
        names += ["references_sha256", "tokenize"]
    if edition < 4 and starts_again:
        names += ["features", "features_sha256"]
    if edition < 4 and starts_again and "choices_field" in table:  # they are read otherwise
        names += ["input_sha256", "references_sha256", "own_choices_sha256"]
    return names


def starts_again(stored: StoredNotes, notes: Notes, records: Path) -> bool:
    """Whether this version would draw or grade the stored run's lines in another way."""
    edition = _edition(stored)
    return (edition < 3 and _changed_in_0_3(stored, notes, records)) or (
        edition < 4 and _changed_in_0_4(stored, notes, records)
    )


def _changed_in_0_4(stored: StoredNotes, notes: Notes, records: Path) -> bool:
    settings, table = stored["settings"], stored.get("table", {})
    command, drew = settings.get("command"), "k" in settings
    has_pattern = any(settings.get(name) for name in ("regex", "choices", "json_schema"))
    has_pattern |= bool(table.keys() & {"regex_field", "json_schema_field"})
    is_drawn_otherwise = drew and (
        (has_pattern and any(map(_writes_less_than_text, notes.models)))
        or settings.get("backend") == "server"  # nothing showed that it was still the same
        or any(map(_hid_a_thought, notes.models))
        or (settings.get("stop") and _any_line(records, _ANY_THOUGHT))
        or any(example.in_thought for example in notes.examples if settings.get("stop"))
        or "choices_field" in table
    )
    is_graded_otherwise = command in ("estimate", "answers") and (
        settings.get("normalize") == "math"
        or "choices_field" in table
        or (notes.saved and (notes.saved.lacks_texts or notes.saved.any_text(_NEW_THOUGHT)))
        or _any_line(records, _NEW_THOUGHT + '|"timed_out": [1-9]')
        # A user's metric no longer has control variates, and one mean has one estimator.
        or _any_line(records, f'"estimator": "controlled", "metric": "(?!{_CONTROLLED}")')
        or settings.get("features")
        # Only outputs that our own limit cut gave an estimate a bracket.
        or (command == "estimate" and _any_line(records, '"unfinished": [1-9].*"bracket"'))
    )
    return bool(is_drawn_otherwise or is_graded_otherwise)


def _writes_less_than_text(model: Model) -> bool:
    """Whether a token shows nothing, or part of a character. A constraint used to rule it out."""
    pieces = (piece for token, piece in enumerate(model.token_bytes) if token not in model.eos_ids)
    return any(not piece or "\ufffd" in piece.decode(errors="replace") for piece in pieces)


def _hid_a_thought(model: Model) -> bool:
    return any(re.fullmatch(_NEW_THOUGHT, control) for control in model.tokenizer.pieces.controls)


def _any_line(records: Path, pattern: str) -> bool:
    return any(re.search(pattern.encode(), line) for line in storage.whole_lines(records))


def _changed_in_0_3(stored: StoredNotes, notes: Notes, records: Path) -> bool:
    settings, command = stored["settings"], stored["settings"].get("command")
    if command != "estimate":
        return command == "answers" or (command == "mbr" and bool(notes.graded))
    references = [example.references for example in notes.graded]
    return bool(
        "samples_sha256" in settings
        or set(settings["metric"]) & {*ANSWER_METRICS, "wer"}
        or any(not each.golds and each.prompt for each in notes.graded)
        or any(
            is_unspaced(own) or composed(own) != own for each in references for own in each or ()
        )
        or (
            settings.get("max_new_tokens") == DEFAULT_LIMIT
            and _any_line(records, '"unfinished": [1-9]')
        )
        or settings.get("choices")
        or stored.get("table", {}).keys() & {"system", "shots"}
        or any("think>" in model.tokenizer.template.source for model in notes.models)
    )


# The edition in which each experiment's cells were last scored in a new way. Those that measure the
# library's own intervals or speed change with every release.
_SCORED_SINCE = dict.fromkeys(("coverage", "timing", "finetune"), EDITION)
_SCORED_SINCE |= dict.fromkeys(("rmse", "mbr", "mbr_settings", "diversity", "search"), 3)


def is_measured_again(stored: StoredNotes) -> bool:
    """Whether an experiment's stored cells cannot stand in one table with today's."""
    return _edition(stored) < _SCORED_SINCE.get(stored["settings"]["experiment"], 1)


def comparable(notes: Notes, stored: StoredNotes) -> StoredNotes:
    """A job's settings, as far as the stored run could note them."""
    settings, edition, before = dict(notes.settings), _edition(stored), stored["settings"]
    if edition < 4:
        settings |= {f"{name}_sha256": _shallow_digest(code) for name, code in notes.code.items()}
    if edition >= 3 and "command" in before:
        return settings
    # Earlier notes had fewer digests, and one that they lack cannot be checked.
    settings = {n: value for n, value in settings.items() if n in before or "sha256" not in n}
    if edition < (4 if "loss" in before else 3) and settings.get("cut") == "text":
        settings["cut"] = None  # that is how a cut output always counted
    if edition == 1 and isinstance(settings.get("stop"), list):
        settings["stop"] = settings["stop"][-1]  # the only one that 0.1 kept
    if edition < 3 and settings.get("choices"):  # the command dropped the spaces
        settings["choices"] = [choice.strip() for choice in settings["choices"]]
    # `answers` noted a budget even where its user gave the k and the repeats that it chooses.
    if edition == 2 and settings.get("budget", 0) is None:
        settings["budget"] = before.get("budget")
    return settings


def _shallow_digest(functions: Sequence[object]) -> str:
    """Up to 0.3: of a module and of those beside it that it holds, or of a function's source."""
    files: list[Path] = []

    def visit(module: ModuleType | None, beside: Path | None) -> None:
        file = Path(getattr(module, "__file__", None) or "").resolve()
        if file not in files and file.is_file() and beside in (None, file.parent):
            files.append(file)
            for value in list(vars(module).values()):
                visit(inspect.getmodule(value), file.parent)

    for name in (name for name in functions if isinstance(name, str) and ":" in name):
        visit(sys.modules[name.partition(":")[0]], None)
    sources = list(map(Path.read_bytes, files))
    for function in (each for each in functions if not isinstance(each, str | None)):
        try:
            sources.append(inspect.getsource(function).encode())  # type: ignore[arg-type]
        except (OSError, TypeError):  # an instance, or a function that was typed at a prompt
            sources.append(re.sub(" at 0x[0-9a-f]+", "", repr(function)).encode())
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def corrected(stored: StoredNotes, notes: Notes, place: str | None) -> str | None:
    """Where and how a run's results change, if an older release began it and it goes on."""
    edition = _edition(stored)
    if edition >= 3 or place is None:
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


def _since_0_2(model: Model, notes: Notes, stored: StoredNotes) -> list[str]:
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
