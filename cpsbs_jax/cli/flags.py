"""absl flags from the fields of option classes, so that each option is declared once."""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from absl import flags

from cpsbs_jax.checked import Checked
from cpsbs_jax.cli import output, terminal
from cpsbs_jax.text.lines import read_lines

_DEFINERS: dict[type, Any] = {
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_list,
    tuple: flags.DEFINE_multi_string,
}


class _Argument(NamedTuple):
    text: str
    files: tuple[str, ...]  # the flag files that led to it, outermost first


def fields_of(groups: Sequence[type[Checked]]) -> list[dataclasses.Field]:
    return [field for group in groups for field in dataclasses.fields(group)]


def parse(groups: Sequence[type[Checked]], arguments: Sequence[str]) -> list[Any]:
    """One instance of each of `groups`, from command-line arguments and any flag files."""
    values = flags.FlagValues()
    for field in fields_of(groups):
        define = _DEFINERS[field.metadata["kind"]]
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        define(field.name, default, field.metadata["description"], flag_values=values)
    expanded = list(_with_flag_files(arguments))
    given = _without_overridden(_with_values(iter(expanded), values), values)
    try:
        stray = values(["", *(argument.text for argument in given)])[1:]
    except flags.Error as error:
        raise ValueError(f"{error} (see --help)") from None
    if stray:
        raise ValueError(f"{stray[0]!r} is not a flag; write --name=value (see --help)")
    flag_files = {file for argument in expanded for file in argument.files}
    for name in {"output", "text_output"} & set(values):
        output.check_not_in_use(values[name].value, flag_files)
    return [
        group.of({name: values[name].value for name in group.names() if values[name].present})
        for group in groups
    ]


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
    """A flag overrides the same one in an earlier flag file. Any other lost value is named."""
    kept: list[_Argument] = []
    for argument in arguments:
        name = _name_of(argument, values)
        for earlier in [other for other in kept if name and _name_of(other, values) == name]:
            flag, overrides = values[str(name)], earlier.files and earlier.files != argument.files
            if isinstance(flag, flags.MultiFlag) and not overrides:
                continue
            kept.remove(earlier)
            if not overrides and earlier.text != argument.text:
                advice = "; put commas between several" * ("list" in flag.flag_type())
                terminal.warn_at_start(f"{argument.text} replaces {earlier.text}{advice}")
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
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        shown = "" if default is None or default is False else f" [{default}]"
        text = field.metadata["description"] + shown
        name = f"  --{field.name}".ljust(23) + " "
        entries.append(textwrap.fill(text, 100, initial_indent=name, subsequent_indent=" " * 24))
    return "\n".join(entries)


def wants_help(arguments: Sequence[str]) -> bool:
    return bool({"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(arguments))
