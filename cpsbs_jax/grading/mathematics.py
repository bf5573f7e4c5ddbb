"""Answers that are compared by their value, through math-verify."""

import functools
import importlib.util
import re
import threading

from cpsbs_jax.grading.normal_forms import plain

# Marks that show math-verify where the mathematics is, and words that show there is prose too.
_MARKED = re.compile(r"\$|\\boxed|\\\(|\\\[")
_PROSE = re.compile(r"(?<![\\{A-Za-z])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{3,}")
_SECONDS = 5


class ByValue:
    """`normal` names an answer's value, and `same` says whether two such names are equal."""

    def __init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise ValueError(
                "normalize=math needs math-verify; in a clone of the project, run: "
                "pip install '.[math]'"
            )
        self._values: dict[str, object] = {}
        self.normal = functools.lru_cache(maxsize=4096)(self._normal)

    def _normal(self, text: str) -> str:
        import math_verify

        stands_alone = not _MARKED.search(text) and not _PROSE.search(text)
        marked = f"${text.strip().removesuffix('.')}$" if stands_alone else text
        found = math_verify.parse(marked, fallback_mode="no_fallback", parsing_timeout=_limit())
        if not found:
            return plain(text)
        name = str(found[0])
        name = plain(name) if re.fullmatch(r"-?[\d.]+", name) else name  # no trailing zeros
        self._values[name] = found[0]
        return name

    def same(self, one: str, other: str) -> bool:
        import math_verify

        if not {one, other} <= self._values.keys():
            return False
        values = self._values[one], self._values[other]
        if all(getattr(value, "is_Number", False) for value in values):
            # The library rounds to six places, which would make all small numbers equal.
            a, b = (float(value) for value in values)  # type: ignore[arg-type]
            if abs(a - b) > 1e-5 * max(abs(a), abs(b)):
                return False
        return math_verify.verify(*values, timeout_seconds=_limit())


def _limit() -> int | None:
    """The library times itself by a signal, which only the main thread can do."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
