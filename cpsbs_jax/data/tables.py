"""Reads a table as a list of rows: JSON, JSON Lines, or CSV and TSV as spreadsheets save them."""

import ast
import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from cpsbs_jax.text.lines import display_name, read_text

Row = dict[str, Any]

_DELIMITERS = ",;\t"
_DELIMITED = (".csv", ".tsv")
# With one column there is no delimiter, so a comma in a cell is text.
_NO_DELIMITER = "\x1f"


class Cell(str):
    """The text of a CSV cell, which may spell a list."""

    def as_list(self) -> list[Any] | None:
        """What json.dumps or pandas wrote for a list, such as ["a", "b"] or ['a', 'b']."""
        if not self.strip().startswith("["):
            return None
        for parse in (json.loads, ast.literal_eval):
            try:
                found = parse(self.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(found, list):
                return found
        return None


def read_table(path: str, encoding: str = "utf-8") -> list[Row]:
    text, name = read_text(path, encoding), display_name(path)
    suffix = Path(path).suffix.lower()
    is_json = suffix in (".json", ".jsonl") or text.lstrip().startswith(("[", "{"))
    if suffix in _DELIMITED or not is_json:
        return _delimited(text, name)
    rows = _json_values(text, name)
    if len(rows) == 1 and (isinstance(rows[0], list) or suffix == ".json"):
        rows = _rows_of_document(rows[0])
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{name}, row {number}, is not an object with fields")
    return rows


def looks_like_a_table(path: str) -> bool:
    return Path(path).suffix.lower() in (*_DELIMITED, ".json")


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
    """A list of rows, perhaps under one key, as in {"data": [...]}."""
    if isinstance(document, list):
        return document
    lists = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    is_wrapper = len(lists) == 1 and "role" not in lists[0][0]
    return lists[0] if is_wrapper else [document]


def _delimited(text: str, name: str) -> list[Row]:
    # Excel may name the delimiter in a line above the header.
    text = re.sub(r"\Asep=[,;\t](?=[\r\n])", "", text).lstrip("\r\n")
    header = text.replace("\r", "\n").partition("\n")[0]
    try:
        delimiter = csv.Sniffer().sniff(header, _DELIMITERS).delimiter
    except csv.Error:
        delimiter = _NO_DELIMITER
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # we have a limit of our own
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    table: list[list[str]] = []
    try:
        table.extend(cells for cells in reader if len(cells) > 1 or "".join(cells).strip())
    except csv.Error as error:
        raise ValueError(
            f"{name}, row {len(table)}, has a stray or unclosed quote: {error}"
        ) from None
    # Spreadsheets save rows that were once used.
    while table and not "".join(table[-1]).strip():
        table.pop()
    fields = [field.strip() for field in table[0]] if table else []
    for field, count in Counter(fields).items():
        if field and count > 1:
            raise ValueError(f"{name} has {count} columns named {field!r}")
    for number, cells in enumerate(table[1:], 1):
        if len(cells) != len(fields):
            raise ValueError(
                f"{name}, row {number}, has {len(cells)} cells, and the header has {len(fields)}"
            )
    # Blanks at a cell's ends are not seen, and some tokenizers count them.
    return [
        {f: Cell(c.strip(" \t")) for f, c in zip(fields, row, strict=True)} for row in table[1:]
    ]
