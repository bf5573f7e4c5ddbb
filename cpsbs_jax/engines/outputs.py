"""One example's results, whether an engine has just drawn them or they were saved."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.grading.metrics import as_numbers
from cpsbs_jax.grading.of_options import ScoredOption
from cpsbs_jax.types import Beams, ErrorBars


def tokens_of(beams: Beams) -> list[tuple[int, ...]]:
    """Of each valid slot, run by run."""
    rows, lengths = beams.tokens[beams.valid], beams.length[beams.valid].tolist()
    return [tuple(row[:length].tolist()) for row, length in zip(rows, lengths, strict=True)]


def table_of(valid: np.ndarray, items: Sequence, empty: object) -> np.ndarray:
    """[runs, K, ...], with an item in each `valid` slot, run by run."""
    item_shape = np.shape(items[0]) if len(items) else ()
    table = np.full(valid.shape + item_shape, empty)
    table[valid] = items
    return table


@dataclasses.dataclass(frozen=True)
class Outputs:
    beams: Beams  # [runs, K], in NumPy
    tokens: list[tuple[int, ...]]  # of each valid slot, run by run
    texts: list[str]  # likewise
    hides_tokens: np.ndarray  # [runs]: whether a text lacks a token that came before its end
    error_bars: ErrorBars
    cut_rule: str | None  # "text", "wrong", or None if the limit was our own
    scored_options: Sequence[ScoredOption] = ()  # all of them, if the example lists its options

    @property
    def valid(self) -> np.ndarray:
        return np.asarray(self.beams.valid)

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
    def log_mass(self) -> np.ndarray:
        """log p·φ of each slot. Through a server it can be an upper bound; `runs` has the lower."""
        return np.asarray(self.beams.log_prob + self.beams.report.get("log_potential", 0), float)

    def reported(self, name: str) -> np.ndarray | None:
        """A figure of `Report`, if the runs have it."""
        figure = self.beams.report.get(name)
        return None if figure is None else np.asarray(figure, float)

    @functools.cached_property
    def runs(self) -> WeightedRuns:
        in_order = sorted(range(len(self.tokens)), key=self.tokens.__getitem__)
        least = self.reported("least_log_prob")
        runs = WeightedRuns(
            log_prob=self.log_mass if least is None else least,
            log_weight=np.asarray(self.beams.log_weight, float),
            identity=self.table_of(list(map(hash, zip(self.tokens, self.texts, strict=True))), 0),
            log_ceiling=self.reported("log_ceiling"),
            rank=self.table_of(np.argsort(in_order).tolist(), 0),
            by_chance=self.reported("by_chance"),
            lost_mass=self.reported("lost_mass"),
            error_bars=self.error_bars,
        )
        return runs.with_sure_weights() if self.error_bars is ErrorBars.ONLY_BOUNDS else runs

    def as_certain(self) -> "Outputs":
        """The output of greedy search, which at temperature 0 has all of the probability."""
        certain = np.where(self.valid, 0.0, -np.inf)
        beams = self.beams._replace(log_prob=certain, log_weight=certain, report={})  # type: ignore[arg-type]
        return dataclasses.replace(self, beams=beams, error_bars=ErrorBars.FROM_DISTINCT_DRAWS)

    def table_of(self, items: Sequence, empty: object) -> np.ndarray:
        return table_of(self.valid, items, empty)

    def slots_of(self, texts: Collection[str]) -> np.ndarray:
        return self.table_of([text in texts for text in self.texts], False)

    def values(self, function: Callable[[list[str]], Sequence], complaint: str) -> np.ndarray:
        """Each text's value [runs, K, ...], or 0 if empty. `function` gets the distinct texts."""
        place = {text: i for i, text in enumerate(dict.fromkeys(self.texts))}
        distinct = as_numbers(function(list(place)), complaint)
        return self.table_of(distinct[[place[text] for text in self.texts]], 0.0)  # type: ignore[arg-type]
