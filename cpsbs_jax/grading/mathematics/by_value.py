"""The normal form of a mathematical answer, and whether two such forms have one value."""

import functools
import re
import threading
from decimal import Context
from fractions import Fraction

from cpsbs_jax.grading.mathematics.notation import tidied
from cpsbs_jax.grading.mathematics.parser import parse
from cpsbs_jax.grading.mathematics.values import Expression, Labelled, Value, equal
from cpsbs_jax.grading.normal_forms import plain

_LONGEST_FORMULA = 1000  # characters; a longer answer is compared as text
_LONGEST_NUMERAL = 20  # characters; 2^{99} reads better than its digits
_REMEMBERED = 2**14
# mpmath raises its context's precision while it works.
_computing = threading.Lock()


@functools.lru_cache(maxsize=_REMEMBERED)
def normal(answer: str) -> str:
    """A readable text that has the answer's value: its numeral, or else the answer tidied."""
    if len(answer) > _LONGEST_FORMULA:
        return plain(answer)
    text = tidied(answer)
    value = _value(text)
    if value is None or re.fullmatch(r"\(?[A-Za-z]\)?", text):
        return plain(text or answer)
    numeral = _numeral(value)
    return numeral if numeral and len(numeral) <= max(len(text), _LONGEST_NUMERAL) else text


def same(one: str, other: str) -> bool:
    """For two normal forms. Those that are no mathematics may differ only in their spacing."""
    a, b = _value(one), _value(other)
    if a is None or b is None:
        return a is b and _unspaced(one) == _unspaced(other)
    with _computing:
        try:
            return equal(a, b)
        except (ValueError, ArithmeticError, RecursionError):  # too large to work out
            return False


@functools.lru_cache(maxsize=_REMEMBERED)
def _value(text: str) -> Value | None:
    with _computing:
        return parse(text) if len(text) <= _LONGEST_FORMULA else None


@functools.lru_cache(maxsize=_REMEMBERED)
def _unspaced(text: str) -> str:
    return re.sub(r"(?<!\w) | (?!\w)", "", text)


def _numeral(value: Value) -> str | None:
    if isinstance(value, Labelled) and value.unit:
        numeral = _numeral(value.value)
        return numeral and f"{numeral} {value.unit}".replace(" %", "%")
    if not isinstance(value, Expression) or not value.is_constant:
        return None
    (number,) = value.points
    if not isinstance(number, Fraction):
        return None
    if not value.is_rounded:
        return str(number)
    decimal = Context(prec=_LONGEST_NUMERAL).divide(number.numerator, number.denominator)
    # Without its last digits, or as a whole number past a million, it would compare otherwise.
    is_faithful = decimal == number and (number.denominator > 1 or abs(number) < 10**6)
    return f"{decimal:f}" if is_faithful else None
