"""An output's answer, its normal form, and the metrics that compare it with gold answers."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence

from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.text.scripts import is_unspaced

ANSWER_METRICS = ("exact_match", "contains", "f1")
Normalize = Callable[[str], str]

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
    whole = whole.replace(",", "") or "0"
    return "-" * bool(sign) + f"{whole}.{decimals.rstrip('0')}".rstrip(".")


NORMAL_FORMS: dict[str, Normalize] = {
    "squad": squad,
    "lower": lambda text: " ".join(text.casefold().split()),
    "none": str,
}


class AnswerReader:
    """`extract` is a regex whose first group, at its last match, is the answer."""

    def __init__(self, extract: str | None = None, normalize: str | Normalize | None = None):
        try:
            self._pattern = None if extract is None else re.compile(extract)
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"extract is not a regex: {error}") from None
        normalize = normalize or "squad"
        if isinstance(normalize, str):
            normalize = NORMAL_FORMS.get(normalize) or import_function(normalize)
        self._normalize = normalize

    def normal(self, text: str) -> str:
        try:
            found = self._normalize(text)
        except Exception as error:  # it may be the user's code
            raise ValueError(f"normalize raised {error!r} on {text!r}") from error
        if not isinstance(found, str):
            raise ValueError(f"normalize must give a string; it gave a {type(found).__name__}")
        return found

    def answer(self, text: str) -> str | None:
        """In its normal form; None if `extract` does not match."""
        if self._pattern is None:
            return self.normal(text)
        matches = list(self._pattern.finditer(text))
        found = matches[-1][min(self._pattern.groups, 1)] if matches else None
        return None if found is None else self.normal(found)

    def score(self, metric: str, text: str, references: Sequence[str]) -> float:
        """One of ANSWER_METRICS, against the gold answer that suits it best."""
        answer = self.answer(text)
        compare = {"exact_match": str.__eq__, "contains": _contains, "f1": _f1}[metric]
        golds = () if answer is None else map(self.normal, references)
        return max((float(compare(answer or "", gold)) for gold in golds), default=0.0)


def _contains(answer: str, gold: str) -> bool:
    """As whole words, so that 51, −5 and 5/8 do not contain 5."""
    if not gold or is_unspaced([gold]):
        return bool(gold) and gold in answer
    return (
        re.search(rf"(?<!\w)(?<!\d[./])(?!(?<=-)\d){re.escape(gold)}(?!\w|[./]\d)", answer)
        is not None
    )


def _f1(answer: str, gold: str) -> float:
    own, wanted = Counter(answer.split()), Counter(gold.split())
    words = own.total() + wanted.total()
    return 2 * (own & wanted).total() / words if words else 1.0
