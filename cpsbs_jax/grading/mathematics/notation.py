"""The many ways to write mathematics, in LaTeX, Unicode and words, brought to a few."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

FUNCTIONS = (
    *("sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "exp", "ln", "log"),
)
SCALES: dict[str, int | Fraction] = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6},
    **{"crore": 10**7, "billion": 10**9, "trillion": 10**12},
    **{"half": Fraction(1, 2), "halves": Fraction(1, 2), "third": Fraction(1, 3)},
    **{"fourth": Fraction(1, 4), "fifth": Fraction(1, 5), "tenth": Fraction(1, 10)},
}
# Each unit's spellings, of which the first is its name. A plural needs no entry.
_UNITS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "meters meter metre m"),
    *("km kilometer kilometre", "inches inch in", "feet foot ft", "yards yard yd"),
    *("miles mile mi", "mg milligram", "grams gram g", "kg kilogram", "ounces ounce oz"),
    *("pounds pound lb", "tons ton", "ml milliliter millilitre", "liters liter litre l"),
    *("gallons gallon", "ms millisecond", "seconds second s", "minutes minute min"),
    *("hours hour hr h", "days day", "weeks week", "months month", "years year", "mph"),
    *("dollars dollar usd", "cents cent", "euros euro", "yen", "am", "pm", "% percent"),
    *("degrees degree deg °", "radians radian rad"),
)
UNITS = {spelling: unit.split()[0] for unit in _UNITS for spelling in unit.split()}
_CURRENCIES = {r"\$": "dollars", "€": "euros", "£": "pounds", "¥": "yen"}
# Words and commands that stand for a sign.
SIGNS = {
    **{"pi": "π", "sqrt": "√", "infty": "∞", "infinity": "∞", "squared": "^2", "cubed": "^3"},
    **{"plus": "+", "minus": "-", "negative": "-", "percent": "%", "factorial": "!"},
}
_COMMANDS = {
    **SIGNS,
    **{"times": "×", "cdot": "×", "div": "/", "pm": "±", "approx": "≈", "in": "∈", "cup": "∪"},
    **{"le": "≤", "leq": "≤", "leqslant": "≤", "ge": "≥", "geq": "≥", "geqslant": "≥"},
    **{"lt": "<", "gt": ">", "ne": "≠", "neq": "≠", "lvert": "|", "rvert": "|", "degree": "°"},
    **{"dfrac": r"\frac", "tfrac": r"\frac", "dbinom": r"\binom", "langle": "(", "rangle": ")"},
    **{"emptyset": r"\{\}", "varnothing": r"\{\}", "quad": " ", "qquad": " "},
    **{"alpha": "α", "beta": "β", "gamma": "γ", "theta": "θ", "lambda": "λ", "mu": "μ"},
    **{"sigma": "σ", "phi": "φ", "omega": "ω"},
    **dict.fromkeys(["left", "right", "displaystyle", "big", "Big", "bigl", "bigr"], ""),
    **{name: f" {name} " for name in FUNCTIONS},
}
_MARKS = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms
    | {"−": "-", "–": "-", "·": "×", "⋅": "×", "÷": "/", "~": " ", "∅": r"\{\}"}
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_STYLE = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname|boxed)"


def unit_name(word: str) -> str | None:
    word = word.lower()
    return UNITS.get(word) or (UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def scale(word: str) -> int | Fraction | None:
    return SCALES.get(word.lower()) or SCALES.get(word.lower().removesuffix("s"))


def _unstyled(match: re.Match[str]) -> str:
    """After a number, a letter that is set as text is a unit, where else it is a variable."""
    before, text = match[1] or "", match[2].strip()
    unit = unit_name(text) if before.strip() not in ("", "{", "(") else None
    return f"{before} {unit or text} "


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or "0")
    return f"({numerator}/{'9' * len(period)}{'0' * len(fixed)})"


def _vulgar(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKD", match[0]).split("⁄")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _currency_last(match: re.Match[str]) -> str:
    return f"{match[2]} {_CURRENCIES[match[1]]}"


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^([^$]*)(?<!\\)\$(?= ?[-.]?\d[^$]*$)", r"\1\\$"),  # a lone $ opens no formula
    (r"(?<!\\)(?:\$|\\[()\[\]])", " "),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[,;:! ]", " "),
    (r"\^ ?(?:\\circ|\{\\circ\})", "°"),
    (r"\\%", "%"),
    (r"\\mathbb\{R\}", "(-∞,∞)"),
    *[(rf"(\S ?)?{_STYLE} ?\{{([^{{}}]*)\}}", _unstyled)] * 2,  # a style may hold another
    (r"\\([A-Za-z]+)", lambda match: _COMMANDS.get(match[1], match[0])),
    (r"(?<![\\A-Za-z])[A-Za-z]+", lambda match: SIGNS.get(match[0].lower(), match[0])),
    (r"\s+", " "),
    (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
    (r"square root of ", "√"),
    (r"(?<=\d) (?:times|x) (?=\d)", "×"),
    (r"(?<=\d)x(?=10\^)", "×"),
    (r" divided by ", "/"),
    (r" and a half\b", " 1/2"),
    (r"^ ?\*\*|\*\* ?$", ""),
    (r"\*\*", "^"),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda match: f"^{{{match[0].translate(_RAISED)}}}"),
    (r"[¼-¾⅐-⅞]", _vulgar),
    (r"(?<!\d)(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating),
    (r"\\frac ?(\d|\{[^{}]*\}) ?(\d)", r"\\frac\1{\2}"),
    (r"\\frac ?(\d) ?\{", r"\\frac{\1}{"),
    (r"(?<![\d.^_/])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}", r"(\1+\2/\3)"),  # mixed numbers
    (r"(?<![\d.^_/])(\d+) (\d+)/(\d+)", r"(\1+\2/\3)"),
    (
        rf"(\\\$|[€£¥]) ?(-?[\d.,]*\d(?: (?:{'|'.join(SCALES)}))?)(?![\d.,]*\d| ?[-+*×/^=])",
        _currency_last,
    ),
    (r"\\\$|[€£¥]", ""),  # within a sum
    (r"\b(dollars|euros|pounds|yen) \1\b", r"\1"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_THOUSANDS = re.compile(r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?!,?\d)")
_BRACKETED_LIST = re.compile(r"(?:[(\[]|\\\{)[^()\[\]]*,")


def tidied(answer: str) -> str:
    """The same answer, without what only says how to typeset it. It must be a short text."""
    text = answer.translate(_MARKS)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    if not _BRACKETED_LIST.search(text):  # (1,200) is a pair
        text = _THOUSANDS.sub(lambda match: match[0].replace(match[1], ""), text)
    return text.strip().removesuffix(".").strip()
