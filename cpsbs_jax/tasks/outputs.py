"""From a line's `Beams` to texts, hypotheses and a metric's values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpsbs_jax.backends.model import Model
from cpsbs_jax.estimators.evidence import Evidence
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.targets.stop import before_stop
from cpsbs_jax.text.metrics import as_numbers
from cpsbs_jax.types import Beams


class Outputs:
    """The results [runs, K] of one line, as NumPy arrays."""

    def __init__(self, model: Model, stops: Sequence[str], beams: Beams):
        self._model, self._stops, self.beams = model, stops, beams
        self.valid = np.asarray(beams.valid)

    @functools.cached_property
    def evidence(self) -> Evidence:
        report, identity = self.beams.report, np.zeros(self.valid.shape, np.int64)
        identity[self.valid] = list(map(hash, self.tokens))
        log_mass = np.asarray(self.beams.log_prob + report.get("log_potential", 0), np.float64)
        ceiling = np.asarray(report["log_ceiling"], float) if "log_ceiling" in report else None
        return Evidence(log_mass, np.asarray(self.beams.log_weight, np.float64), identity, ceiling)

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
        return np.asarray((np.isin(beams.tokens, hidden) & before_end).any(axis=(1, 2)))

    def hypotheses(self, scored: bool = False, potential: bool = False) -> list[list[Hypothesis]]:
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
                log_potential=float(beams.report["log_potential"][at]) if potential else None,
            )
            runs[at[0]].append(hypothesis)
        return runs

    def values(self, function: Callable[[list[str]], Sequence], complaint: str) -> np.ndarray:
        """Each text's value [runs, K, ...], or 0 if empty. `function` gets the distinct texts."""
        place = {text: i for i, text in enumerate(dict.fromkeys(self.texts))}
        distinct = as_numbers(function(list(place)), complaint)
        table = np.zeros(self.valid.shape + distinct.shape[1:])
        table[self.valid] = distinct[[place[text] for text in self.texts]]
        return table


class SavedOutputs(Outputs):
    """The same from one line's saved runs, with no model."""

    def __init__(self, samples: Sequence[Sample]):
        found = [h for sample in samples for h in sample.hypotheses]
        if any(h.log_weight is None for h in found):
            raise ValueError(f"{samples[0].method} is a search, so its samples give no estimate")
        counts = np.array([len(sample.hypotheses) for sample in samples])
        self.valid = np.arange(max(counts.max(), 1)) < counts[:, None]
        self.tokens, self.texts = [tuple(h.tokens) for h in found], [h.text for h in found]
        self.hides_tokens = np.array(["hidden_tokens" in sample.warnings for sample in samples])

        def table(values: list, empty: float = -np.inf) -> Any:
            filled = np.full(self.valid.shape, empty)
            filled[self.valid] = values
            return filled

        report: dict[str, Any] = {}
        if constraint := samples[0].constraint:
            report["log_potential"] = table([h.log_potential or 0 for h in found], 0.0)
            report["log_ceiling"] = np.full(
                len(samples), np.inf if "potential" in constraint else 0
            )
        if samples[0].dropped_mass is not None:
            report["dropped_mass"] = np.array([sample.dropped_mass for sample in samples], float)
        known = {
            "length": table([len(h.tokens) for h in found], 0),
            "log_prob": table([h.log_prob for h in found]),
            "log_weight": table([h.log_weight for h in found]),
            "finished": table([h.finished for h in found], False),
        }
        blank: dict[str, Any] = dict.fromkeys(Beams._fields)
        blank.update(known, valid=self.valid, report=report)
        self.beams = Beams(**blank)
