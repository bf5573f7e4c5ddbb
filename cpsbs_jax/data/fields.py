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
from typing import Any

import numpy as np

from cpsbs_jax.text.chat import Message

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints an array with no commas.
_NUMPY_ITEM = re.compile(rf"{_STRING}|-?\d[\d.e+-]*")
_NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM.pattern})(?:\s+|(?=\])))+\]")
_GROUPED_NUMBER = re.compile(r"\[\s*(-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)\s*\]")


class Cell(str):
    """The text of a CSV cell, which may spell a list."""

    def as_list(self) -> list[Any] | None:
        """What json.dumps, pandas or NumPy wrote: ["a", "b"], ['a', 'b'] or ['a' 'b']."""
        text = self.strip()
        if not text.startswith("["):
            return None
        if _NUMPY_LIST.fullmatch(text):
            text = f"[{', '.join(_NUMPY_ITEM.findall(text))}]"
        for parse in (json.loads, _python_list):
            try:
                found = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(found, list):
                return found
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
    def whole(self) -> dict[str, Any]:
        return {name: str(own) if isinstance(own, Cell) else own for name, own in self._row.items()}

    def is_blank(self, fields: Iterable[str] | None = None) -> bool:
        """Whether these fields, or else all, hold nothing."""
        values = map(_present, self._row.values()) if fields is None else map(self.value, fields)
        return all(own is None or (isinstance(own, str) and not own.strip()) for own in values)

    def value(self, field: str) -> Any:
        """None for null or NaN. A dot reaches inside, as in answers.text."""
        found: Any = self._row
        for part in [field] if _key(self._row, field) is not None else field.split("."):
            key = _key(found, part) if isinstance(found, Mapping) else None
            if key is None:
                raise no_such_field(self.where, field, self._row)
            found = found[key]
        return _present(found)

    def text(self, field: str) -> str:
        """A list's items are joined by commas."""
        value = self.value(field)
        items = value if isinstance(value, list | tuple) else [value]
        return ", ".join(self._spell(item, field) for item in items)

    def input(self, field: str) -> str | list[Message]:
        value = self._perhaps_a_list(field)
        is_chat = isinstance(value, list) and value and isinstance(value[0], Mapping)
        return [dict(message) for message in value] if is_chat else self.text(field)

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

    def _perhaps_a_list(self, field: str) -> Any:
        value = self.value(field)
        found = value.as_list() if isinstance(value, Cell) else None
        return value if found is None else found

    def _spell(self, value: object, field: str) -> str:
        if isinstance(value, float):
            return np.format_float_positional(value, trim="-")  # 0.00001, and not 1e-05
        if isinstance(value, str | numbers.Number | datetime.date):
            return str(value)
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{self.where} has {found} in {field!r}, not text or a number")


def _key(row: Mapping, field: str) -> object:
    """The field's name in the row. Case and spacing may differ, where only one name then fits."""
    if field in row:
        return field
    alike = [name for name in row if same_name(field, name)]
    return alike[0] if len(alike) == 1 else None


def _present(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if is_nan or type(value).__name__ == "NAType" else value


def parts(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of a template's own text, and the field after it."""
    advice = "write {field} for a field, and {{ or }} for a brace"
    try:
        found = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"the template is not valid: {error}; {advice}") from None
    if any(field == "" or form or conversion for _, field, form, conversion in found):
        raise ValueError(f"the template has braces that hold no field's name; {advice}")
    if all(field is None for _, field, _, _ in found):
        raise ValueError(f"the template names no field; {advice}")
    return [(text, field) for text, field, _, _ in found]
