"""From a line's `Beams` to texts, hypotheses and a metric's values."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from cpsbs_jax.backends.model import Model
from cpsbs_jax.records.kinds import Hypothesis
from cpsbs_jax.targets.stop import before_stop
from cpsbs_jax.text.metrics import as_numbers
from cpsbs_jax.types import Beams


class Outputs:
    """The results [runs, K] of one line, as NumPy arrays."""

    def __init__(self, model: Model, stops: Sequence[str], beams: Beams):
        self._model, self._stops, self.beams = model, stops, beams
        self.valid = np.asarray(beams.valid)

    @functools.cached_property
    def tokens(self) -> list[tuple[int, ...]]:
        """Of each valid slot, run by run."""
        lengths = self.beams.length[self.valid].tolist()
        rows = self.beams.tokens[self.valid]
        return [tuple(row[:length].tolist()) for row, length in zip(rows, lengths, strict=True)]

    @functools.cached_property
    def texts(self) -> list[str]:
        """Of each valid slot, run by run."""
        text = {y: before_stop(self._model.text(y), self._stops) for y in set(self.tokens)}
        return [text[y] for y in self.tokens]

    @functools.cached_property
    def hides_tokens(self) -> np.ndarray:
        """For each run, whether a text lacks a token that was generated before its end."""
        beams = self.beams
        before_end = np.arange(beams.tokens.shape[-1]) < (beams.length - beams.finished)[..., None]
        hidden = list(filter(self._model.tokenizer.hidden, np.unique(beams.tokens).tolist()))
        return (np.isin(beams.tokens, hidden) & before_end).any(axis=(1, 2))

    def hypotheses(self, scored: bool = False) -> list[list[Hypothesis]]:
        """Each run's hypotheses."""
        beams = self.beams
        runs: list[list[Hypothesis]] = [[] for _ in self.valid]
        places = map(tuple, np.argwhere(self.valid).tolist())
        for at, tokens, text in zip(places, self.tokens, self.texts, strict=True):
            hypothesis = Hypothesis(
                text=text,
                tokens=list(tokens),
                log_prob=float(beams.log_prob[at]),
                model_log_prob=float(beams.model_log_prob[at]),
                log_weight=None if beams.log_weight is None else float(beams.log_weight[at]),
                finished=bool(beams.finished[at]),
                score=float(beams.score[at]) if scored else None,
            )
            runs[at[0]].append(hypothesis)
        return runs

    def values(self, function: Callable[[str], object], complaint: str) -> np.ndarray:
        """function(text) [runs, K, ...], zero in empty slots. Each distinct text is scored once."""
        place = {text: i for i, text in enumerate(dict.fromkeys(self.texts))}
        distinct = as_numbers(list(map(function, place)), complaint)
        table = np.zeros(self.valid.shape + distinct.shape[1:])
        table[self.valid] = distinct[[place[text] for text in self.texts]]
        return table
