"""Reads a table as a list of rows: Parquet, JSON, JSON Lines, CSV or TSV."""

import io
import json
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from cpsbs_jax.data.delimited import read_delimited
from cpsbs_jax.text.lines import as_text, display_name, read_bytes, suffix_of

if TYPE_CHECKING:
    import pyarrow

Row = dict[str, Any]  # a cell is whatever JSON or Parquet can hold

_DELIMITED = (".csv", ".tsv")
_PARQUET = b"PAR1"


def read_table(
    path: str, encoding: str = "utf-8", wanted: Collection[str] = (), columns: Sequence[str] = ()
) -> list[Row]:
    """`wanted` names fields that the table must have, and `columns` those of a bare CSV or TSV."""
    data, name, suffix = read_bytes(path), display_name(path), suffix_of(path)
    if suffix == ".parquet" or (data.startswith(_PARQUET) and data.endswith(_PARQUET)):
        return _parquet(data, name)
    text = as_text(data, name, encoding)
    is_json = suffix in (".json", ".jsonl") or text.lstrip().startswith(("[", "{"))
    if suffix in _DELIMITED or not is_json:
        return read_delimited(text, name, suffix == ".tsv", wanted, columns)
    rows = _json_values(text, name)
    if len(rows) == 1 and (isinstance(rows[0], list) or suffix != ".jsonl"):
        rows = _rows_of_document(rows[0])
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{name}, row {number}, is not an object with fields")
    return rows


def refuse_a_table(path: str, encoding: str) -> None:
    """For a file that would be read one input to a line: its header and answers are no prompts."""
    if suffix_of(path) in (*_DELIMITED, ".json", ".parquet"):
        columns = [name[:40] for row in read_table(path, encoding)[:1] for name in row]
        raise ValueError(
            f"{path} is a table, with the columns {', '.join(columns[:20])}; give --input_field "
            "or --template, or name it .txt if it has one input to a line"
        )


def _parquet(data: bytes, name: str) -> list[Row]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(data)).read()
        try:
            return table.to_pylist()
        except ValueError:  # only pandas has a type for nanoseconds
            return table.cast(pyarrow.schema(map(_nanoseconds_as_text, table.schema))).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is no whole Parquet file: {error}") from None


def _nanoseconds_as_text(field: "pyarrow.Field") -> "pyarrow.Field":
    import pyarrow

    kind = field.type
    if getattr(kind, "unit", None) == "ns":
        kind = pyarrow.string()
    elif pyarrow.types.is_struct(kind):
        kind = pyarrow.struct(map(_nanoseconds_as_text, kind))
    elif pyarrow.types.is_map(kind):
        kind = pyarrow.map_(*map(_nanoseconds_as_text, (kind.key_field, kind.item_field)))
    elif hasattr(kind, "value_field"):
        kind = pyarrow.large_list(_nanoseconds_as_text(kind.value_field))
    return field.with_type(kind)


def _json_values(text: str, name: str) -> list:
    """One document, or several after each other, as JSON Lines has them."""
    values: list = []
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


def _rows_of_document(document: object) -> list:
    """A list of rows, perhaps under one key, as in {"data": [...]}; or a list for each column."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    columns = list(document.values())
    lists = [v for v in columns if isinstance(v, list) and v and isinstance(v[0], dict)]
    if any("role" in each[0] for each in lists):
        return [document]  # one row, with a chat
    if columns and all(isinstance(c, dict) and all(map(str.isdecimal, c)) for c in columns):
        columns = [list(c.values()) for c in columns]  # as pandas writes them
    is_even = all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns)
    if is_even and len(lists) < len(columns):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return lists[0] if len(lists) == 1 else [document]
