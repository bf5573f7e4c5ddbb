"""absl flags from the fields of option classes, so that each option is declared once."""

import csv
import dataclasses
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from absl import flags

from cpsbs_jax.cli import terminal
from cpsbs_jax.common.checked import Checked, listed
from cpsbs_jax.records import paths
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.text.lines import read_lines

_DEFINERS: dict[type, Any] = {
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_multi_string,
    tuple: flags.DEFINE_multi_string,
}


# What a command line can only spell out.
_LINE_FEED = {r"\\n": r"\n", r"\n": "\n"}
_ESCAPES = {
    "template": _LINE_FEED,
    "system": _LINE_FEED,
    "stop": {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"},
}
_FILES_READ = ("input", "references", "targets")


class _Argument(NamedTuple):
    text: str
    files: tuple[str, ...]  # the flag files that led to it, outermost first


def fields_of(groups: Sequence[type[Checked]]) -> list[dataclasses.Field]:
    return [field for group in groups for field in group.fields()]


def parse(groups: Sequence[type[Checked]], arguments: Sequence[str]) -> list[Any]:
    """One instance of each of `groups`, from command-line arguments and any flag files."""
    values = flags.FlagValues()
    for field in fields_of(groups):
        define = _DEFINERS[field.metadata["kind"]]
        default = (
            list(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        )
        define(field.name, default, field.metadata["description"], flag_values=values)
    expanded = list(_with_flag_files(arguments))
    given = _without_overridden(_with_values(iter(expanded), values), values)
    try:
        stray = values(["", *(argument.text for argument in given)])[1:]
    except flags.Error as error:
        raise ValueError(f"{error} (see --help)") from None
    if stray:
        raise ValueError(f"{stray[0]!r} is not a flag; write --name=value (see --help)")
    found: dict[str, Any] = {name: values[name].value for name in values if values[name].present}
    for field in fields_of(groups):
        if field.metadata["kind"] is list and field.name in found:
            found[field.name] = [
                item for each in found[field.name] for item in _items(field.name, each)
            ]
    for name in found.keys() & _ESCAPES.keys():
        found[name] = _unescaped(found[name], _ESCAPES[name])
    # Refused here, before any model loads. A folder is a training run's, or an experiment's.
    read = [file for argument in expanded for file in argument.files]
    read += [file for name in _FILES_READ for file in listed(found.get(name))]
    written = [found.get(name) for name in ("output", "text_output")]
    if any(issubclass(group, OutputOptions) for group in groups):
        paths.check_outputs(written, read)
    else:
        paths.check_outputs([name for name in written if name and os.path.isfile(name)], read)
    return [group.of({n: found[n] for n in group.names() if n in found}) for group in groups]


def _items(name: str, text: str) -> list[str]:
    """A list's items, between commas. One in quotes may hold a comma."""
    try:
        items = next(csv.reader([text], strict=True), [])
    except csv.Error as error:
        raise ValueError(f"--{name} is no list with commas between its items: {error}") from None
    # The space with which a choice begins is part of it.
    return [item.rstrip() if name == "choices" else item.strip() for item in items]


def _unescaped(value: str | list[str], escapes: dict[str, str]) -> str | list[str]:
    if isinstance(value, list):
        return [str(_unescaped(each, escapes)) for each in value]
    return re.sub("|".join(map(re.escape, escapes)), lambda match: escapes[match[0]], value)


def _name_of(argument: _Argument, values: flags.FlagValues) -> str | None:
    name = argument.text.lstrip("-").partition("=")[0] if argument.text.startswith("-") else ""
    return next((known for known in (name, name.removeprefix("no")) if known in values), None)


def _with_values(arguments: Iterator[_Argument], values: flags.FlagValues) -> Iterator[_Argument]:
    """Joins `--name value` into one argument."""
    for argument in arguments:
        name = _name_of(argument, values)
        lacks_value = name and not values[name].boolean and "=" not in argument.text
        value = next(arguments, None) if lacks_value else None
        yield argument._replace(text=f"{argument.text}={value.text}") if value else argument


def _without_overridden(
    arguments: Iterable[_Argument], values: flags.FlagValues
) -> list[_Argument]:
    """A flag overrides one in an earlier flag file. Otherwise lists add up, or a loss is named."""
    kept: list[_Argument] = []
    for argument in arguments:
        name = _name_of(argument, values)
        for earlier in [other for other in kept if name and _name_of(other, values) == name]:
            flag, overrides = values[str(name)], earlier.files and earlier.files != argument.files
            if isinstance(flag, flags.MultiFlag) and not overrides:
                continue
            kept.remove(earlier)
            if not overrides and earlier.text != argument.text:
                terminal.warn_at_start(f"{argument.text} replaces {earlier.text}")
        kept.append(argument)
    return kept


def _with_flag_files(arguments: Iterable[str], within: tuple[str, ...] = ()) -> Iterator[_Argument]:
    """absl would read a flag file in the locale's encoding, and keep its byte-order mark."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield _Argument(argument, within)
            continue
        if not equals:
            path = next(remaining, "")
        if not path:
            raise ValueError("--flagfile needs a file")
        if path in within:
            raise ValueError(f"the flag file {path} includes itself")
        lines = map(str.strip, read_lines(path, advice="save it as UTF-8"))
        kept = [line for line in lines if line and not line.startswith(("#", "//"))]
        yield from _with_flag_files(kept, (*within, path))


def describe(fields: Sequence[dataclasses.Field]) -> str:
    """Help text with an entry for each flag."""
    entries = []
    for field in fields:
        default = (
            ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        )
        shown = "" if default is None or default is False or default == "" else f" [{default}]"
        text = field.metadata["description"] + shown
        name = f"  --{field.name}".ljust(23) + " "
        entries.append(textwrap.fill(text, 100, initial_indent=name, subsequent_indent=" " * 24))
    return "\n".join(entries)


def wants_help(arguments: Sequence[str]) -> bool:
    return bool({"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(arguments))
