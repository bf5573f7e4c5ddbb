"""Rewrites a regex of Python's for outlines-core, whose syntax reads some patterns otherwise.

Python's parser does the reading, so a pattern means here what it means to `re.fullmatch`.
"""

import re
import warnings
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

Node = tuple[Any, Any]  # an operation of Python's parser, and its argument

# The insides of a class for \d, \s and \w: in Unicode, and under the flag ASCII.
_CLASSES = {
    "DIGIT": (r"\d", "0-9"),
    "SPACE": (r"\s\x1c-\x1f", r"\x20\t-\r"),
    "WORD": (r"\p{L}\p{N}_", "a-zA-Z0-9_"),
}
_REFUSED = {
    "ASSERT": "look-around",
    "ASSERT_NOT": "look-around",
    "FAILURE": "look-around",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a back-reference",
    "POSSESSIVE_REPEAT": "a possessive repeat, such as {2}+",
    "ATOMIC_GROUP": "an atomic group",
}


def literal(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def translated(pattern: str) -> str:
    """Raises re.error if Python cannot read it, and ValueError if no automaton can do it."""
    with warnings.catch_warnings(action="ignore"):
        parsed = _parser.parse(pattern)
    written = _sequence(parsed, parsed.state.flags, first=True, last=True)
    return f"(?i:{written})" if parsed.state.flags & re.IGNORECASE else written


def _sequence(nodes: Sequence[Node], flags: int, first: bool, last: bool) -> str:
    """`first` and `last` say whether nothing can come before these nodes, or after them."""
    writing = [i for i, (operation, _) in enumerate(nodes) if operation.name != "AT"]
    start, end = min(writing, default=len(nodes)), max(writing, default=-1)
    return "".join(
        _node(node, flags, first and i <= start, last and i >= end) for i, node in enumerate(nodes)
    )


def _node(node: Node, flags: int, first: bool, last: bool) -> str:
    operation, argument = node
    match operation.name:
        case "LITERAL":
            return literal(chr(argument))
        case "NOT_LITERAL":
            return f"[^{literal(chr(argument))}]"
        case "ANY":
            return "(?s:.)" if flags & re.DOTALL else r"[^\n]"
        case "IN":
            return f"[{''.join(_member(member, flags) for member in argument)}]"
        case "BRANCH":
            branches = (_sequence(branch, flags, first, last) for branch in argument[1])
            return f"(?:{'|'.join(branches)})"
        case "SUBPATTERN":
            _, added, removed, inside = argument
            case = "i" if added & re.IGNORECASE else "-i" if removed & re.IGNORECASE else ""
            return f"(?{case}:{_sequence(inside, (flags | added) & ~removed, first, last)})"
        case "MAX_REPEAT" | "MIN_REPEAT":  # a whole match is one whether it is greedy or lazy
            least, most, inside = argument
            written = _sequence(inside, flags, first and most == 1, last and most == 1)
            return f"(?:{written}){{{least},{'' if most == _parser.MAXREPEAT else most}}}"
        case "AT":
            _check_anchor(argument.name, first, last)
            return ""
    raise _refusal(_REFUSED.get(operation.name, operation.name.lower()))


def _check_anchor(name: str, first: bool, last: bool) -> None:
    """A whole match makes ^ at the start and $ at the end needless. Any other is refused."""
    if "BOUNDARY" in name:
        raise _refusal(r"\b or \B")
    marks_start = "BEGINNING" in name
    is_needless = first if marks_start else last
    if not is_needless:
        raise _refusal("an anchor, such as ^ or $, that is not at its start or its end")


def _member(node: Node, flags: int) -> str:
    operation, argument = node
    match operation.name:
        case "NEGATE":
            return "^"
        case "RANGE":
            return "-".join(literal(chr(end)) for end in argument)
        case "CATEGORY":
            inside = _CLASSES[argument.name.rpartition("_")[2]][bool(flags & re.ASCII)]
            return f"[^{inside}]" if "_NOT_" in argument.name else inside
    return literal(chr(argument))


def _refusal(what: str) -> ValueError:
    return ValueError(f"regex has {what}, which a constraint cannot follow")
