"""Records as JSON Lines, and back."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from cpsbs_jax import storage
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.text.lines import display_name, read_lines

FORMAT = 1
Record = TypeVar("Record")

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


def samples_digest(samples: Iterable[Sample]) -> str:
    """Stored runs hold this digest, so its fields and its escapes must never change."""
    names = "line", "repeat", "source", "method", "hypotheses", "dropped_mass"
    plain = ({"format": 1} | {name: getattr(s, name) for name in names} for s in samples)
    return storage.digest([to_json(fields, escaped=_BREAKING) + "\n" for fields in plain])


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


def read_samples(path: str | os.PathLike[str], encoding: str = "utf-8") -> list[Sample]:
    """The records of a file that `cpsbs sample` wrote.

    Args:
        path: The file, or "-" for standard input.
        encoding: Its encoding.
    """
    samples = []
    for number, line in enumerate(read_lines(str(path), encoding), 1):
        try:
            if line.strip():
                samples.append(checked_sample(from_line(line, Sample)))
        except ValueError as error:
            where = f"{display_name(str(path))}, line {number},"
            raise ValueError(f"{where} is no record of `cpsbs sample`: {error}") from None
    return samples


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
