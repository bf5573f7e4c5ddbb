"""A JSON schema as an automaton over bytes. What the library would ignore is refused by name."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cpsbs_jax.targets.constraints import patterns
from cpsbs_jax.targets.constraints.patterns import ByteAutomaton
from cpsbs_jax.text.lines import read_text

Schema = dict[str, Any]  # each keyword takes another kind of JSON value

# Keywords that restrict nothing.
_NOTES = {
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "deprecated", "readOnly", "writeOnly"),
}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    **{name: set() for name in ("integer", "number", "boolean", "null")},
}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
# The library's pattern for a date lets 31 February through.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FORMATS = {
    "date": f"{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_NEEDS_ESCAPE = [*range(32), ord('"'), ord("\\")]
_MOST_PARTS = 2000
_BETWEEN_BRANCHES = re.compile(r"(?<![\\\[])\$\|\^(?![^\[]*\])")  # as in ^a$|^b$


def load(schema: str | os.PathLike[str] | Mapping[str, object] | None) -> object:
    """The schema itself, from its file if need be."""
    if not isinstance(schema, str | os.PathLike):
        return schema
    try:
        return json.loads(read_text(os.fspath(schema), advice="save it as UTF-8"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{schema} is not JSON: {error}") from None


def automaton(root: object) -> ByteAutomaton:
    """The texts of one layout: properties in the schema's order, and one space at most."""
    return patterns.build({"schema": json.dumps(checked_schema(root))})


def checked_schema(root: object) -> object:
    """The schema in the forms that the library honours."""
    try:
        return _Rewriting(root).plain(root, "#", ())
    except (TypeError, AttributeError, KeyError, RecursionError) as error:
        raise ValueError(f"json_schema is not a valid schema: {error!r}") from None


class _Rewriting:
    """Rewrites a schema in the few forms that the library is known to honour."""

    def __init__(self, root: Any):
        self._root, self._parts = root, 0

    def plain(self, schema: object, at: str, within: tuple[str, ...]) -> Schema:
        """`at` names the place, and `within` the references that led to it."""
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise ValueError(f"{patterns.TOO_LARGE}: the schema has over {_MOST_PARTS:,} parts")
        if not isinstance(schema, Mapping) or not schema.keys() - _NOTES:
            raise ValueError(f"json_schema must give a type at {at}")
        keywords = {name: value for name, value in schema.items() if name not in _NOTES}
        if "$ref" in keywords:
            _allow(keywords, {"$ref"}, at)
            return self._referred(keywords["$ref"], within)
        if "anyOf" in keywords:
            _allow(keywords, {"anyOf"}, at)
            options = enumerate(keywords["anyOf"])
            return {"anyOf": [self.plain(each, f"{at}/anyOf/{i}", within) for i, each in options]}
        types = keywords.get("type", "object" if "properties" in keywords else [])
        types = [types] if isinstance(types, str) else types
        for name in set(types) - _KEYWORDS.keys():
            raise ValueError(f"json_schema has the unknown type {name!r} at {at}")
        if "enum" in keywords or "const" in keywords:
            return _values(keywords, types, at)
        _allow(keywords, {"type"}.union(*(_KEYWORDS[name] for name in types)), at)
        return {"anyOf": [self._of_type(name, keywords, at, within) for name in types]}

    def _referred(self, reference: str, within: tuple[str, ...]) -> Schema:
        if reference in within or reference == "#":
            raise ValueError(
                f"json_schema refers to itself by $ref {reference}, as no automaton can"
            )
        if not reference.startswith("#/"):
            raise ValueError(f"json_schema has $ref {reference}, which is outside the file")
        referred = self._root
        for name in reference.split("/")[1:]:
            referred = referred[name.replace("~1", "/").replace("~0", "~")]
        return self.plain(referred, reference, (*within, reference))

    def _of_type(self, kind: str, keywords: Schema, at: str, within: tuple[str, ...]) -> Schema:
        plain: Schema = {"type": kind}
        plain |= {name: keywords[name] for name in _KEYWORDS[kind] if name in keywords}
        for low, high in (("minItems", "maxItems"), ("minLength", "maxLength")):
            plain |= {name: _count(plain[name], name, at) for name in (low, high) if name in plain}
            if plain.get(low, 0) > plain.get(high, np.inf):
                raise ValueError(f"{patterns.UNSATISFIABLE}: {low} is above {high} at {at}")
        if kind == "string":
            return _string(plain, at)
        if kind == "array":
            return plain | {"items": self.plain(plain.get("items"), f"{at}/items", within)}
        if kind != "object":
            return plain
        if "properties" not in plain:
            _allow(plain, {"type", "additionalProperties"}, at)
            values = plain.get("additionalProperties")
            return plain | {
                "additionalProperties": self.plain(values, f"{at}/additionalProperties", within)
            }
        properties = plain["properties"]
        for name in set(plain.get("required", ())) - properties.keys():
            raise ValueError(f"json_schema has required {name!r} at {at}, which is no property")
        for name in (name for name in properties if set(name.encode()) & set(_NEEDS_ESCAPE)):
            raise ValueError(f"json_schema has a property {name!r} at {at}, which needs an escape")
        rewritten = {n: self.plain(v, f"{at}/{n}", within) for n, v in properties.items()}
        return {"type": kind, "properties": rewritten, "required": plain.get("required", [])}


def _allow(keywords: Schema, allowed: set[str], at: str) -> None:
    if ignored := sorted(keywords.keys() - allowed):
        raise ValueError(f"json_schema has {', '.join(ignored)} at {at}, which would be ignored")


def _count(value: Any, name: str, at: str) -> int:
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise ValueError(f"json_schema has {name} {value!r} at {at}, which is no count")
    return int(value)


def _values(keywords: Schema, types: list[str], at: str) -> Schema:
    _allow(keywords, {"type", "enum" if "enum" in keywords else "const"}, at)
    kinds = [kind for name in types or _PYTHON_TYPES for kind in _PYTHON_TYPES[name]]
    values = keywords["enum"] if "enum" in keywords else [keywords["const"]]
    if not (kept := [value for value in values if type(value) in kinds]):
        raise ValueError(f"{patterns.UNSATISFIABLE}: no value at {at} has its type")
    return {"enum": kept}


def _string(plain: Schema, at: str) -> Schema:
    if "format" in plain:
        _allow(plain, {"type", "format"}, at)
        if plain["format"] not in _FORMATS:
            raise ValueError(f"json_schema has format {plain['format']} at {at}; give a pattern")
        return {"type": "string", "pattern": f"^(?:{_FORMATS[plain['format']]})$"}
    if "pattern" not in plain:
        return plain
    _allow(plain, {"type", "pattern"}, at)
    pattern = plain["pattern"]
    # The library puts the pattern between quotes as it stands.
    if not (pattern.startswith("^") and pattern.endswith("$")):
        raise ValueError(f"json_schema has a pattern at {at} that lacks ^ and $ at its ends")
    if patterns.of_regex(pattern).table[:, _NEEDS_ESCAPE].any():
        raise ValueError(
            f"json_schema has a pattern at {at} that matches quotes, backslashes or control "
            "characters, which JSON would have to escape"
        )
    branches = _BETWEEN_BRANCHES.sub("|", pattern[1:-1])
    return {"type": "string", "pattern": f"^(?:{branches})$"}
