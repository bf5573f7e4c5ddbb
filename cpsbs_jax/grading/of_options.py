"""Metrics of a row's listed options. They depend on the options' probabilities, and on no draw."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.data.example import Example

ACC_NORM = "acc_norm"


class ScoredOption(NamedTuple):
    """One way to write an option."""

    label: str
    log_prob: float


class OptionMetric(abc.ABC):
    @abc.abstractmethod
    def __call__(self, scored: Sequence[ScoredOption], example: Example) -> float:
        """`scored` is in the order of the row's options."""


def scores_texts(examples: Sequence[Example]) -> bool:
    """Whether the model answers with the options' own texts, and not with their letters."""
    return any(example.choices and not example.choices.by_letter for example in examples)


def acc_norm(scored: Sequence[ScoredOption], example: Example) -> float:
    """1 if the option with the highest log p / (its length in characters) is a gold answer."""
    log_probs: dict[str, float] = {}
    for label, log_prob in scored:
        log_probs[label] = np.logaddexp(log_probs.get(label, -np.inf), log_prob)
    best = max(log_probs, key=lambda label: log_probs[label] / len(label))
    return float(best in example.golds)
