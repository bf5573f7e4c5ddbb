"""A regex or a list of choices as an automaton over bytes, which outlines-core builds."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpsbs_jax.targets.constraints.python_syntax import literal, translated
from cpsbs_jax.text.lines import check_segment

MAX_STATES = 30_000
_MOST_SECONDS = 8
TOO_LARGE = "the constraint's automaton is too large"
UNSATISFIABLE = "no text satisfies the constraint"
_SCRIPT = Path(__file__).with_name("compile_pattern.py")


class ByteAutomaton(NamedTuple):
    """State 0 is dead, and state 1 is the start."""

    table: np.ndarray  # [states, 256]
    accepts: np.ndarray  # [states]


def of_regex(pattern: str) -> ByteAutomaton:
    """The texts that `re.fullmatch` accepts."""
    written = checked_regex(pattern)
    return build({"regex": written}, "regex is not valid" if written == pattern else None)


def checked_regex(pattern: str) -> str:
    """The pattern in the library's syntax."""
    check_segment(pattern, "regex")
    try:
        return translated(pattern)
    except (OverflowError, RecursionError):
        raise ValueError(TOO_LARGE) from None
    except re.error as error:
        if re.match(r"bad escape \\[pP]", str(error)):
            return pattern  # a Unicode property, which the library has and Python lacks
        raise ValueError(f"regex is not valid: {error}") from None


def of_choices(choices: Sequence[str], may_begin_with_space: bool) -> ByteAutomaton:
    """A base model writes a space before a word. For any other, a first space is no part of one."""
    if isinstance(choices, str) or not len(choices):
        raise ValueError("choices must be a list with at least one text")

    def pattern(choice: str) -> str:
        if not may_begin_with_space:
            return literal(choice.lstrip(" "))
        return literal(choice) if choice[:1].isspace() else f" ?{literal(choice)}"

    texts = (check_segment(choice, "a choice") for choice in choices)
    return build({"regex": "|".join(map(pattern, texts))})


def build(request: dict[str, str], complaint: str | None = None) -> ByteAutomaton:
    """`request` has a "regex" or a "schema". `complaint` stands for the library's error."""
    limits = f"{TOO_LARGE}: the limits are {MAX_STATES:,} states, and {_MOST_SECONDS} seconds"
    try:
        done = subprocess.run(
            [sys.executable, "-P", str(_SCRIPT)],
            input=json.dumps(request | {"most_states": MAX_STATES}).encode(),
            capture_output=True,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(limits) from None
    if b"ModuleNotFoundError" in done.stderr:
        raise ValueError("a constraint needs outlines-core; run: pip install outlines-core")
    answer = json.loads(done.stdout) if done.returncode == 0 else None
    if answer is None or "too_large" in answer:
        raise ValueError(limits)
    if "incompatible with the regex" in answer.get("error", ""):
        raise ValueError(f"{UNSATISFIABLE}, or one of its branches")
    if "error" in answer:
        raise ValueError(complaint or f"the constraint is not valid: {answer['error']}")
    state, byte, after = np.reshape(np.array(answer["edges"], int), (-1, 3)).T
    table = np.zeros((answer["states"] + 1, 256), np.int32)
    table[state + 1, byte] = after + 1
    return ByteAutomaton(table, np.isin(np.arange(len(table)) - 1, answer["final"]))
