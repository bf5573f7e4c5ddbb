"""From a line's `Beams` to texts, and to a metric's values on them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.estimators.intervals.evidence import Evidence
from cpsbs_jax.grading.metrics import as_numbers
from cpsbs_jax.targets.stop import stop_at
from cpsbs_jax.text.thoughts import COMMON_THOUGHT, Thought
from cpsbs_jax.types import Beams, Strategy


class Outputs:
    """The results [runs, K] of one line, as NumPy arrays."""

    def __init__(
        self,
        model: Model,
        options: DecodeOptions,
        beams: Beams,
        strategy: Strategy,
        thought: Thought = COMMON_THOUGHT,
    ):
        self._model, self._stops, self.beams = model, options.stops, beams
        self._thought = thought  # in which the stop strings do not count
        self.valid, self.error_bars = np.asarray(beams.valid), strategy.error_bars
        self.cut_rule = options.cut  # "text", "wrong", or None if the limit was our own

    @property
    def cut(self) -> np.ndarray:
        """The slots whose sequence the length limit cut."""
        return self.valid & ~np.asarray(self.beams.finished, bool)

    @property
    def counts_as_wrong(self) -> np.ndarray:
        return self.cut & (self.cut_rule == "wrong")

    @property
    def in_doubt(self) -> np.ndarray:
        """The slots that our own limit cut, which might have gone on to any value."""
        return self.cut & (self.cut_rule is None)

    @property
    def lost_mass(self) -> np.ndarray:
        """Each run's weight on prefixes after which no token was possible."""
        return np.asarray(self.beams.report.get("lost_mass", np.zeros(len(self.valid))), float)

    @property
    def log_mass(self) -> np.ndarray:
        """log p·φ of each slot. Through a server it can be an upper bound; see `evidence`."""
        return np.asarray(self.beams.log_prob + self.beams.report.get("log_potential", 0), float)

    @functools.cached_property
    def evidence(self) -> Evidence:
        report, identity = self.beams.report, np.zeros(self.valid.shape, np.int64)
        identity[self.valid] = list(map(hash, zip(self.tokens, self.texts, strict=True)))
        log_mass = np.asarray(report.get("least_log_prob", self.log_mass), np.float64)
        ceiling = np.asarray(report["log_ceiling"], float) if "log_ceiling" in report else None
        log_weight = np.asarray(self.beams.log_weight, np.float64)
        by_chance = np.asarray(report["by_chance"]) if "by_chance" in report else None
        rank = np.zeros(self.valid.shape, np.int64)
        in_order = sorted(range(len(self.tokens)), key=self.tokens.__getitem__)
        rank[self.valid] = np.argsort(in_order)
        return Evidence(log_mass, log_weight, identity, ceiling, rank, by_chance)

    @functools.cached_property
    def tokens(self) -> list[tuple[int, ...]]:
        """Of each valid slot, run by run."""
        lengths = self.beams.length[self.valid].tolist()
        rows = self.beams.tokens[self.valid]
        return [tuple(row[:length].tolist()) for row, length in zip(rows, lengths, strict=True)]

    @functools.cached_property
    def texts(self) -> list[str]:
        """Of each valid slot, run by run."""
        whole = {y: self._model.text(y) for y in set(self.tokens)}
        kept = {y: text[: stop_at(text, self._stops, self._thought)] for y, text in whole.items()}
        return [kept[y] for y in self.tokens]

    @functools.cached_property
    def hides_tokens(self) -> np.ndarray:
        """For each run, whether a text lacks a token that was generated before its end."""
        beams = self.beams
        before_end = np.arange(beams.tokens.shape[-1]) < (beams.length - beams.finished)[..., None]
        hidden = list(filter(self._model.tokenizer.hidden, np.unique(beams.tokens).tolist()))
        return np.asarray((np.isin(beams.tokens, hidden) & before_end).any(axis=(1, 2)))

    def values(self, function: Callable[[list[str]], Sequence], complaint: str) -> np.ndarray:
        """Each text's value [runs, K, ...], or 0 if empty. `function` gets the distinct texts."""
        place = {text: i for i, text in enumerate(dict.fromkeys(self.texts))}
        distinct = as_numbers(function(list(place)), complaint)
        table = np.zeros(self.valid.shape + distinct.shape[1:])
        table[self.valid] = distinct[[place[text] for text in self.texts]]
        return table
