"""The forms in which answers are compared."""

import re
import string
import unicodedata
from collections.abc import Callable

Normalize = Callable[[str], str]

# Other ways to write the same mark: full-width forms, quotes, dashes, and Chinese stops.
_MARKS = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
    | dict.fromkeys("“”„«»「」『』《》", '"')
    | dict.fromkeys("‘’", "'")
    | dict.fromkeys("−–—‐‑", "-")
    | {"。": ".", "、": ",", "।": ".", "؟": "?", "¿": "", "¡": ""}
)
# Quotes, bold type and code marks around a stretch. One mark alone may mean feet, or a power.
# A stretch in single quotes ends where another would begin, or each would be read to the end.
_WRAPPED = re.compile(
    r"""(?<![\w)'])(\*\*|["`]|(')) ?((?:(?(2)(?!(?<![\w)'])'))[^"`*])+?) ?\1(?![\w(])"""
)
# What ends a clause. Before a number it may separate two, and after one ! is a factorial.
_CLOSING = re.compile(r"(?<=[^\s.])[.,;:?](?=$| (?![-+.(]?\d))|(?<=[^\W\d]{2})[!?.…]+(?=$| \D)")
_DOLLARS = re.compile(r"^\$++(?=.+\$$)|(?<=[^$])\$++$|(?<![a-z])\$(?=[-.]?\d)")
_INITIAL = re.compile(r"\b([a-z])\.(?=[a-z]\b)")
_BRACKETED_WORDS = re.compile(r"^\(?([^\W\d]+(?: [^\W\d]+)*)\)$")
_FIRST_ARTICLE = re.compile(r"^(?:the (?=\w)|an? (?=[^\W\d]{2}))")
_DECIMAL = re.compile(r"([-+]?[€£¥]?)([1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.(\d+))?(%?)")


def plain(text: str) -> str:
    """Drops only what no reader counts: case, spacing, quotes, closing marks, a first article.

    Every sign, bracket and symbol inside an answer stays. A number keeps its value, so 1,200.0 is
    1200. An answer that would be left empty, such as "?", stays as it is.
    """
    whole = " ".join(unicodedata.normalize("NFC", text).translate(_MARKS).lower().split())
    text = _CLOSING.sub("", _WRAPPED.sub(r"\3", _CLOSING.sub("", whole)))
    text = _INITIAL.sub(r"\1", _DOLLARS.sub("", text))
    text = _FIRST_ARTICLE.sub("", _BRACKETED_WORDS.sub(r"\1", text))
    return " ".join(map(_by_value, text.split())) or whole


def _by_value(word: str) -> str:
    number = _DECIMAL.fullmatch(word)
    if number is None:
        return word
    sign, whole, decimals, percent = number.groups(default="")
    return sign.removeprefix("+") + _decimal(whole, decimals) + percent


def _decimal(whole: str, decimals: str) -> str:
    return f"{whole.replace(',', '') or 0}.{decimals.rstrip('0')}".rstrip(".")


# A point or a slash between digits is part of a number, as in 3.5kg and 1/2.
_PUNCTUATION = re.compile(rf"(?!(?<=\d)[./]\d)[{re.escape(string.punctuation)}]")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
# A word that is one number, with any marks around it. A comma before three digits groups them.
_NUMBER = re.compile(
    r"[^\w.−-]*([−-]?)[$€£]?([1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:[.,](\d+))?\W*"
)


def squad(text: str) -> str:
    """Lower case, with no ASCII punctuation, articles or extra spaces, as SQuAD's script does.

    A number keeps its value: that script would make 51.0 into 510, and 3.5 into 35.
    """
    return " ".join(" ".join(map(_squad_word, text.lower().split())).split())


def _squad_word(word: str) -> str:
    number = _NUMBER.fullmatch(word)
    if number is None:
        return _ARTICLES.sub(" ", _PUNCTUATION.sub("", word))
    sign, whole, decimals = number.groups(default="")
    return ("-" if sign else "") + _decimal(whole, decimals)


NORMAL_FORMS: dict[str, Normalize] = {
    "plain": plain,
    "squad": squad,
    "lower": lambda text: " ".join(text.casefold().split()),
    "none": str,
}
