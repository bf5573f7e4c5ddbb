"""From a tidied answer to its value. Either all of the text is read, or none of it."""

import operator
import re
from collections.abc import Callable
from fractions import Fraction

from cpsbs_jax.grading.mathematics import values
from cpsbs_jax.grading.mathematics.notation import FUNCTIONS, SCALES, scale, unit_name
from cpsbs_jax.grading.mathematics.values import (
    MP,
    Expression,
    Group,
    Labelled,
    Relation,
    Unreadable,
    Value,
    apply,
    constant,
)

_NUMBER = r"(\d+\.?\d*|\.\d+)(?:[eE]([-+]?\d+))?"
_TIME = r"(\d\d?):(\d\d)(?::(\d\d))?(?!\d)"
# These look like arithmetic, and are not: 3-5 is not 10-12.
_DATE_OR_RANGE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}|^\d+-\d+(?:$| [A-Za-z]{2})")
_FUNCTION = "|".join(sorted(FUNCTIONS, key=len, reverse=True))
_SEPARATOR = r"(?:, ?)?(?:and|or)\b|[,;]"
_UNIT_WORD = r"(?!(?:and|or|not)\b)(?:[A-Za-z]+|[%°])(?: ?\^\{?-?\d\}?)?"
_UNIT = re.compile(rf" ?({_UNIT_WORD}(?:[ /]*+{_UNIT_WORD})*+) ?(?=$|[)=≈]|\\\}}|{_SEPARATOR})")
_FACTOR = re.compile(r" ?(?!(?:and|or)\b)(?:[A-Za-zα-ω(√{]|\\frac|\\binom)")
_CONSTANTS = {"π": +MP.pi, "e": +MP.e, "i": MP.j, "∞": MP.inf}
_MIRRORED = {">": "<", "≥": "≤"}
_MOST_VARIABLES_IN_A_ROW = 3


def parse(text: str) -> Value | None:
    """None if any part of it cannot be read."""
    is_only_words = re.fullmatch(r"[A-Za-z ,()]*", text) and re.search("[A-Za-z]{2}", text)
    if is_only_words or _DATE_OR_RANGE.search(text):
        return None
    try:
        if "±" not in text:
            return _Parser(text).whole()
        if text.count("±") > 1:
            return None
        plus, minus = (_members(_Parser(text.replace("±", sign)).whole()) for sign in "+-")
        return Group("set", (*plus, *(item for item in minus if item not in plus)))
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _members(value: Value) -> tuple[Value, ...]:
    return value.items if isinstance(value, Group) and value.kind == "set" else (value,)


class _Parser:
    """Recursive descent: each method reads one kind of phrase, from the widest to the narrowest."""

    def __init__(self, text: str):
        self._text, self._at = text, 0

    def whole(self) -> Value:
        items = self._list()
        self._expect("$")
        return _as_set(items)

    def _take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(f" *(?:{pattern})").match(self._text, self._at)
        if match:
            self._at = match.end()
        return match

    def _expect(self, pattern: str) -> re.Match[str]:
        match = self._take(pattern)
        if match is None:
            raise Unreadable
        return match

    def _several(self, read: Callable[[], Value], separator: str) -> tuple[Value, ...]:
        items = [read()]
        while self._take(separator):
            items.append(read())
        return tuple(items)

    def _list(self) -> tuple[Value, ...]:
        return self._several(self._statement, _SEPARATOR)

    def _statement(self) -> Value:
        sides, signs = [self._union()], ""
        while sign := self._take("([=≈∈≠<>≤≥])"):
            signs += sign[1]
            sides.append(self._union())
        if not signs:
            return sides[0]
        return _equation(sides) if set(signs) <= set("=≈∈") else _inequality(sides, signs)

    def _union(self) -> Value:
        parts = self._several(self._quantity, "∪")
        return parts[0] if len(parts) == 1 else Group("∪", parts)

    def _quantity(self) -> Value:
        value: Value
        if time := self._take(_TIME):
            value = Group("time", tuple(constant(int(part)) for part in time.groups("0")))
        else:
            value = self._sum()
            if self._take(":"):
                value = apply(operator.truediv, value, self._sum())
        unit = self._unit_ahead()
        if unit is None:
            return value
        if isinstance(value, Expression) and not value.is_constant:
            raise Unreadable
        self._expect(_UNIT.pattern)
        return Labelled(value, unit=unit)

    def _unit_ahead(self) -> str | None:
        """The name of the unit that ends this item. Letters could also be variables, as in 2ab."""
        match = _UNIT.match(self._text, self._at)
        if match is None:
            return None
        first, *rest = re.findall(r"[A-Za-z]+|[%°/]|\^|-?\d", match[1])
        is_apart = match[0].startswith(" ")
        if first in FUNCTIONS or scale(first):
            return None
        if len(first) == 1 and first.isalpha():
            is_unit = is_apart and self._text[self._at - 1].isdigit() and bool(unit_name(first))
        else:
            is_unit = bool(unit_name(first)) or (is_apart and len(first) > 2)
        if not is_unit:
            return None
        words = " ".join(unit_name(word) or word.lower() for word in (first, *rest))
        return re.sub(" per | / ", "/", words).replace(" ^ ", "^")

    def _sum(self) -> Value:
        total = self._product()
        while sign := self._take("([-+])"):
            term = self._product()
            is_added = sign[1] == "+"
            total = apply(values.add, total, term) if is_added else values.difference(total, term)
        return total

    def _product(self) -> Value:
        product = self._signed(self._juxtaposed)
        while sign := self._take("([*×/])"):
            operation = operator.truediv if sign[1] == "/" else operator.mul
            # 1/2x is half of x.
            product = self._juxtaposed(apply(operation, product, self._signed(self._power)))
        return product

    def _signed(self, read: Callable[[], Value]) -> Value:
        if self._take("-"):
            return apply(operator.neg, self._signed(read))
        self._take(r"\+")
        return read()

    def _juxtaposed(self, first: Value | None = None, stop_at: str | None = None) -> Value:
        product = first or self._power()
        while _FACTOR.match(self._text, self._at) and not self._unit_ahead():
            if stop_at and re.match(f" ?(?:{stop_at})", self._text[self._at :]):
                break
            product = apply(operator.mul, product, self._power())
        return product

    def _power(self) -> Value:
        base = self._atom()
        if self._take("!(?!!)"):
            base = apply(values.factorial, base)
        if self._take(r"\^"):
            return apply(values.power, base, self._signed(self._power))
        return base

    def _atom(self) -> Value:
        if number := self._take(_NUMBER):
            return _number(number[1], number[2])
        if self._take(r"\{"):
            inner = self._list()
            self._expect(r"\}")
            return _as_set(inner)
        if self._take(r"\\\{"):
            members = () if self._text.startswith(r"\}", self._at) else self._list()
            self._expect(r"\\\}")
            return _as_set(members)
        if opening := self._take(r"([(\[])"):
            items = self._list()
            brackets = opening[1] + self._expect(r"([)\]])")[1]
            is_grouping = len(items) == 1 and brackets in ("()", "[]")
            return items[0] if is_grouping else Group(brackets, items)
        if self._take(r"\|"):
            inside = self._sum()
            self._expect(r"\|")
            return apply(abs, inside)
        return self._command() or self._name()

    def _command(self) -> Value | None:
        if self._take(r"\\frac"):
            return apply(operator.truediv, self._atom(), self._atom())
        if self._take(r"\\binom"):
            return apply(values.binomial, self._atom(), self._atom())
        if root := self._take(r"√(?:\[(\d+)\])?"):
            return apply(values.power, self._atom(), constant(Fraction(1, int(root[1] or 2))))
        if self._take(r"\\begin\{[pb]matrix\}"):
            rows = self._several(self._matrix_row, r"\\\\(?! ?\\end)")
            self._expect(r"(?:\\\\ ?)?\\end\{[pb]matrix\}")
            return Group("()", rows)  # so a column is a tuple
        if function := self._take(f"({_FUNCTION})"):
            return self._call(function[1])
        return None

    def _matrix_row(self) -> Value:
        cells = self._several(self._sum, "&")
        return cells[0] if len(cells) == 1 else Group("matrix", cells)

    def _call(self, name: str) -> Value:
        base = self._atom() if name == "log" and self._take("_") else None
        exponent = self._atom() if self._take(r"\^(?!\{?-)") else constant(1)
        is_bracketed = self._take(r"(?=[({])")
        argument = self._atom() if is_bracketed else self._juxtaposed(stop_at=_FUNCTION)
        if self._take("°"):
            argument = Labelled(argument, unit="degrees")
        if isinstance(argument, Labelled) and argument.unit == "degrees":
            argument = apply(operator.mul, argument.value, constant(MP.pi / 180))
        function = values.named_function(name)
        result = apply(function, argument)
        if base:
            result = apply(operator.truediv, result, apply(function, base))
        return apply(values.power, result, exponent)

    def _name(self) -> Value:
        if word := self._take(rf"(?i:({'|'.join(SCALES)})s?)\b"):
            return constant(SCALES[word[1].lower()])
        if self._take(f"[A-Za-z]{{{_MOST_VARIABLES_IN_A_ROW + 1}}}"):
            raise Unreadable
        name = self._expect(r"([A-Za-zα-ω∞])(?:_(\w|\{\w+\}))?")
        if name[1] in _CONSTANTS and not name[2]:
            return constant(_CONSTANTS[name[1]])
        return values.variable(name[1] + (name[2] or "").strip("{}"))


def _number(digits: str, exponent: str | None) -> Expression:
    value = Fraction(digits)
    number = Expression((value,), is_rounded=value.denominator != 1)
    if exponent is None:
        return number
    return apply(operator.mul, number, apply(values.power, constant(10), constant(int(exponent))))


def _as_set(items: tuple[Value, ...]) -> Value:
    return items[0] if len(items) == 1 else Group("set", items)


def _variable(value: Value) -> str | None:
    return value.variable if isinstance(value, Expression) else None


def _equation(sides: list[Value]) -> Value:
    """x = 2 + 3 = 5 gives 5 a name, and 2 + 3 = 5 is only the working that leads to 5."""
    first, last = sides[0], sides[-1]
    if name := _variable(first):
        return Labelled(last, name=name)
    if isinstance(first, Group) and all(map(_variable, first.items)):
        return last
    if all(side.is_constant for side in sides if isinstance(side, Expression)):
        return last
    if len(sides) > 2:
        raise Unreadable
    return Relation("=", values.difference(first, last))


def _inequality(sides: list[Value], signs: str) -> Value:
    """Bounds on one variable are its interval."""
    if set(signs) <= _MIRRORED.keys():
        sides, signs = sides[::-1], "".join(_MIRRORED[sign] for sign in signs[::-1])
    is_constant = [isinstance(side, Expression) and side.is_constant for side in sides]
    if signs in "<≤" and is_constant == [False, True] and _variable(sides[0]):
        sides, signs = [constant(-MP.inf), *sides], "<" + signs
    elif signs in "<≤" and is_constant == [True, False] and _variable(sides[1]):
        sides, signs = [*sides, constant(MP.inf)], signs + "<"
    if signs in ("<", "≤", "≠"):
        return Relation(signs, values.difference(*sides))
    if not re.fullmatch("[<≤]{2}", signs) or not _variable(sides[1]):
        raise Unreadable
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Labelled(Group(brackets, (sides[0], sides[2])), name=_variable(sides[1]))
