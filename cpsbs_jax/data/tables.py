"""Reads a table as a list of rows: Parquet, JSON, JSON Lines, CSV or TSV."""

import io
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cpsbs_jax.data.delimited import read_delimited
from cpsbs_jax.text.lines import as_text, display_name, read_bytes

Row = dict[str, Any]

_DELIMITED = (".csv", ".tsv")
_PARQUET = b"PAR1"


def read_table(path: str, encoding: str = "utf-8", wanted: Collection[str] = ()) -> list[Row]:
    """`wanted` names fields that the table must have."""
    data, name, suffix = read_bytes(path), display_name(path), Path(path).suffix.lower()
    if suffix == ".parquet" or (data.startswith(_PARQUET) and data.endswith(_PARQUET)):
        return _parquet(data, name)
    text = as_text(data, name, encoding)
    is_json = suffix in (".json", ".jsonl") or text.lstrip().startswith(("[", "{"))
    if suffix in _DELIMITED or not is_json:
        return read_delimited(text, name, suffix == ".tsv", wanted)
    rows = _json_values(text, name)
    if len(rows) == 1 and (isinstance(rows[0], list) or suffix != ".jsonl"):
        rows = _rows_of_document(rows[0])
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{name}, row {number}, is not an object with fields")
    return rows


def refuse_a_table(path: str, encoding: str) -> None:
    """For a file that would be read one input to a line: its header and answers are no prompts."""
    if Path(path).suffix.lower() in (*_DELIMITED, ".json", ".parquet"):
        columns = [name[:40] for row in read_table(path, encoding)[:1] for name in row]
        raise ValueError(
            f"{path} is a table, with the columns {', '.join(columns[:20])}; give --input_field "
            "or --template, or name it .txt if it has one input to a line"
        )


def _parquet(data: bytes, name: str) -> list[Row]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        return pyarrow.parquet.ParquetFile(io.BytesIO(data)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is no whole Parquet file: {error}") from None


def _json_values(text: str, name: str) -> list[Any]:
    """One document, or several after each other, as JSON Lines has them."""
    values: list[Any] = []
    decoder, at = json.JSONDecoder(), 0
    while True:
        while at < len(text) and text[at] in " \t\r\n\ufeff":
            at += 1
        if at == len(text):
            return values
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
        values.append(value)


def _rows_of_document(document: Any) -> list[Any]:
    """A list of rows, perhaps under one key, as in {"data": [...]}; or a list for each column."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    columns = list(document.values())
    lists = [v for v in columns if isinstance(v, list) and v and isinstance(v[0], dict)]
    if any("role" in each[0] for each in lists):
        return [document]  # one row, with a chat
    if columns and all(isinstance(own, dict) and all(map(str.isdecimal, own)) for own in columns):
        columns = [list(own.values()) for own in columns]  # as pandas writes them
    is_even = all(isinstance(own, list) and len(own) == len(columns[0]) for own in columns)
    if is_even and len(lists) < len(columns):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return lists[0] if len(lists) == 1 else [document]
