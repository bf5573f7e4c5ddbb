"""The notes on a run: all that decides its records, and what else is worth keeping."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import Checked, listed
from cpsbs_jax.common.composed import Composed
from cpsbs_jax.common.users_code import UsersCode
from cpsbs_jax.data.example import Example, Source, have_references
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.protocol import Encoded, Pair
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS, signature
from cpsbs_jax.records import paths
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.targets.constraints import schema
from cpsbs_jax.text.scripts import bleu_tokenizer

StoredNotes = dict[str, Any]  # as JSON holds them

_PACKAGES = ("cpsbs-jax", "jax", "jaxlib", "flax", "numpy", "sacrebleu", "tokenizers")
# Options that may name the user's own code, and those that may name files.
_CODE: tuple[str, ...] = ("metric", "utility", "method", "normalize", "same_answer")
_CODE += ("future_cost", "potential", "processors")
_GRADERS = ("metric", "normalize", "same_answer")
_FILES = ("shots", "json_schema", "length_model")
# These say where things are and how to work, and decide no record.
_PLACES: tuple[str, ...] = (
    "output",
    "overwrite",
    "encoding",
    "samples",
    "pseudo_references",
    "workers",
)
_PLACES += ("lm_eval_include", "confirm_run_unsafe_code")


class Notes:
    def __init__(self, command: str, output: paths.Name | None = None):
        self._folder = paths.resolved(output).parent if output else Path.cwd()
        self.settings: dict[str, Any] = {"command": command}  # a resumed run must have the same
        self.facts: dict[str, Any] = {}
        self.files: list[paths.Name] = []  # that the run reads
        self.models: list[Model] = []
        self.code: dict[str, Sequence[object]] = {}  # the user's functions, by their option
        self.saved: Saved | None = None  # the samples that it reads
        self.examples: Sequence[Example] = ()  # as its model has read them
        self.graded: Sequence[Example] = ()  # the examples, if they have references
        self.scored: list[tuple[Source, Pair]] = []  # each target, and its pair

    def depends_on(self, **values: object) -> None:
        self.settings |= {f"{name}_sha256": storage.digest(own) for name, own in values.items()}

    def has_code(self, name: str, functions: Sequence[object]) -> None:
        """For an option that may name functions of the user's."""
        code = UsersCode(functions)
        self.files += code.files
        if code.digest:
            self.settings[f"{name}_sha256"], self.code[name] = code.digest, functions

    def has_options(self, options: Checked | Composed, unused: Collection[str] = ()) -> None:
        for name, value in options.values().items():
            if name in _FILES:
                self.files += [own for own in listed(value) if isinstance(own, str | os.PathLike)]
            if name in _CODE:
                self.has_code(name, listed(value))
            if name in _PLACES or name in unused:
                continue
            if name == "lm_eval_task" and value:
                value = listed(value)  # as the command has it
            if name not in TableOptions.options() or name in ("thought_end", "limit"):
                self.settings[name] = _plain(schema.load(value) if name == "json_schema" else value)
            elif value is True or isinstance(value, str | list | tuple):
                # The examples' digests cover its effect.
                self.facts.setdefault("table", {})[name] = _plain(value)

    def has_brief(self, options: Composed, model: Model | None) -> None:
        """For records that stay in memory: the model's name, and the options that were in force."""
        for name, value in options.values().items():
            if name not in _PLACES and (model or name in options.given):
                self.settings[name] = _plain(value)
            if name in _GRADERS:  # so that `compare` can tell an edited one
                self.has_code(name, listed(value))
        self.settings |= model.loaded_with if model else {}

    def has_origin(self, files: Mapping[str, object], saved: Saved | None) -> None:
        """What the data are called, and how saved samples were drawn. A folder is left out."""
        names = {**files, "samples": saved and saved.name}
        known = {role: listed(own) for role, own in names.items() if own}
        if saved and (drawn := saved.notes.get("settings")):
            self.facts["sampled"] = {**saved.notes.get("files", {}), **saved.notes.get("table", {})}
            self.facts["sampled"] |= {n: own for n, own in drawn.items() if "sha256" not in n}
        if known:
            self.facts["files"] = {role: [Path(n).name for n in own] for role, own in known.items()}

    def in_brief(self) -> dict[str, Any]:
        return {"settings": self.settings, "complete": True} | self.facts

    def has_examples(self, examples: Sequence[Example]) -> None:
        if all(example.prompt is not None for example in examples):
            self.depends_on(input=[example.prompt for example in examples])
        if any(example.id is not None for example in examples):
            self.depends_on(ids=[example.id for example in examples])
        for name in ("form", "choices", "group", "cluster"):
            if any(own := [getattr(example, name) for example in examples]):
                self.depends_on(**{f"own_{name}": own})
        if any(example.row for example in examples):
            # What shows that another run, with another prompt, is on the same rows.
            rows = (storage.digest(example.row) for example in examples)
            self.facts["rows_sha256"] = storage.digest_list(rows)

    def has_references(self, examples: Sequence[Example] | None) -> None:
        has_any = examples is not None and have_references(examples)
        self.graded = examples if examples and has_any else ()
        self.depends_on(
            references=[each.references for each in examples or ()] if has_any else None
        )

    def has_targets(self, targets: Sequence[Source], pairs: Sequence[Pair]) -> None:
        self.depends_on(targets=list(targets))
        self.scored += zip(targets, pairs, strict=True)

    def has_model(self, model: Model, inputs: Iterable[Encoded] = ()) -> None:
        self.settings |= model.settings
        self.reads_model(model)
        if clips := model.input_files(inputs):
            self.files += clips
            self.settings["audio_sha256"] = storage.digest_files(clips)

    def reads_model(self, model: Model) -> None:
        self.models.append(model)
        if any(probes := [each.probe for each in self.models]):
            self.facts["probes"] = probes
        self.files += model.checkpoint.files if model.checkpoint else []
        if model.chat and model.tokenizer.template.prints_date:
            self.facts["date"] = model.input_format.date
        if model.forced_tokens:
            self.facts["forced_tokens"] = model.forced_tokens
        if model.reads_audio:
            # Relative to the output, so that the notes name no path of the user's machine.
            folder = Path(model.input_format.audio_folder).resolve()
            self.facts["audio_folder"] = os.path.relpath(folder, self._folder)

    def has_inputs(self, model: Model, examples: Sequence[Example]) -> None:
        self.examples = examples
        self.has_examples(examples)
        self.has_model(model, [example.ids for example in examples])

    def has_saved(self, saved: Saved | None, role: str = "samples", by_line: bool = False) -> None:
        self.settings[f"{role}_sha256"] = saved.digest(by_line) if saved else storage.digest([])
        self.saved = self.saved or saved
        self.files += saved.files if saved else []

    def has_signatures(self, metrics: list, tokenize: str, examples: Sequence[Example]) -> None:
        """sacrebleu's account of its settings."""
        count = max((len(each.references or ()) for each in examples), default=0)
        used = [name for name in SACREBLEU_METRICS if name in metrics]
        scripts = {bleu_tokenizer(each.golds) for each in examples} - {"13a"}
        if scripts:
            self.facts["unspaced_scripts"] = {"bleu": sorted(scripts), "wer and f1": "characters"}
        self.facts["signatures"] = {name: signature(name, tokenize, count or 1) for name in used}


def _plain(value: object) -> object:
    """An option's value as JSON holds it. A function or a class stands there by its name."""

    def spelled(other: object) -> str:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        return getattr(other, "__name__", None) or type(other).__name__

    return json.loads(json.dumps(value, default=spelled))


def versions(*more: str) -> dict[str, str]:
    names = (*_PACKAGES, *more)
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: package.version for name, package in found.items() if package}
