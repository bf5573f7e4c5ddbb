"""What a table's row holds: an input, gold answers, options, an id."""

import ast
import datetime
import difflib
import json
import math
import numbers
import re
import string
from collections.abc import Iterable, Mapping

import numpy as np

from cpsbs_jax.text.chat import Message, as_messages

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints an array with no commas.
_NUMPY_ITEM = re.compile(rf"{_STRING}|-?\d[\d.e+-]*")
_NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM.pattern})(?:\s+|(?=\])))+\]")
_GROUPED_NUMBER = re.compile(r"\[\s*(-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)\s*\]")


class Cell(str):
    """The text of a CSV cell, which may spell a list."""

    def as_list(self) -> list[object] | None:
        """What json.dumps, pandas or NumPy wrote: ["a", "b"], ['a', 'b'] or ['a' 'b']."""
        text = self.strip()
        if not text.startswith("["):
            return None
        if _NUMPY_LIST.fullmatch(text):
            text = f"[{', '.join(_NUMPY_ITEM.findall(text))}]"
        for parse in (json.loads, _python_list):
            try:
                parsed = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(parsed, list):
                return parsed
        return None


def _python_list(text: str) -> object:
    number = _GROUPED_NUMBER.fullmatch(text)  # Python would read [1,000] as 1 and 0
    return [number[1]] if number else ast.literal_eval(text)


def same_name(field: str, column: object) -> bool:
    return " ".join(field.casefold().split()) == " ".join(str(column).casefold().split())


def no_such_field(where: str, field: str, columns: Iterable[object]) -> ValueError:
    names = [str(column)[:40] for column in columns]
    shown = difflib.get_close_matches(field, names) or names[:12]
    return ValueError(f"{where} has no field {field!r}; it has {', '.join(shown)}")


class Fields:
    """One row. `where` names it in messages."""

    def __init__(self, row: object, where: str):
        if not isinstance(row, Mapping):
            raise ValueError(f"{where} is a {type(row).__name__}, not a dict of fields")
        self._row, self.where = row, where

    @property
    def whole(self) -> dict[str, object]:
        return {name: str(v) if isinstance(v, Cell) else v for name, v in self._row.items()}

    def is_blank(self, fields: Iterable[str] | None = None) -> bool:
        """Whether these fields, or else all, hold nothing."""
        values = map(_present, self._row.values()) if fields is None else map(self.value, fields)
        return all(v is None or (isinstance(v, str) and not v.strip()) for v in values)

    def value(self, field: str) -> object:
        """None for null or NaN. A dot reaches inside, as in answers.text, and through a list."""
        path = [field] if _key(self._row, field) is not None else field.split(".")
        try:
            return _reached(self._row, path)
        except KeyError:
            raise no_such_field(self.where, field, self._row) from None

    def text(self, field: str) -> str:
        """A list's items are joined by commas."""
        value = self.value(field)
        items = value if isinstance(value, list | tuple) else [value]
        return ", ".join(self._spell(item, field) for item in items)

    def input(self, field: str) -> str | list[Message]:
        value = self._perhaps_a_list(field)
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            return as_messages(value, self.where) or []
        return self.text(field)

    def filled(self, template: str, given: Mapping[str, str]) -> str:
        """The template with each field's text, or with what is `given` in its place."""

        def put(field: str | None) -> str:
            return "" if field is None else given[field] if field in given else self.text(field)

        return "".join(text + put(field) for text, field in parts(template))

    def items(self, field: str) -> list[str]:
        """Its one value, or those of its list. A missing one is blank."""
        value = self._perhaps_a_list(field)
        items = value if isinstance(value, list | tuple) else [value]
        return ["" if item is None else self._spell(item, field) for item in items]

    def id(self, field: str) -> str | int:
        value = self.value(field)
        return value if type(value) is int else self._spell(value, field)

    def _perhaps_a_list(self, field: str) -> object:
        value = self.value(field)
        items = value.as_list() if isinstance(value, Cell) else None
        return value if items is None else items

    def _spell(self, value: object, field: str) -> str:
        if isinstance(value, float):
            return np.format_float_positional(value, trim="-")  # 0.00001, and not 1e-05
        if isinstance(value, str | numbers.Number | datetime.date):
            return str(value)
        kind = "nothing" if value is None else f"a {type(value).__name__}"
        inside = ""
        if isinstance(value, dict) and value:
            inside = f"; name a part, as in {field}.{list(value)[-1]}"
        raise ValueError(f"{self.where} has {kind} in {field!r}, not text or a number{inside}")


def _reached(value: object, path: list[str]) -> object:
    """What lies at the end of a path of names. From a list, that of each item."""
    value = _present(value)
    if not path:
        return value
    if isinstance(value, Cell):
        value = value.as_list()
    if isinstance(value, list | tuple):
        reached = [_reached(item, path) for item in value]
        return [each for part in reached for each in (part if isinstance(part, list) else [part])]
    if not isinstance(value, Mapping) or (key := _key(value, path[0])) is None:
        raise KeyError(path[0])
    return _reached(value[key], path[1:])


def _key(row: Mapping, field: str) -> object:
    """The field's name in the row. Case and spacing may differ, where only one name then fits."""
    if field in row:
        return field
    alike = [name for name in row if same_name(field, name)]
    return alike[0] if len(alike) == 1 else None


def _present(value: object) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if is_nan or type(value).__name__ == "NAType" else value


def parts(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of a template's fixed text, and the field after it."""
    advice = "write {field} for a field, and {{ or }} for a brace"
    try:
        stretches = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"the template is not valid: {error}; {advice}") from None
    if any(field == "" or form or conversion for _, field, form, conversion in stretches):
        raise ValueError(f"the template has braces that hold no field's name; {advice}")
    if all(field is None for _, field, _, _ in stretches):
        raise ValueError(f"the template names no field; {advice}")
    return [(text, field) for text, field, _, _ in stretches]
