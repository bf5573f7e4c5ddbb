"""absl flags from the fields of option classes, so that each option is declared once."""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from absl import flags

from cpsbs_jax.pipeline.options import Checked
from cpsbs_jax.text.lines import read_lines

_DEFINERS: dict[type, Any] = {
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_list,
}


def fields_of(groups: Sequence[type[Checked]]) -> list[dataclasses.Field]:
    return [field for group in groups for field in dataclasses.fields(group)]


def parse(groups: Sequence[type[Checked]], arguments: Sequence[str]) -> list[Any]:
    """One instance of each of `groups`, from command-line arguments and any flag files."""
    values = flags.FlagValues()
    for field in fields_of(groups):
        define = _DEFINERS[field.metadata["kind"]]
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        define(field.name, default, field.metadata["description"], flag_values=values)
    try:
        stray = values(["", *_with_flag_files(arguments)])[1:]
    except flags.Error as error:
        raise ValueError(f"{error} (see --help)") from None
    if stray:
        raise ValueError(f"{stray[0]!r} is not a flag; write --name=value (see --help)")
    return [group(**{name: values[name].value for name in group.names()}) for group in groups]


def _with_flag_files(arguments: Iterable[str], within: tuple[str, ...] = ()) -> Iterator[str]:
    """absl would read a flag file in the locale's encoding, and keep its byte-order mark."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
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
