"""What an answer can be worth, with arithmetic whose cost is bounded, and when two are equal."""

import dataclasses
import math
import operator
import random
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

import mpmath

# A separate context leaves the caller's precision alone.
MP = mpmath.MPContext()
MP.dps = 100
_NOISE = Fraction(1, 10**80)  # of irrational numbers at that precision
_DECIMAL_TOLERANCE = Fraction(1, 10**6)
_MOST_BITS = 12_000
_MOST_FACTORIAL = 1000
_SIGNS_AT_POINTS = (1, 1, -1)  # of a variable: |x| is not x

Scalar: TypeAlias = Fraction | mpmath.mpf | mpmath.mpc


class Unreadable(ValueError):
    """The text is no mathematics that we know, or its value is too large to work out."""


@dataclasses.dataclass(frozen=True)
class Expression:
    """A number, or the values of a formula at a few fixed settings of its variables."""

    points: tuple[Scalar, ...]
    is_rounded: bool = False  # whether it holds a decimal
    variable: str | None = None  # if it is only that

    @property
    def is_constant(self) -> bool:
        return len(self.points) == 1

    @property
    def at_every_point(self) -> tuple[Scalar, ...]:
        return self.points * len(_SIGNS_AT_POINTS) if self.is_constant else self.points


@dataclasses.dataclass(frozen=True)
class Group:
    kind: str  # "set", "∪", "matrix", "time", or the brackets of a tuple or an interval
    items: tuple["Value", ...]


@dataclasses.dataclass(frozen=True)
class Relation:
    sign: str  # =, ≠, < or ≤, between the difference and 0
    difference: Expression


@dataclasses.dataclass(frozen=True)
class Labelled:
    """A value with a unit, as in 5 km, or with a name, as in x = 5. Either may be left out."""

    value: "Value"
    unit: str | None = None
    name: str | None = None


Value: TypeAlias = Expression | Group | Relation | Labelled


def constant(number: int | Scalar) -> Expression:
    return Expression((Fraction(number) if isinstance(number, int) else number,))


def variable(name: str) -> Expression:
    rng, scale = random.Random(name), 10**9
    points = (sign * Fraction(rng.randrange(scale, 3 * scale), scale) for sign in _SIGNS_AT_POINTS)
    return Expression(tuple(points), variable=name)


def apply(function: Callable[..., Scalar], *operands: Value) -> Expression:
    expressions = [operand for operand in operands if isinstance(operand, Expression)]
    if len(expressions) < len(operands):
        raise Unreadable
    is_constant = all(each.is_constant for each in expressions)
    columns = (each.points if is_constant else each.at_every_point for each in expressions)
    points = (_bounded(function(*_alike(*row))) for row in zip(*columns, strict=True))
    return Expression(tuple(points), any(each.is_rounded for each in expressions))


def _alike(*numbers: Scalar) -> tuple[Scalar, ...]:
    is_exact = all(isinstance(number, Fraction) for number in numbers)
    return numbers if is_exact else tuple(map(MP.convert, numbers))


def _bits(number: Scalar) -> int:
    if isinstance(number, Fraction):
        return max(number.numerator.bit_length(), number.denominator.bit_length())
    return abs(MP.mag(number)) if MP.isnormal(number) else 0


def _bounded(number: Scalar) -> Scalar:
    if _bits(number) > _MOST_BITS or number != number:
        raise Unreadable
    return number


def add(a: Scalar, b: Scalar) -> Scalar:
    return a + b if isinstance(a, Fraction) else _without_noise(a + b, a)


def _without_noise(result: Scalar, operand: Scalar) -> Scalar:
    """sin(π) and √2·√2 − 2 are 0, and no ratio would show it."""
    is_noise = MP.isfinite(operand) and abs(result) < abs(operand) * MP.convert(_NOISE)
    return Fraction(0) if is_noise else result


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if abs(exponent) * max(_bits(base) - 1, 1) > _MOST_BITS:
        raise Unreadable
    if isinstance(exponent, Fraction):
        if exponent.denominator == 1:
            return base**exponent.numerator
        if base < 0 and exponent.denominator % 2:  # an odd root is real
            return (-1) ** (exponent.numerator % 2) * MP.power(-base, exponent)
    return MP.power(base, exponent)


def factorial(number: Scalar) -> Scalar:
    if abs(number) > _MOST_FACTORIAL:
        raise Unreadable
    if isinstance(number, Fraction) and number.denominator == 1:
        return Fraction(math.factorial(number.numerator))
    return MP.factorial(number)


def binomial(n: Scalar, k: Scalar) -> Scalar:
    if isinstance(k, Fraction) and k.denominator == 1 and 0 <= k * _bits(n) <= _MOST_BITS:
        return math.prod((n - i for i in range(int(k))), start=1 / factorial(k))
    top, left, right = _alike(factorial(n), factorial(k), factorial(n - k))
    return top / (left * right)


def named_function(name: str) -> Callable[[Scalar], Scalar]:
    function = getattr(MP, name.replace("arc", "a"))

    def call(argument: Scalar) -> Scalar:
        if name in ("ln", "log"):
            return function(argument)
        if abs(argument) > _MOST_BITS:
            raise Unreadable
        result = function(argument)
        return result if name == "exp" else _without_noise(result, MP.convert(argument))

    return call


def difference(left: Value, right: Value) -> Expression:
    return apply(add, left, apply(operator.neg, right))


def equal(a: Value, b: Value) -> bool:
    if isinstance(a, Labelled) or isinstance(b, Labelled):
        return _equal_labelled(a, b) if isinstance(a, Labelled) else equal(b, a)
    if isinstance(a, Expression) and isinstance(b, Expression):
        tolerance = _DECIMAL_TOLERANCE if a.is_rounded or b.is_rounded else Fraction(0)
        pairs = zip(a.at_every_point, b.at_every_point, strict=True)
        return all(_is_close(x, y, tolerance) for x, y in pairs)
    if isinstance(a, Relation) and isinstance(b, Relation):
        return a.sign == b.sign and _is_multiple(a, b)
    if isinstance(a, Group) and isinstance(b, Group):
        if a.kind != b.kind or len(a.items) != len(b.items):
            return False
        return _pair_off(a, b) if a.kind in ("set", "∪") else all(map(equal, a.items, b.items))
    return False


def _equal_labelled(a: Labelled, b: Value) -> bool:
    if isinstance(b, Labelled) and (a.unit is None) == (b.unit is None):
        return (a.unit, a.name) == (b.unit, b.name) and equal(a.value, b.value)
    if isinstance(b, Labelled) and b.name:  # the name is the outer label
        return equal(a, b.value)
    if a.name and isinstance(b, Relation) and isinstance(a.value, Expression):
        return equal(Relation("=", difference(variable(a.name), a.value)), b)
    if a.unit == "%" and isinstance(a.value, Expression):
        return equal(a.value, b) or equal(apply(operator.truediv, a.value, constant(100)), b)
    return equal(a.value, b)


def _is_close(a: Scalar, b: Scalar, tolerance: Fraction) -> bool:
    a, b = _alike(a, b)
    if isinstance(a, Fraction):
        return a == b or (tolerance > 0 and abs(a - b) <= tolerance * max(abs(a), abs(b)))
    if MP.isinf(a) or MP.isinf(b):
        return a == b
    return abs(a - b) <= MP.convert(max(tolerance, _NOISE)) * max(abs(a), abs(b))


def _is_multiple(a: Relation, b: Relation) -> bool:
    """Whether one is the other times a number, which for an inequality must be positive."""
    if 0 in b.difference.points:
        return False
    ratio = apply(operator.truediv, a.difference, b.difference)
    factor = ratio.points[0]
    is_allowed = factor != 0 if a.sign in "=≠" else factor.real > 0
    return is_allowed and equal(ratio, constant(factor))


def _pair_off(a: Group, b: Group) -> bool:
    unpaired = list(b.items)
    for item in a.items:
        place = next((i for i, other in enumerate(unpaired) if equal(item, other)), None)
        if place is None:
            return False
        del unpaired[place]
    return True
