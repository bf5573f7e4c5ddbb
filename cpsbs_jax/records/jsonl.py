"""Records as JSON Lines, and back."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from cpsbs_jax.common import storage
from cpsbs_jax.records import kinds, paths
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.records.plain_samples import plain_sample
from cpsbs_jax.text.lines import display_name, each_line

FORMAT, NOTES_FORMAT = 1, 1
Record = TypeVar("Record")
Stored: TypeAlias = Iterable[Record] | str | os.PathLike[str]  # records, or their file

# A field that only this kind has, among those after it.
_KINDS: dict[str, type] = {
    "hypotheses": Sample,
    "answers": kinds.Answers,
    "term": kinds.Gap,
    "difference": kinds.Comparison,
    "estimator": kinds.Estimate,
    "expected_utility": kinds.Decision,
    "top": kinds.Rescored,
    "log_prob": kinds.Score,
}

_BREAKING = "\x7f-\x9f\u2028\u2029\ud800-\udfff"
_REVERSING = "\u202a-\u202e\u2066-\u2069"  # overrides of the writing direction


def fields_of(record: Any) -> dict[str, Any]:
    """What is written of a record."""
    optional = {field.name for field in dataclasses.fields(record) if field.metadata.get("added")}
    return {n: v for n, v in vars(record).items() if n not in optional or v not in (None, [], {})}


def to_json(value: object, indent: int | None = None, escaped: str = _BREAKING + _REVERSING) -> str:
    """Strict JSON in which no character breaks a line or steers a terminal; ±inf becomes null."""

    def strict(item: object) -> object:
        if dataclasses.is_dataclass(item):
            item = fields_of(item)
        if isinstance(item, dict):
            return {name: strict(part) for name, part in item.items()}
        if isinstance(item, list | tuple):
            return list(map(strict, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    text = json.dumps(strict(value), ensure_ascii=False, indent=indent)
    return re.sub(f"[{escaped}]", lambda match: f"\\u{ord(match[0]):04x}", text)


def to_line(record: object) -> str:
    return to_json({"format": FORMAT} | fields_of(record)) + "\n"


def digest_line(sample: Sample) -> str:
    """Stored runs hold a digest of these, so its fields and its escapes must never change."""
    names = "line", "repeat", "source", "method", "hypotheses", "dropped_mass"
    fields = {"format": 1} | {name: getattr(sample, name) for name in names}
    return to_json(fields, escaped=_BREAKING) + "\n"


def from_line(line: str | bytes, kind: type[Record]) -> Record:
    """The record of this `kind`, or ValueError. Fields that a user has added are ignored."""

    def build(kind: Any, fields: dict[str, Any]) -> Any:
        return kind(
            **{f.name: fields[f.name] for f in dataclasses.fields(kind) if f.name in fields}
        )

    try:
        fields = json.loads(line)
        if fields["format"] != FORMAT:
            raise ValueError(f"its format is {fields['format']!r}, and this version reads {FORMAT}")
        if kind is Sample:
            fields["hypotheses"] = [build(Hypothesis, each) for each in fields["hypotheses"]]
        return build(kind, fields)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except KeyError as missing:
        raise ValueError(f"it lacks {missing}") from None
    except TypeError as error:
        raise ValueError(str(error)) from None


def each_record(stored: Stored[Any], encoding: str, kind: type | None = None) -> Iterator[Any]:
    """Records of this `kind`, or else all of the first one's."""
    what = "`cpsbs sample`" if kind is Sample else "a cpsbs command"
    if not isinstance(stored, str | os.PathLike):
        for count, record in enumerate(stored, 1):
            if kind is Sample and isinstance(record, Mapping):
                record = plain_sample(json.dumps(record), count) or record
            if kind and not isinstance(record, kind):
                raise ValueError(f"expected the records of {what}, not a {type(record).__name__}")
            yield record
        return
    lines = (
        (n, line) for n, line in enumerate(each_line(str(stored), encoding), 1) if line.strip()
    )
    for count, (number, line) in enumerate(lines, 1):
        try:
            if kind is Sample and '"texts"' in line and (plain := plain_sample(line, count)):
                yield plain
                continue
            kind = kind or _kind_of(line)
            record = from_line(line, kind)
            yield checked_sample(record) if kind is Sample else record
        except ValueError as error:
            where = f"{display_name(str(stored))}, line {number},"
            raise ValueError(f"{where} is no record of {what}: {error}") from None


def _kind_of(line: str) -> type:
    try:
        fields = json.loads(line)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    for name, kind in _KINDS.items():
        if isinstance(fields, dict) and name in fields:
            return kind
    raise ValueError("it has none of their fields")


def notes_of(records: object) -> dict[str, Any]:
    """The notes beside a file, or those of a call's results; empty if there are none."""
    if not isinstance(records, str | os.PathLike):
        return dict(getattr(records, "notes", {}))
    path = paths.notes_path(paths.resolved(records))
    return storage.read_notes(path, NOTES_FORMAT) if path.exists() else {}


def refuse_unfinished(records: object) -> None:
    notes = notes_of(records)
    if notes.get("complete") is False:
        name = records if isinstance(records, str | os.PathLike) else "these records"
        command = notes["settings"].get("command")
        raise ValueError(
            f"the run that wrote {name} did not finish, so lines are missing; to finish it, "
            f"give the same `cpsbs {command}` command again"
        )


def checked_sample(sample: Sample) -> Sample:
    texts = [("source", sample.source), *(("text", h.text) for h in sample.hypotheses)]
    numbers = [("line", sample.line), *(("log_prob", h.log_prob) for h in sample.hypotheses)]
    numbers += [("log_weight", h.log_weight) for h in sample.hypotheses if h.log_weight is not None]
    for name, text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{name} is {text!r}, not a string")
    for name, number in numbers:
        if not isinstance(number, int | float) or not math.isfinite(number):
            raise ValueError(f"{name} is {number!r}, not a finite number")
    for tokens in (h.tokens for h in sample.hypotheses):
        if not isinstance(tokens, list) or not all(isinstance(token, int) for token in tokens):
            raise ValueError("tokens is not a list of whole numbers")
    if sample.line < 1 or sample.line % 1:
        raise ValueError(f"line is {sample.line}, not a whole number from 1")
    return dataclasses.replace(sample, line=int(sample.line))
