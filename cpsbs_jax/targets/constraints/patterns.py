"""A regex or a list of choices as an automaton over bytes, which outlines-core builds."""

import contextlib
import json
import re
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
    """The texts that match `pattern` as a whole."""
    check_segment(pattern, "regex")
    complaint = "it has look-around, a back-reference or \\b, or other syntax that no automaton has"
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(OverflowError, RecursionError),
    ):
        try:
            re.compile(pattern)
        except re.error as error:
            # The library's syntax is wider than Python's, and its messages say less.
            complaint = str(error)
            if "unbalanced" in complaint:
                raise ValueError(f"regex is not valid: {complaint}") from None
    return build({"regex": pattern}, f"regex is not valid: {complaint}")


def of_choices(choices: Sequence[str]) -> ByteAutomaton:
    if isinstance(choices, str) or not len(choices):
        raise ValueError("choices must be a list with at least one text")
    texts = [check_segment(choice, "a choice") for choice in choices]
    return build({"regex": "|".join(map(_literal, texts))})


def build(request: dict[str, str], complaint: str | None = None) -> ByteAutomaton:
    """`request` has a "regex" or a "schema". `complaint` stands for the library's own error."""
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


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
