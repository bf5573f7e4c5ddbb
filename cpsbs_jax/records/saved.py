"""Saved samples, line by line, with the examples that they are for."""

import dataclasses
import os
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import option
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.options import FileOptions
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.records.jsonl import Stored, digest_line, each_record, notes_of
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.types import Beams, Strategy


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedOptions(FileOptions):
    samples: Stored[Sample] | None = option(
        None, str, "A file from `cpsbs sample`, in place of a model."
    )


class Saved:
    """It keeps the samples packed, as a large file's objects would take ten times its size."""

    def __init__(self, stored: Stored[Sample], encoding: str = "utf-8"):
        self.name = os.fspath(stored) if isinstance(stored, str | os.PathLike) else None
        self.complete = not self.name or notes_of(self.name).get("complete") is not False
        unfinished = f"the run that wrote {self.name} did not finish, so lines are missing"
        self.warnings = [] if self.complete else [unfinished]
        self.table: Sequence[Example] | None = None
        self._packed: list[bytes] = []
        self._places: dict[int, list[int]] = {}  # in `_packed`, by line
        first: dict[int, Example] = {}
        for sample in each_record(stored, encoding, Sample):
            example = Example(sample.line, id=sample.id, text=sample.source)
            if first.setdefault(sample.line, example).text != sample.source:
                raise ValueError(f"the samples of line {sample.line} are for different sources")
            self._places.setdefault(sample.line, []).append(len(self._packed))
            self._packed.append(zlib.compress(pickle.dumps(sample), 1))
        self.examples = [first[line] for line in sorted(first)]

    def of(self, example: Example) -> list[Sample]:
        return list(self._unpacked(self._places.get(example.line, [])))

    def _unpacked(self, places: Iterable[int]) -> Iterator[Sample]:
        return (pickle.loads(zlib.decompress(self._packed[place])) for place in places)

    def digest(self, by_line: bool) -> str:
        in_lines = (place for example in self.examples for place in self._places[example.line])
        samples = self._unpacked(in_lines if by_line else range(len(self._packed)))
        return storage.digest_list(map(digest_line, samples))

    def pair_with(self, table: Sequence[Example] | None, model: object) -> None:
        """For grading. `table` has an example for each input of the run that sampled."""
        if model is not None:
            raise ValueError("model is for sampling, so it does nothing with samples")
        if not self.examples:
            raise ValueError("there are no samples")
        method = self.typical.method
        for example in self.examples:
            _check_one_run(self.of(example), method)
        if table is None:
            return
        if len(table) < (last := self.examples[-1].line):
            raise ValueError(f"the samples have line {last}, and there are {len(table)} references")
        self.table = table
        self.examples = [_paired(own, table[own.line - 1]) for own in self.examples]

    @property
    def typical(self) -> Sample:
        """One that shows the run's method and constraint."""
        lines = (own for own in map(self.of, self.examples) if not _is_blank(own))
        return next(lines, self.of(self.examples[0]))[0]

    def outputs(self, skip: int) -> Iterator[tuple[Example, Outputs | None]]:
        for example in self.examples[skip:]:
            samples = self.of(example)
            yield example, None if _is_blank(samples) else _SavedOutputs(samples)


def _is_blank(samples: list[Sample]) -> bool:
    return not any(sample.hypotheses or sample.constraint for sample in samples)


def _paired(own: Example, row: Example) -> Example:
    if None not in (own.id, row.id) and str(own.id) != str(row.id):
        raise ValueError(f"row {own.line} has the id {row.id}, and its samples {own.id}")
    return dataclasses.replace(row, id=own.id if row.id is None else row.id, text=own.text)


def _check_one_run(samples: list[Sample], method: str) -> None:
    line = samples[0].line
    if any(sample.method != method for sample in samples):
        raise ValueError(f"line {line} has samples of another method than {method}")
    # Two files that were joined may hold the same run twice, which would shrink the error bar.
    keys = [(sample.repeat, repr(sample.hypotheses)) for sample in samples if len(samples) > 1]
    if len(set(keys)) < len(keys):
        raise ValueError(f"line {line} has one run twice; repeats must be independent")


class _SavedOutputs(Outputs):
    """One line's saved runs, as an engine would give them."""

    def __init__(self, samples: Sequence[Sample]):
        found = [h for sample in samples for h in sample.hypotheses]
        if any(h.log_weight is None for h in found):
            raise ValueError(f"{samples[0].method} is a search, so its samples give no estimate")
        counts = np.array([len(sample.hypotheses) for sample in samples])
        self.valid = np.arange(max(counts.max(), 1)) < counts[:, None]
        self.tokens, self.texts = [tuple(h.tokens) for h in found], [h.text for h in found]
        self.hides_tokens = np.array(["hidden_tokens" in sample.warnings for sample in samples])
        self.error_bars = METHODS.get(samples[0].method, Strategy).error_bars

        def table(values: list, empty: float = -np.inf) -> Any:
            filled = np.full(self.valid.shape, empty)
            filled[self.valid] = values
            return filled

        report: dict[str, Any] = {}
        if constraint := samples[0].constraint:
            report["log_potential"] = table([h.log_potential or 0 for h in found], 0.0)
            ceiling = np.inf if "potential" in constraint else 0.0
            report["log_ceiling"] = np.full(len(samples), ceiling)
        if samples[0].dropped_mass is not None:
            report["dropped_mass"] = np.array([sample.dropped_mass for sample in samples], float)
        known = {
            "length": table([len(h.tokens) for h in found], 0),
            "log_prob": table([h.log_prob for h in found]),
            "log_weight": table([h.log_weight for h in found]),
            "finished": table([h.finished for h in found], False),
        }
        blank: dict[str, Any] = dict.fromkeys(Beams._fields)
        blank.update(known, valid=self.valid, report=report)
        self.beams = Beams(**blank)
