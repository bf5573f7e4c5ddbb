"""One run of a command: what it reads, what it may write, and the notes that identify it."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cpsbs_jax import plugins, storage
from cpsbs_jax.backends.model import Encoded, Model
from cpsbs_jax.checked import Checked
from cpsbs_jax.cli import corrections, output
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.options import Options, TableOptions
from cpsbs_jax.records.jsonl import read_samples, samples_digest
from cpsbs_jax.records.kinds import Id, Sample
from cpsbs_jax.targets.constraints import schema
from cpsbs_jax.tasks.data import Data
from cpsbs_jax.tasks.saved import Saved
from cpsbs_jax.text.lines import read_parallel
from cpsbs_jax.text.metrics import SACREBLEU_METRICS, signature

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_NAME_CODE = ("future_cost", "potential", "features", "normalize")
AnyOptions = TypeVar("AnyOptions", bound=Options)


class Run:
    """`settings` is everything that decides the records; `notes` is what else is worth keeping."""

    def __init__(self, command: str, out: OutputFlags, text_output: str | None = None):
        if out.resume and not out.output:
            raise ValueError("--resume needs --output")
        self.out, self._outputs = out, [out.output, text_output]
        self.settings: dict[str, Any] = {"command": command}
        self.notes: dict[str, Any] = {}
        self.warnings: list[str] = []
        # What this version does otherwise than the first, for these settings.
        self.corrections: list[str] = []
        self.ids: Mapping[int, Id | None] = {}
        self.shows_summary = False  # whether the terminal gets the corpus means with both intervals
        self.reads([])

    def reads(self, files: Iterable[str | Path | None]) -> None:
        """Refuses an output that would write over one of these."""
        output.check_outputs(self._outputs, [str(file) for file in files if file])

    def calls(self, **code: Sequence[object]) -> None:
        """Notes the user's own functions among each list of names."""
        for role, names in code.items():
            self.reads(plugins.source_files(names))
            if digest := plugins.source_digest(names):
                self.settings[f"{role}_sha256"] = digest

    def depends_on(self, **texts: object) -> None:
        self.settings |= {f"{name}_sha256": storage.digest(text) for name, text in texts.items()}

    def read(self, files: InputFlags, beside: Sequence[str] = (), chat: bool = False) -> Data:
        self.reads([files.input, files.shots, *beside])
        data = files.read(beside, chat)
        self.depends_on(input=data.sources)
        if data.ids is not None:
            self.depends_on(ids=data.ids)
            self.ids = data.id_by_line()
        if given := {n: getattr(files, n) for n in TableOptions.names() if getattr(files, n)}:
            self.notes["table"] = given
        return data

    def read_saved(self, name: str, files: InputFlags, beside: Sequence[str]) -> tuple[Saved, bool]:
        """Saved samples with the references of these files, and whether there are any."""
        samples, references, ids = self.saved_samples(name, files.encoding), None, None
        self.depends_on_samples("samples", samples)
        if files.input or files.has_fields:
            _, _, references, ids, _ = self.read(files, beside)
        elif beside:
            self.reads(beside)
            references = list(zip(*files.read_beside(beside), strict=True))
        self.depends_on(references=references)
        saved = Saved.of(samples, references, ids)
        self.ids = saved.ids
        return saved, references is not None

    def signs(self, metrics: Sequence[object], tokenize: str, references: int) -> None:
        used = [name for name in SACREBLEU_METRICS if name in metrics]
        self.notes["signatures"] = {name: signature(name, tokenize, references) for name in used}

    def load(self, flags: ModelFlags, files: InputFlags, hosts: HostFlags, chat: bool) -> Model:
        """The model, with a resumed run's date, and the folder of a list of clips."""
        hosts.join()
        stored = output.stored_notes(self.out.output) if self.out.resume else {}
        folder = (
            Path(files.input or "").expanduser().resolve().parent
            if files.input != "-"
            else Path.cwd()
        )
        date = flags.date or stored.get("date")
        model = flags.load(chat=chat, date=date, audio_folder=str(folder))
        if hosts.coordinator and model.backend != "flax":
            raise ValueError("--coordinator needs the flax back end")
        self.settings |= model_settings(model, flags)
        self.notes |= model_notes(model)
        if "date" in stored.get("settings", {}) and flags.date is None:
            self.settings["date"] = stored["settings"]["date"]
        self.uses(model)
        return model

    def uses(self, model: Model) -> None:
        self.reads(model.checkpoint.files if model.checkpoint else [])
        self.corrections += corrections.of_model(model)

    def decodes(self, options: AnyOptions, model: Model, encoding: str) -> AnyOptions:
        """The options with what a command line can only spell out: escapes, and a length model."""
        stops = [re.sub(r"\\([ntr\\])", lambda m: _ESCAPES[m[1]], stop) for stop in options.stops]
        fitted = None
        if options.length_model is not None:
            if len(options.length_model) != 2:
                raise ValueError("--length_model takes two files: SOURCES,TARGETS")
            self.reads(options.length_model)
            fitted = model.fit_length_model(*read_parallel(options.length_model, encoding))
        stop = stops[0] if len(stops) == 1 else stops or None
        self.reads([options.json_schema])
        loaded = options.json_schema and schema.load(options.json_schema)
        options = dataclasses.replace(options, stop=stop, length_model=fitted, json_schema=loaded)
        self.has(options)
        self.corrections += corrections.of_decoding(model, stops)
        return options

    def has(self, *groups: Checked) -> None:
        for group in groups:
            self.settings |= dataclasses.asdict(group)
            self.calls(**{name: [vars(group).get(name)] for name in _NAME_CODE})

    def hears(self, model: Model, inputs: Iterable[Encoded]) -> None:
        if clips := model.input_files(inputs):
            self.reads(clips)
            self.settings["audio_sha256"] = storage.digest_files(clips)

    def saved_samples(self, name: str, encoding: str) -> list[Sample]:
        """The records of `cpsbs sample`, with a warning if their run did not finish."""
        self.reads(output.with_notes([name]))
        if output.notes_of(name).get("complete") is False:
            self.notes["samples_complete"] = False
            self.warnings.append(f"the run that wrote {name} did not finish, so lines are missing")
        return read_samples(name, encoding)

    def depends_on_samples(self, role: str, samples: Iterable[Sample]) -> None:
        self.settings[f"{role}_sha256"] = samples_digest(samples)


def model_settings(model: Model, flags: ModelFlags) -> dict[str, Any]:
    found = {"prefix": model.prefix, "backend": model.backend, "revision": model.fingerprint}
    return vars(flags) | found


def model_notes(model: Model) -> dict[str, Any]:
    notes: dict[str, Any] = {}
    if model.chat and model.tokenizer.template.prints_date:
        notes["date"] = model.reading.date
    if model.forced_tokens:
        notes["forced_tokens"] = model.forced_tokens
    if model.hears:
        notes["audio_folder"] = model.reading.audio_folder
    return notes
