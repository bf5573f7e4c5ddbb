"""The `cpsbs` command.

Each subcommand is a module of this folder. It has a docstring, an `EXAMPLE`, the groups of its
`FLAGS`, the names of the `COMMON` ones, and `run`, which takes an instance of each group. It
may return an exit status.
"""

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


def dispatch(arguments: Sequence[str]) -> int | None:
    """Runs a command, and gives its exit status if it has one."""
    from cpsbs_jax.cli import flags, help

    name, *rest = arguments or ["--help"]
    if name == "help" or help.is_wanted(arguments):
        asked = [command for command in arguments[:2] if command in COMMANDS]
        print(_help_on(asked[0]) if asked else _overview())
        return None
    if name not in COMMANDS:
        raise ValueError(f"expected a command first, one of {', '.join(COMMANDS)}; got {name!r}")
    command = _module(name)
    return command.run(*flags.parse(command.FLAGS, rest))


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"cpsbs_jax.cli.{name}")


def _overview() -> str:
    commands = "\n".join(f"  {f'cpsbs {name}:':16}{_module(name).__doc__}" for name in COMMANDS)
    usage = "usage: cpsbs COMMAND [--flag=value ...] [--flagfile=FILE]"
    return f"{usage}\n\n{commands}\n\n`cpsbs COMMAND --help` has an example, and every flag."


def _help_on(name: str) -> str:
    from cpsbs_jax.cli import help

    command = _module(name)
    flags = help.describe(command.FLAGS, command.COMMON)
    return f"cpsbs {name}: {command.__doc__}\n\nExample:\n  {command.EXAMPLE}\n\n{flags}"
