"""absl flags from groups of options, so that a flag and its keyword are declared once."""

import csv
import re
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from cpsbs_jax.cli import terminal
from cpsbs_jax.common.checked import Checked, Option, listed
from cpsbs_jax.common.composed import Composed
from cpsbs_jax.records import paths
from cpsbs_jax.text.lines import read_lines

Groups = Sequence[type[Checked] | type[Composed]]

# absl then keeps every value of a flag that is given several times.
_DEFINERS = {int: flags.DEFINE_multi_integer, float: flags.DEFINE_multi_float}
# What a command line can only spell out.
_LINE_FEED = {r"\\n": r"\n", r"\n": "\n"}
_ESCAPES = {
    "template": _LINE_FEED,
    "system": _LINE_FEED,
    "thought_end": _LINE_FEED,
    "stop": {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"},
}
_FILES_READ = ("input", "references", "targets")


def parse(groups: Groups, arguments: Sequence[str]) -> list[Any]:
    """One instance of each of `groups`, from command-line arguments and any flag files."""
    return built(groups, given_by(groups, arguments))


def built(groups: Groups, given: Mapping[str, object]) -> list[Any]:
    return [kind.of({n: given[n] for n in kind.options() if n in given}) for kind in groups]


def given_by(groups: Groups, arguments: Sequence[str]) -> dict[str, Any]:
    """The value of each flag that is given."""
    options = {name: each for kind in groups for name, each in kind.options().items()}
    files_read: list[str] = []
    given = _with_flag_files(options, arguments, files_read)
    # Refused here, before any model loads. With no `overwrite`, the output is a folder.
    files_read += [file for name in _FILES_READ for file in listed(given.get(name))]
    outputs = [given[name] for name in ("output", "text_output") if name in given]
    if "overwrite" not in options:
        outputs = [name for name in outputs if paths.resolved(name).is_file()]
    paths.check_outputs(outputs, files_read)
    return given


def _with_flag_files(
    options: Mapping[str, Option],
    arguments: Sequence[str],
    files_read: list[str],
    within: tuple[str, ...] = (),
) -> dict[str, Any]:
    """A flag overrides a flag file. absl would read one in the locale's encoding, and not ours."""
    given: dict[str, Any] = {}
    remaining, direct = iter(arguments), []
    for argument in remaining:
        name, equals, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            direct.append(argument)
            continue
        path = path if equals else next(remaining, "")
        if not path:
            raise ValueError("--flagfile needs a file")
        if path in within:
            raise ValueError(f"the flag file {path} includes itself")
        files_read.append(path)
        lines = map(str.strip, read_lines(path, advice="save it as UTF-8"))
        inside = [line for line in lines if line and not line.startswith(("#", "//"))]
        given |= _with_flag_files(options, inside, files_read, (*within, path))
    return given | _parsed(options, direct)


def _parsed(options: Mapping[str, Option], arguments: Sequence[str]) -> dict[str, Any]:
    values = flags.FlagValues()
    for name, option in options.items():
        define: Any = _DEFINERS.get(option.kind, flags.DEFINE_multi_string)
        define = flags.DEFINE_boolean if option.kind is bool else define
        define(name, None, option.description, flag_values=values)
    try:
        stray = values(["", *arguments])[1:]
    except flags.Error as error:
        raise ValueError(f"{error} (see --help)") from None
    if stray:
        raise ValueError(f"{stray[0]!r} is not a flag; write --name=value (see --help)")
    present = (name for name in options if values[name].present)
    return {name: _value(name, options[name].kind, values[name]) for name in present}


def _value(name: str, kind: type, flag: flags.Flag) -> object:
    *earlier, last = every = listed(flag.value)
    if name in _ESCAPES:
        every = [_unescaped(text, _ESCAPES[name]) for text in every]
    if kind is list:
        return [item for text in every for item in _items(name, text)]
    if kind is tuple:
        return every
    for value in dict.fromkeys(value for value in earlier if value != last):
        terminal.warn_at_start(f"--{name}={last} replaces --{name}={value}")
    if kind is bool and flag.present > 1:
        terminal.warn_at_start(f"--{name} is given more than once, and the last counts")
    return every[-1]


def _items(name: str, text: str) -> list[str]:
    """A list's items, between commas. One in quotes may hold a comma."""
    try:
        items = next(csv.reader([text], strict=True), [])
    except csv.Error as error:
        raise ValueError(f"--{name} is no list with commas between its items: {error}") from None
    # The space with which a choice begins is part of it.
    return [item.rstrip() if name == "choices" else item.strip() for item in items]


def _unescaped(text: str, escapes: dict[str, str]) -> str:
    return re.sub("|".join(map(re.escape, escapes)), lambda match: escapes[match[0]], text)
