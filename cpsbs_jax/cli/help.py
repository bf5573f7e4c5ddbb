"""The text of --help."""

import textwrap
from collections.abc import Sequence

from cpsbs_jax.cli.flags import Groups
from cpsbs_jax.common.checked import Option

_WIDTH, _INDENT = 100, 24


def is_wanted(arguments: Sequence[str]) -> bool:
    return bool({"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(arguments))


def describe(groups: Groups, common: Sequence[str] = ()) -> str:
    """The `common` flags first, and then each of the others under its group's title."""
    left = {name: option for kind in groups for name, option in kind.options().items()}
    sections = {"Most runs need only these": [_entry(name, left.pop(name)) for name in common]}
    for title, options in (section for kind in groups for section in kind.sections()):
        entries = [_entry(name, left.pop(name)) for name in options if name in left]
        sections.setdefault(title, []).extend(entries)
    filled = ("\n".join([f"{title}:", *entries]) for title, entries in sections.items() if entries)
    return "\n\n".join(filled)


def _entry(name: str, option: Option) -> str:
    default = option.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    is_off = default is None or default is False or default == ""
    text = option.description if is_off else f"{option.description} [{default}]"
    flag = f"  --{name} ".ljust(_INDENT)
    return textwrap.fill(text, _WIDTH, initial_indent=flag, subsequent_indent=" " * _INDENT)
