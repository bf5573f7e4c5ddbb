"""Sentence metrics on text: sacrebleu's, a user's own, and the paper's diversity."""

import functools
import importlib
import inspect
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

# (text, references) -> a number or a vector. One with a parameter `source` gets that too.
Metric = Callable[..., Any]

REFERENCE_METRICS = ("bleu", "chrf")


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


def signature(name: str, tokenize: str, references: int) -> str:
    metric = scorer(name, tokenize)
    metric.sentence_score("", [""] * references)  # sacrebleu learns the count by scoring
    return str(metric.get_signature())


def metric_name(metric: str | Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def text_metric(
    metric: str | Metric, tokenize: str = "13a"
) -> Callable[[str, list[str], str], Any]:
    """f(text, references, source) for "bleu", "chrf", "module:function" or a function."""
    if metric in REFERENCE_METRICS:
        sacre = scorer(metric, tokenize)
        return lambda text, references, _: sacre.sentence_score(text, references or [""]).score
    function = import_function(metric) if isinstance(metric, str) else metric
    takes_source = "source" in inspect.signature(function).parameters

    def call(text: str, references: list[str], source: str) -> Any:
        try:
            return function(text, references, **({"source": source} if takes_source else {}))
        except Exception as error:
            raise ValueError(
                f"{metric_name(metric)}(text, references) raised {error!r} on {text!r}"
            ) from error

    return call


def import_function(path: str) -> Callable[..., Any]:
    """The function named "module:function"; the module may be in the working directory."""
    module, _, name = path.partition(":")
    if not module or not name:
        raise ValueError(f"{path!r} is neither a known name nor of the form module:function")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot import {path}: {error}") from None


def diversity(texts: Sequence[str]) -> float:
    """D = Σ_{n=1..4} distinct n-grams / all n-grams, over the words of all the texts."""
    total = 0.0
    for n in range(1, 5):
        grams = [g for text in texts for g in ngrams(tuple(text.split()), n)]
        total += len(set(grams)) / max(len(grams), 1)
    return total


def ngrams(units: Sequence[Any], n: int) -> list[Sequence[Any]]:
    return [units[i : i + n] for i in range(len(units) - n + 1)]
