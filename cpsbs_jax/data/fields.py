"""What a table's row holds: an input, gold answers, an id."""

import difflib
import math
import numbers
import string
from collections.abc import Mapping
from typing import Any

from cpsbs_jax.data.tables import Cell
from cpsbs_jax.text.chat import Message


class Fields:
    """One row. `where` names it in messages."""

    def __init__(self, row: object, where: str):
        if not isinstance(row, Mapping):
            raise ValueError(f"{where} is a {type(row).__name__}, not a dict of fields")
        self.whole, self._where = row, where

    def value(self, field: str) -> Any:
        """None for null or NaN. A dot reaches inside, as in answers.text."""
        found: Any = self.whole
        for part in [field] if field in self.whole else field.split("."):
            if not isinstance(found, Mapping) or part not in found:
                names = list(map(str, self.whole))
                shown = difflib.get_close_matches(field, names) or names[:12]
                raise ValueError(f"{self._where} has no field {field!r}; it has {', '.join(shown)}")
            found = found[part]
        found = found.tolist() if hasattr(found, "tolist") else found
        missing = type(found).__name__ == "NAType" or (
            isinstance(found, float) and math.isnan(found)
        )
        return None if missing else found

    def text(self, field: str) -> str:
        """A list's items are joined by commas."""
        value = self.value(field)
        items = value if isinstance(value, list | tuple) else [value]
        return ", ".join(self._spell(item, field) for item in items)

    def input(self, field: str) -> str | list[Message]:
        value = self._perhaps_a_list(field)
        is_chat = isinstance(value, list) and value and isinstance(value[0], Mapping)
        return [dict(message) for message in value] if is_chat else self.text(field)

    def filled(self, template: str) -> str:
        return "".join(
            text + (self.text(f) if f is not None else "") for text, f in parts(template)
        )

    def answers(self, field: str) -> list[str]:
        value = self._perhaps_a_list(field)
        items = value if isinstance(value, list | tuple) else [value]
        return [self._spell(item, field) for item in items if item is not None]

    def id(self, field: str) -> str | int:
        value = self.value(field)
        return value if type(value) is int else self._spell(value, field)

    def _perhaps_a_list(self, field: str) -> Any:
        value = self.value(field)
        found = value.as_list() if isinstance(value, Cell) else None
        return value if found is None else found

    def _spell(self, value: object, field: str) -> str:
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        if isinstance(value, str | numbers.Real):
            return str(value)
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise ValueError(f"{self._where} has {found} in {field!r}, not text or a number")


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
