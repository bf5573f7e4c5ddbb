"""Sentence metrics on text: sacrebleu's, a user's own, and the paper's diversity."""

import functools
import inspect
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from cpsbs_jax.plugins import import_function

# (text, references) -> a number or a vector. One with a parameter `source` gets that too.
Metric = Callable[..., Any]

SACREBLEU_METRICS = ("bleu", "chrf")
REFERENCE_METRICS = (*SACREBLEU_METRICS, "wer")
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


@functools.cache
def scorer(name: str, tokenize: str = "13a") -> BLEU | CHRF:
    """sacrebleu's metric with the settings of its own `sentence_bleu` or `sentence_chrf`."""
    if tokenize not in BLEU.TOKENIZERS:
        raise ValueError(f"tokenize must be one of {', '.join(BLEU.TOKENIZERS)}; got {tokenize!r}")
    try:
        return BLEU(effective_order=True, tokenize=tokenize) if name == "bleu" else CHRF()
    except (RuntimeError, ImportError) as error:
        raise ValueError(f"sacrebleu cannot tokenize with {tokenize}: {error}") from None


def is_decomposed(references: Iterable[str]) -> bool:
    """Whether an accent is stored apart from its letter. It looks the same, and matches nothing."""
    return any(len(unicodedata.normalize("NFC", text)) < len(text) for text in references)


def is_unspaced(texts: Iterable[str]) -> bool:
    """Whether a text is largely in a script that does not mark words with spaces."""
    return any(3 * len(_UNSPACED.findall(text)) > len(text) for text in texts)


def splits_at_spaces(metric: str | Metric, tokenize: str) -> bool:
    return metric == "wer" or (metric == "bleu" and tokenize in ("13a", "intl", "none"))


def word_error_rate(text: str, references: Sequence[str]) -> float:
    """jiwer's word error rate on the closest reference, with no case and no punctuation."""
    import jiwer

    return min(jiwer.wer(_spoken(reference), _spoken(text)) for reference in references or [""])


@functools.lru_cache(maxsize=4096)
def _spoken(text: str) -> str:
    kept = (c for c in text.lower() if not unicodedata.category(c).startswith("P") or c == "-")
    return " ".join("".join(kept).replace("-", " ").split())


def gain_sign(metric: str | Metric) -> int:
    """−1 for an error rate, so that a utility and a reward are always better when higher."""
    return -1 if metric == "wer" else 1


def signature(name: str, tokenize: str, references: int) -> str:
    metric = scorer(name, tokenize)
    metric.sentence_score("", [""] * references)  # sacrebleu learns the count by scoring
    return str(metric.get_signature())


def metric_name(metric: str | Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def text_metric(
    metric: str | Metric, tokenize: str = "13a"
) -> Callable[[str, list[str], str], Any]:
    """f(text, references, source) for a built-in name, "module:function" or a function."""
    if metric == "wer":
        return lambda text, references, _: word_error_rate(text, references)
    if metric in SACREBLEU_METRICS:
        sacre = scorer(metric, tokenize)
        return lambda text, references, _: sacre.sentence_score(text, references or [""]).score
    function = import_function(metric) if isinstance(metric, str) else metric
    if not callable(function):
        raise ValueError(f"a metric is a name or a function, not a {type(function).__name__}")
    takes_source = "source" in inspect.signature(function).parameters

    def call(text: str, references: list[str], source: str) -> Any:
        try:
            return function(text, references, **({"source": source} if takes_source else {}))
        except Exception as error:
            raise ValueError(
                f"{metric_name(metric)}(text, references) raised {error!r} on {text!r}"
            ) from error

    return call


def as_numbers(values: Sequence[object], complaint: str) -> np.ndarray:
    """What a metric returned as float64 [len(values), ...], or else ValueError(complaint)."""
    try:
        found = np.array(values)
    except ValueError:
        raise ValueError(complaint) from None
    if any(isinstance(value, str | bytes | dict | None) for value in values):
        raise ValueError(f"{complaint}; it gave a {type(values[0]).__name__}")
    try:
        found = found.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(complaint) from None
    if not np.isfinite(found).all():
        raise ValueError(complaint)
    return found


def diversity(texts: Sequence[str]) -> float:
    """D = Σ_{n=1..4} distinct n-grams / all n-grams, over the words of all `texts`."""
    total = 0.0
    for n in range(1, 5):
        grams = [g for text in texts for g in ngrams(tuple(text.split()), n)]
        total += len(set(grams)) / max(len(grams), 1)
    return total


def ngrams(units: Sequence[Any], n: int) -> list[Sequence[Any]]:
    return [units[i : i + n] for i in range(len(units) - n + 1)]
