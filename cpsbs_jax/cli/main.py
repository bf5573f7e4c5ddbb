"""The `cpsbs` command.

Each subcommand is a module of this folder. It has a docstring, an `EXAMPLE`, the groups of its
`FLAGS`, the names of the `COMMON` ones, and `run`, which takes an instance of each group. It
may return an exit status.
"""

import contextlib
import gc
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from cpsbs_jax.cli import process
from cpsbs_jax.common.printing import prints_to_stderr

COMMANDS = (
    "sample",
    "score",
    "estimate",
    "answers",
    "compare",
    "versus",
    "report",
    "mbr",
    "rescore",
    "train",
)


def main() -> None:
    process.set_up()
    if sys.argv[1:2] == ["train"]:
        process.be_repeatable()
    status = process.exit_status(lambda: dispatch(sys.argv[1:]))
    gc.freeze()  # or Python would search all of JAX for garbage on its way out
    sys.exit(status)


def dispatch(arguments: Sequence[str]) -> int | None:
    """Runs a command, and gives its exit status if it has one."""
    from cpsbs_jax.cli import help

    name, *rest = arguments or ["--help"]
    if name == "help" or help.is_wanted(arguments):
        asked = [command for command in arguments[:2] if command in COMMANDS]
        print(_help_on(asked[0]) if asked else _overview())
        return None
    if name not in COMMANDS:
        raise ValueError(f"expected a command first, one of {', '.join(COMMANDS)}; got {name!r}")
    return _run(_module(name), rest)


def _run(command: ModuleType, arguments: Sequence[str]) -> int | None:
    """While standard output has records, whatever a user's code prints goes to standard error."""
    from cpsbs_jax.cli import flags
    from cpsbs_jax.records.paths import STANDARD_OUTPUT

    with prints_to_stderr():  # checking the options can run that code
        groups = flags.parse(command.FLAGS, arguments)
    outputs = [group.values().get(name) for group in groups for name in ("output", "text_output")]
    has_records = any(output in STANDARD_OUTPUT for output in outputs)
    with prints_to_stderr() if has_records else contextlib.nullcontext():
        return command.run(*groups)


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
