"""An output's answer, and the metrics that compare it with gold answers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import regex

from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.mathematics import ByValue
from cpsbs_jax.grading.normal_forms import NORMAL_FORMS
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.text.scripts import UNSPACED, composed, words

ANSWER_METRICS = ("exact_match", "contains", "f1")
_EXTRACT_SECONDS = 2  # for one text
_BARE_NUMBER = re.compile(r"[-+−$€£.,/\d\s]*")
# A letter or a digit of a script that puts spaces between its words.
_IN_WORD = rf"[^\W{UNSPACED}]"


class AnswerReader:
    def __init__(self, options: GradingOptions | None = None):
        options = options or GradingOptions()
        try:
            self._pattern = None if options.extract is None else regex.compile(options.extract)
        except (regex.error, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"extract is not a regex: {error}") from None
        normalize, same = options.normalize or "plain", options.same_answer
        if normalize == "math":
            by_value = ByValue()
            normalize, same = by_value.normal, same or by_value.same
        elif isinstance(normalize, str):
            normalize = NORMAL_FORMS.get(normalize) or import_function(normalize)
        self._normalize = normalize
        self._same = import_function(same) if isinstance(same, str) else same

    def answer(self, text: str, example: Example) -> str | None:
        """In its normal form. None if a thought never ends, or if `extract` finds nothing."""
        said = example.after_thought(text)
        if said is None:
            return None
        if example.choices and said.strip() in example.choices.labels:
            return said.strip()
        found = self._extracted(said) if self._pattern and said.strip() else said
        if found is None or (self._pattern and not said.strip()):
            return None
        label = example.choices and example.choices.label_of(found, self._normal)
        return label or self._normal(found)

    def golds(self, example: Example) -> list[str]:
        """The gold answers in their normal form. A worked solution gives up its answer."""
        if example.choices:
            return example.golds

        def of_gold(gold: str) -> str:
            # A pattern that is meant for outputs might take the sign off a bare number.
            found = None if _BARE_NUMBER.fullmatch(gold) else self._extracted(gold)
            return self._normal(gold if found is None else found)

        return list(map(of_gold, example.golds))

    def same(self, one: str, other: str) -> bool:
        if one == other or self._same is None:
            return one == other
        return bool(_called("same_answer", self._same, one, other))

    def grouped(self, answers: Iterable[str]) -> dict[str, str]:
        """For each answer, the first that means the same."""
        firsts: list[str] = []
        groups = {}
        for answer in answers:
            alike = (first for first in firsts if self.same(first, answer))
            groups[answer] = next(alike, answer)
            if self._same and groups[answer] == answer:
                firsts.append(answer)
        return groups

    def scores(self, metric: str, texts: list[str], example: Example) -> list[float]:
        """One of ANSWER_METRICS for each text, against the gold answer that suits it best."""
        golds = self.golds(example)

        def score(text: str) -> float:
            if not golds:  # the question has no answer, so the right one is to say nothing
                said = example.after_thought(text)
                return float(said is not None and not said.strip())
            answer = self.answer(text, example)
            if answer is None:
                return 0.0
            return max(self._compare(metric, answer, gold, example) for gold in golds)

        return list(map(score, texts))

    def _compare(self, metric: str, answer: str, gold: str, example: Example) -> float:
        choices = example.choices
        if self.same(gold, answer):
            return 1.0
        if metric == "exact_match" or (choices and answer in choices.labels):
            return 0.0
        gold = self._normal(choices.text_of(gold)) if choices else gold
        return _f1(answer, gold) if metric == "f1" else float(_contains(answer, gold))

    def _extracted(self, text: str) -> str | None:
        """The first group that took part in the last match."""
        if self._pattern is None:
            return None
        try:
            matches = list(self._pattern.finditer(text, timeout=_EXTRACT_SECONDS))
        except TimeoutError:
            raise ValueError(
                f"extract took more than {_EXTRACT_SECONDS} seconds on one text; a repeat inside "
                "a repeat, or (a|aa)+, can take for ever"
            ) from None
        if not matches:
            return None
        return next((g for g in matches[-1].groups() or [matches[-1][0]] if g is not None), None)

    def _normal(self, text: str) -> str:
        found = _called("normalize", self._normalize, composed(text))
        if not isinstance(found, str):
            raise ValueError(f"normalize must give a string; it gave a {type(found).__name__}")
        return found


def _called(name: str, function: Callable[..., object], *texts: str) -> object:
    try:
        return function(*texts)
    except Exception as error:  # it may be the user's code
        raise ValueError(f"{name} raised {error!r} on {texts[0]!r}") from error


def _contains(answer: str, gold: str) -> bool:
    """As whole words and whole numbers, so that 51, −5, 5/8 and 2^5 do not contain 5."""
    before = rf"(?<!{_IN_WORD})" if re.match(_IN_WORD, gold) else ""
    after = rf"(?!{_IN_WORD})" if re.match(_IN_WORD, gold[-1:]) else ""
    if re.match(r"[-.]?\d", gold):
        before += r"(?<![-^√./\d])(?<!\d[,:])"
    if gold[-1:].isdigit():
        after += r"(?![-.,:/^]\d)"
    return bool(gold and re.search(before + re.escape(gold) + after, answer))


def _f1(answer: str, gold: str) -> float:
    own, wanted = Counter(words(answer)), Counter(words(gold))
    return 2 * (own & wanted).total() / max(own.total() + wanted.total(), 1)
