"""An output's answer, and the metrics that compare it with gold answers."""

import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Iterable

import regex

from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.common.printing import prints_to_stderr
from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.mathematics.final_answer import final_answer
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
        self._is_math = normalize == "math"
        self._is_by_value = self._is_math and same is None
        self._same = None if same is None else _users(same)
        self._normalize: Callable[..., object]
        if self._is_math:
            if importlib.util.find_spec("mpmath") is None:
                raise ValueError(
                    "normalize=math needs mpmath; in a clone of the project, run: "
                    "pip install '.[math]'"
                )
            from cpsbs_jax.grading.mathematics import by_value

            self._normalize, self._same = by_value.normal, self._same or by_value.same
        elif isinstance(normalize, str) and normalize in NORMAL_FORMS:
            self._normalize = NORMAL_FORMS[normalize]
        else:
            self._normalize = _users(normalize)

    def answer(self, text: str, example: Example) -> str | None:
        """In its normal form. None if a thought or a box never ends, or `extract` finds nothing."""
        said = example.after_thought(text)
        if said is None:
            return None
        if example.choices and said.strip() in example.choices.labels:
            return said.strip()
        extracted = self._extracted(said) if self._pattern and said.strip() else said
        if extracted is None or (self._pattern and not said.strip()):
            return None
        final = self._final(extracted)
        if final is None:
            return None
        answer = self._normal(final)
        if example.choices:
            # The normal form of mathematics shows the letter in \text{B}.
            for form in (extracted, final, answer) if self._is_math else (final,):
                if label := example.choices.label_of(form, self._normal):
                    return label
        return answer

    def golds(self, example: Example) -> list[str]:
        """The gold answers in their normal form. A worked solution gives up its answer."""
        if example.choices:
            return example.golds

        def of_gold(gold: str) -> str:
            # A pattern that is meant for outputs might take the sign off a bare number.
            extracted = None if _BARE_NUMBER.fullmatch(gold) else self._extracted(gold)
            gold = gold if extracted is None else extracted
            return self._normal(self._final(gold) or gold)

        return list(map(of_gold, example.golds))

    def same(self, one: str, other: str) -> bool:
        if one == other or self._same is None:
            return one == other
        return bool(_called("same_answer", self._same, one, other))

    def grouped(self, answers: Iterable[str]) -> dict[str, str]:
        """For each answer, the first that means the same."""
        if self._same is None:
            return {answer: answer for answer in answers}
        groups: list[list[str]] = []
        for answer in answers:
            for group in groups:
                # 5 is both 5 km and 5 m, which must not meet in its group.
                members = group if self._is_by_value else group[:1]
                if all(self.same(member, answer) for member in members):
                    group.append(answer)
                    break
            else:
                groups.append([answer])
        return {answer: group[0] for group in groups for answer in group}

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
        if self._is_by_value and choices and answer in choices.labels:
            return float(answer == gold)  # 50 and 50% may both be options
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

    def _final(self, text: str) -> str | None:
        return final_answer(text) if self._is_math else text

    def _normal(self, text: str) -> str:
        normal = _called("normalize", self._normalize, composed(text))
        if not isinstance(normal, str):
            raise ValueError(f"normalize must give a string; it gave a {type(normal).__name__}")
        return normal


def _users(function: str | Callable[..., object]) -> Callable[..., object]:
    """A user's function, or the one named module:function, kept from printing among the records."""
    loaded = import_function(function) if isinstance(function, str) else function
    return prints_to_stderr()(loaded)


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
    given, wanted = Counter(words(answer)), Counter(words(gold))
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)
