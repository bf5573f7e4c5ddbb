"""The model and the sentences of a run, and the library's calls on them."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

from sacrebleu import DATASETS, utils

import cpsbs_jax
from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records.kinds import Estimate, Sample
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.text.lines import read_parallel
from experiments import tiny
from experiments.folder import Row
from experiments.settings import Places, Settings

# The experiments' own names for a method with options.
VARIANTS: dict[str, dict[str, Any]] = {
    "cpsbs_99": {"method": "cpsbs", "keep_mass": 0.99},
    "pivotal_plain": {"method": "pivotal", "stratify": False},
    "epsilon": {"method": "ancestral", "epsilon": 0.02},
    "beam_normalised": {"method": "beam", "length_penalty": 1.0},
}


class Lab:
    """Loads the model and the data on first use: some experiments need neither."""

    def __init__(self, settings: Settings, places: Places):
        self.settings, self._places = settings, places
        self.records: list[Row] = []  # of the cells so far
        self._beams: dict[int, list[Sample]] = {}
        for method in set(settings.methods) - METHODS.keys() - VARIANTS.keys():
            raise ValueError(f"there is no method {method!r}")

    @functools.cached_property
    def model(self) -> Model:
        if ":" in self.settings.model and not Path(self.settings.model).exists():
            return _users_model(self.settings.model, self.settings.prefix)
        if self.settings.model != "tiny":
            return cpsbs_jax.load(self.settings.model, prefix=self.settings.prefix)
        self._scratch = tempfile.TemporaryDirectory()
        return cpsbs_jax.load(tiny.write_checkpoint(Path(self._scratch.name)))

    @functools.cached_property
    def rows(self) -> dict[int, tuple[str, ...]]:
        """Each chosen line's source and references. Lines with a blank one are refused."""
        rows = dict(enumerate(zip(*self._files(), strict=True), 1))
        chosen = {line: rows[line] for line in _line_numbers(self.settings, len(rows))}
        if most := self.settings.max_words:
            chosen = {line: row for line, row in chosen.items() if len(row[0].split()) <= most}
        if not chosen:
            raise ValueError("no line is left to run on")
        for line, row in chosen.items():
            if not all(map(str.strip, row)):
                raise ValueError(
                    f"line {line} is blank in one of the files; leave it out of --lines"
                )
        return chosen

    @property
    def sources(self) -> list[str]:
        return [row[0] for row in self.rows.values()]

    @property
    def references(self) -> list[list[str]]:
        """The references of each source."""
        return [list(row[1:]) for row in self.rows.values()]

    @property
    def reference_streams(self) -> list[list[str]]:
        """The references as sacrebleu's corpus scores take them: one list for each file."""
        return [list(stream) for stream in zip(*self.references, strict=True)]

    @property
    def data_notes(self) -> dict[str, Any]:
        """What was read. Files go by their names alone, as a folder says nothing to a reader."""
        places, settings = self._places, self.settings
        origin: dict[str, Any] = {"test_set": f"{settings.test_set} {settings.language_pair}"}
        if places.input:
            references = [Path(name).name for name in places.references]
            origin = {"input": Path(places.input).name, "references": references}
        elif settings.model == "tiny":
            origin = {"generated": "experiments/tiny.py"}
        return origin | {"lines": list(self.rows)}

    def sample(self, method: str, **options: Any) -> list[Sample]:
        return cpsbs_jax.sample(self.model, self.sources, **self._options(method) | options)

    def beams(self, width: int) -> list[Sample]:
        """Length-normalised beam search, which is run once for all the cells that want it."""
        if width not in self._beams:
            self._beams[width] = self.sample("beam_normalised", k=width)
        return self._beams[width]

    def estimate(self, method: str, **options: Any) -> list[Estimate]:
        options = self._options(method) | options
        return cpsbs_jax.estimate(self.model, self.sources, self.references, **options)

    def _options(self, method: str) -> dict[str, Any]:
        common = {"seed": self.settings.seed, "max_new_tokens": self.settings.max_new_tokens}
        return common | VARIANTS.get(method, {"method": method})

    def _files(self) -> list[list[str]]:
        places, settings = self._places, self.settings
        if bool(places.input) != bool(places.references):
            raise ValueError("--input and --references go together")
        if places.input:
            return read_parallel([places.input, *places.references], places.encoding)
        if settings.model == "tiny":
            return list(tiny.pairs(8))
        name = settings.test_set, settings.language_pair
        if name[0] not in DATASETS or name[1] not in DATASETS[name[0]].langpairs:
            raise ValueError(f"sacrebleu has no test set {name[0]} for {name[1]}")
        try:
            paths = [utils.get_source_file(*name), *utils.get_reference_files(*name)]
        except OSError as error:
            advice = "give your own files as --input and --references"
            raise ValueError(f"sacrebleu cannot download {name[0]} ({error}); {advice}") from None
        return read_parallel(paths)


def _users_model(name: str, prefix: str | None) -> Model:
    model = import_function(name)()
    if isinstance(model, tuple) and len(model) == 3:
        model = cpsbs_jax.from_flax(*model)
    if not isinstance(model, Model):
        raise ValueError(
            f"{name} must return a model from `from_flax`; got a {type(model).__name__}"
        )
    return model if prefix is None else dataclasses.replace(model, prefix=prefix)


def _line_numbers(settings: Settings, count: int) -> list[int]:
    numbers: list[int] = []
    for entry in settings.lines or [f"1-{count}"]:
        first, _, last = entry.partition("-")
        last = last or first
        if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last) <= count):
            raise ValueError(f"--lines has {entry!r}, and the files have lines 1 to {count}")
        numbers += range(int(first), int(last) + 1)
    return numbers
