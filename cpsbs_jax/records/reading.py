"""Reads back the output of any command."""

import json
import os
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from cpsbs_jax.records.jsonl import checked_sample, from_line
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Rescored, Sample, Score
from cpsbs_jax.text.lines import display_name, read_lines

Record = TypeVar("Record")
Stored: TypeAlias = Iterable[Record] | str | os.PathLike[str]  # records, or their file

# A field that only this kind has, among those after it.
_KINDS: dict[str, type] = {
    "hypotheses": Sample,
    "answers": Answers,
    "difference": Comparison,
    "estimator": Estimate,
    "expected_utility": Decision,
    "top": Rescored,
    "log_prob": Score,
}


def read_records(path: str | os.PathLike[str], encoding: str = "utf-8") -> list[Any]:
    """The records of a file that a command wrote, as the classes that the calls return.

    Args:
        path: The file, or "-" for standard input.
        encoding: Its encoding.
    """
    records: list[Any] = []
    for number, line in enumerate(read_lines(str(path), encoding), 1):
        try:
            if line.strip():
                kind = type(records[0]) if records else _kind_of(line)
                record: Any = from_line(line, kind)
                records.append(checked_sample(record) if kind is Sample else record)
        except ValueError as error:
            where = f"{display_name(str(path))}, line {number},"
            raise ValueError(f"{where} is no record of a cpsbs command: {error}") from None
    return records


def records_from(stored: Stored[Any]) -> list[Any]:
    return read_records(stored) if isinstance(stored, str | os.PathLike) else list(stored)


def _kind_of(line: str) -> type:
    try:
        fields = json.loads(line)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    for name, kind in _KINDS.items():
        if isinstance(fields, dict) and name in fields:
            return kind
    raise ValueError("it has none of their fields")
