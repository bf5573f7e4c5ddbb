"""The `cpsbs` command. Each subcommand is a module with a docstring, `FLAGS` and `run`."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from cpsbs_jax.cli import process

COMMANDS = (
    "sample",
    "score",
    "estimate",
    "answers",
    "compare",
    "report",
    "mbr",
    "rescore",
    "train",
)


def main() -> None:
    process.set_up()
    if sys.argv[1:2] == ["train"]:
        process.be_repeatable()
    sys.exit(process.exit_status(lambda: dispatch(sys.argv[1:])))


def dispatch(arguments: Sequence[str]) -> None:
    from cpsbs_jax.cli import flags

    name, *rest = arguments or ["--help"]
    if name == "help" or flags.wants_help(arguments):
        print(_help([command for command in COMMANDS if command in arguments[:2]] or COMMANDS))
    elif name not in COMMANDS:
        raise ValueError(f"expected a command first, one of {', '.join(COMMANDS)}; got {name!r}")
    else:
        command = _module(name)
        command.run(*flags.parse(command.FLAGS, rest))


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"cpsbs_jax.cli.{name}")


def _help(names: Sequence[str]) -> str:
    from cpsbs_jax.cli import flags

    parts = [f"usage: cpsbs {'|'.join(names)} [--flag=value ...] [--flagfile=FILE]"]
    for name in names:
        command = _module(name)
        parts.append(
            f"cpsbs {name}: {command.__doc__}\n{flags.describe(flags.fields_of(command.FLAGS))}"
        )
    return "\n\n".join(parts)
