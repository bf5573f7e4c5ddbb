"""Sentence metrics on text: sacrebleu's, a user's, and the paper's diversity."""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from cpsbs_jax.common.plugins import import_function
from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.answers import ANSWER_METRICS, AnswerReader
from cpsbs_jax.grading.of_options import ACC_NORM
from cpsbs_jax.grading.options import GradingOptions, Metric
from cpsbs_jax.grading.users_metric import UsersMetric
from cpsbs_jax.text.scripts import bleu_tokenizer, composed, words

if TYPE_CHECKING:
    from sacrebleu.metrics import BLEU, CHRF

# (texts, their example) -> a number for each text. A user's metric may give vectors instead, or
# anything else, so its values go through `as_numbers`.
BatchMetric = Callable[[list[str], Example], Sequence[float]]
Unit = TypeVar("Unit")

SACREBLEU_METRICS = ("bleu", "chrf")
REFERENCE_METRICS = (*SACREBLEU_METRICS, "wer", *ANSWER_METRICS)
RANGES = dict.fromkeys(SACREBLEU_METRICS, (0.0, 100.0)) | dict.fromkeys(ANSWER_METRICS, (0.0, 1.0))
RANGES[ACC_NORM] = 0.0, 1.0


@functools.cache
def scorer(name: str, tokenize: str = "13a") -> "BLEU | CHRF":
    """sacrebleu's metric with the settings of its `sentence_bleu` or `sentence_chrf`."""
    from sacrebleu.metrics import BLEU, CHRF  # slow to import

    if tokenize not in BLEU.TOKENIZERS:
        raise ValueError(f"tokenize must be one of {', '.join(BLEU.TOKENIZERS)}; got {tokenize!r}")
    try:
        return BLEU(effective_order=True, tokenize=tokenize) if name == "bleu" else CHRF()
    except (RuntimeError, ImportError) as error:
        raise ValueError(f"sacrebleu cannot tokenize with {tokenize}: {error}") from None


def tokenizer_for(examples: Sequence[Example]) -> str:
    """The tokenizer for BLEU that fits a job's references as a whole."""
    return bleu_tokenizer(gold for example in examples for gold in example.golds)


def word_error_rate(text: str, references: Sequence[str]) -> float:
    """jiwer's word error rate on the closest reference, with no case and no punctuation."""
    import jiwer

    return min(jiwer.wer(_spoken(reference), _spoken(text)) for reference in references or [""])


@functools.lru_cache(maxsize=4096)
def _spoken(text: str) -> str:
    kept = (c for c in text.lower() if not unicodedata.category(c).startswith("P") or c == "-")
    return " ".join(words(composed("".join(kept)).replace("-", " ")))


def reference_words(example: Example) -> float:
    """What its word error rate counts for in a pooled one: its references' mean length."""
    return float(np.mean([len(_spoken(gold).split()) for gold in example.golds]))


def gain_sign(metric: str | Metric) -> int:
    """−1 for an error rate, so that a utility and a reward are always better when higher."""
    return -1 if metric == "wer" else 1


def signature(name: str, tokenize: str, references: int) -> str:
    metric = scorer(name, tokenize)
    metric.sentence_score("", [""] * references)  # sacrebleu learns the count by scoring
    return str(metric.get_signature())


def metric_name(metric: str | Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def graded_part(text: str, example: Example) -> str:
    """What a built-in metric sees of an output: the text after any thought."""
    return composed(example.after_thought(text) or "")


def text_metric(
    metric: str | Metric,
    tokenize: str = "13a",
    options: GradingOptions | None = None,
    reader: AnswerReader | None = None,
) -> BatchMetric:
    """The function for a built-in name, for "module:function", or for a user's function."""
    options = options or GradingOptions(tokenize=tokenize)
    if metric == "wer":
        return lambda texts, example: [
            word_error_rate(graded_part(text, example), example.golds) for text in texts
        ]
    if metric in SACREBLEU_METRICS:
        scorer(metric, tokenize)  # a mistake is refused now
        return functools.partial(_sacrebleu, str(metric), tokenize, options.tokenize is None)
    if metric in ANSWER_METRICS:
        return functools.partial((reader or AnswerReader(options)).scores, str(metric))
    function = import_function(metric) if isinstance(metric, str) else metric
    if not callable(function):
        raise ValueError(f"a metric is a name or a function, not a {type(function).__name__}")
    return cast(BatchMetric, UsersMetric(function, metric_name(metric), options))


def _sacrebleu(
    name: str, tokenize: str, may_choose: bool, texts: list[str], example: Example
) -> list[float]:
    if may_choose and tokenize == "13a":  # a line may be in another script than most
        tokenize = tokenizer_for([example])
    metric, golds = scorer(name, tokenize), list(map(composed, example.golds)) or [""]
    return [metric.sentence_score(graded_part(text, example), golds).score for text in texts]


def as_numbers(values: Sequence[object], complaint: str) -> np.ndarray:
    """What a metric returned as float64 [len(values), ...], or else ValueError(complaint)."""
    try:
        numbers = np.array(values)
    except ValueError:
        raise ValueError(complaint) from None
    if any(isinstance(value, str | bytes | dict | None) for value in values):
        raise ValueError(f"{complaint}; it gave a {type(values[0]).__name__}")
    try:
        numbers = numbers.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(complaint) from None
    if not np.isfinite(numbers).all():
        raise ValueError(complaint)
    return numbers


def diversity(texts: Sequence[str]) -> float:
    """D = Σ_{n=1..4} distinct n-grams / all n-grams, over the words of all `texts`."""
    total = 0.0
    for n in range(1, 5):
        grams = [g for text in texts for g in ngrams(tuple(text.split()), n)]
        total += len(set(grams)) / max(len(grams), 1)
    return total


def ngrams(units: Sequence[Unit], n: int) -> list[Sequence[Unit]]:
    return [units[i : i + n] for i in range(len(units) - n + 1)]
