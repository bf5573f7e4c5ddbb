"""From sources to estimates with error bars."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.estimators import error_bars, stepwise
from cpsbs_jax.estimators.weighted import (
    effective_sample_size,
    weighted_estimate,
    weights_are_uneven,
)
from cpsbs_jax.pipeline import reweighting
from cpsbs_jax.pipeline.engine import Engine, Request
from cpsbs_jax.pipeline.methods import build_strategies
from cpsbs_jax.pipeline.model import Model
from cpsbs_jax.pipeline.options import EstimateOptions
from cpsbs_jax.pipeline.records import Estimate
from cpsbs_jax.text.lines import check_segment
from cpsbs_jax.text.metrics import (
    REFERENCE_METRICS,
    Metric,
    is_decomposed,
    metric_name,
    text_metric,
)
from cpsbs_jax.types import Beams

DEFAULT_METHOD = "pivotal"
ESTIMATORS = ("ht", "normalized", "hindsight", "frequency", "stepwise")
ADDITIVE_METRICS = ("entropy", "length")
_REWEIGHTED = {
    "hindsight": reweighting.hindsight_weights,
    "frequency": reweighting.frequency_weights,
}
# Random streams. A run's own is followed by one for each estimator that decodes again.
_MAIN, _PILOT = 0, 8


class _Measured(NamedTuple):
    """One line under one method."""

    beams: Beams
    log_weights: dict[str, np.ndarray]  # by estimator, [repeats, K]
    values: dict[tuple[str, str], np.ndarray]  # by estimator and metric, [repeats, ...]

    @property
    def exhaustive(self) -> bool:
        """Whether every repeat holds all the probability, to rounding, each sequence once."""
        beams = self.beams
        distinct = all(
            len(np.unique(t[v], axis=0)) == v.sum()
            for t, v in zip(beams.tokens, beams.valid, strict=True)
        )
        mass = np.exp(beams.log_prob.astype(np.float64)).sum(axis=1)
        return distinct and bool(mass.min() > 1 - error_bars.ROUNDING)


def _additive(log_probs: Array, cache: Any) -> Array:
    return jnp.stack(
        [stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)], axis=1
    )


class Estimating:
    """A job whose arguments have all been checked, and which has decoded nothing yet."""

    def __init__(
        self,
        model: Model,
        sources: Sequence[str],
        references: Sequence[str | Sequence[str]] | None,
        methods: Sequence[str],
        estimators: Sequence[str],
        metrics: Sequence[str | Metric] | None,
        options: EstimateOptions,
    ):
        self._sources, self._options = list(sources), options
        self._references = references_by_line(references, len(sources))
        if metrics is None:
            metrics = ["entropy"] if references is None else ["bleu", "entropy"]
        named = {metric_name(metric): metric for metric in metrics}
        if len(named) < len(set(metrics)):
            raise ValueError("two of the metrics have the same name")
        for name in named.keys() & set(REFERENCE_METRICS if references is None else ()):
            if named[name] == name:
                raise ValueError(f"{name} needs references")
        self._text_metrics = {
            name: text_metric(metric, options.tokenize)
            for name, metric in named.items()
            if metric not in ADDITIVE_METRICS
        }
        self._strategies = build_strategies(methods, options)
        self.plan, self.skipped = self._combine(list(dict.fromkeys(estimators)), list(named))
        if options.target_error is not None and not 2 <= options.repeats <= options.max_repeats:
            raise ValueError("target_error needs a pilot of 2 to max_repeats repeats")
        self._engine = Engine(model, sources, options)
        self._batch = self._engine.batch(options.k, options.repeats)
        self.records_per_input = len(self.plan)

    def __call__(self, skip: int = 0) -> Iterator[list[Estimate]]:
        """Each input's records, in order, after the first `skip` inputs."""
        for window in self._engine.windows(self._options.k, self._options.repeats, skip):
            measured = {method: self._measure_enough(method, window) for method in self._strategies}
            for line in range(max(window.start, skip + 1), window.stop):
                yield [self._record(measured[row[0]].get(line), line, *row) for row in self.plan]

    def _combine(self, estimators: list[str], metrics: list[str]) -> tuple[list, list[str]]:
        """The (method, estimator, metric) that exist, and why the others do not."""
        for estimator in set(estimators) - set(ESTIMATORS):
            raise ValueError(
                f"there is no estimator {estimator!r}; choose from {', '.join(ESTIMATORS)}"
            )
        rows = itertools.product(self._strategies, estimators, metrics)
        reasons = {row: self._objection(*row) for row in rows}
        plan = [row for row, reason in reasons.items() if not reason]
        for row, reason in reasons.items():
            if any(all(kept[i] != row[i] for kept in plan) for i in range(3)):
                raise ValueError(reason)
        if not plan:
            raise ValueError("name at least one method, estimator and metric")
        return plan, list(dict.fromkeys(reason for reason in reasons.values() if reason))

    def _objection(self, method: str, estimator: str, metric: str) -> str | None:
        strategy = self._strategies[method]
        if not strategy.weighted:
            return f"{method} is a search, and gives no estimate"
        if estimator == "hindsight" and method != "cpsbs":
            return "hindsight is for cpsbs alone"
        if estimator == "frequency" and not strategy.distinct:
            return f"frequency needs distinct samples, which {method} does not give"
        if estimator == "stepwise" and metric in self._text_metrics:
            return f"{metric} does not add over steps, so it has no stepwise estimate"
        return None

    def _measure_enough(self, method: str, window: range) -> dict[int, _Measured]:
        options = self._options
        repeats = dict.fromkeys(window, options.repeats)
        if options.target_error is not None:
            # The pilot is set aside: repeats that had chosen their own number would be biased.
            for line, pilot in self._measure(method, repeats, _PILOT).items():
                repeats[line] = max(
                    error_bars.repeats_needed(values, options.target_error, options.max_repeats)
                    if error_bars.has_spread(values) or pilot.exhaustive
                    else options.max_repeats
                    for values in pilot.values.values()
                )
        return self._measure(method, repeats, _MAIN)

    def _measure(self, method: str, repeats: dict[int, int], stream: int) -> dict[int, _Measured]:
        strategy, wanted = self._strategies[method], [r[1:] for r in self.plan if r[0] == method]
        estimators = dict.fromkeys(estimator for estimator, _ in wanted)
        per_token = _additive if "stepwise" in estimators else None
        requests = list(itertools.starmap(Request, repeats.items()))
        results, measured = self._engine.run(strategy, requests, self._batch, stream, per_token), {}
        for line, beams in results.items():
            log_weights = dict.fromkeys(estimators, np.asarray(beams.log_weight, np.float64))
            for offset, (estimator, reweight) in enumerate(_REWEIGHTED.items(), 1):
                if estimator in estimators:
                    runs = self._options.inclusion_runs
                    log_weights[estimator] = reweight(
                        self._engine, strategy, line, beams, runs, stream + offset
                    )
            scores = functools.cache(functools.partial(self._scores, line, beams))
            values = {
                (estimator, metric): np.asarray(beams.stepwise, float)[
                    :, ADDITIVE_METRICS.index(metric)
                ]
                if estimator == "stepwise"
                else weighted_estimate(
                    log_weights[estimator], scores(metric), estimator == "normalized"
                )
                for estimator, metric in wanted
            }
            measured[line] = _Measured(beams, log_weights, values)
        return measured

    def _scores(self, line: int, beams: Beams, metric: str) -> np.ndarray:
        """f [repeats, K, ...] of each hypothesis. Each distinct text is scored once."""
        if metric not in self._text_metrics:
            return np.asarray(-beams.log_prob if metric == "entropy" else beams.length, np.float64)
        texts = [h.text for run in self._engine.hypotheses(beams) for h in run]
        context = self._references[line - 1], self._sources[line - 1]
        scores = {text: self._text_metrics[metric](text, *context) for text in dict.fromkeys(texts)}
        try:
            found = np.array([scores[text] for text in texts], np.float64)
        except (TypeError, ValueError):
            found = np.array(np.nan)
        if not np.isfinite(found).all():
            raise ValueError(f"line {line}: {metric} must give finite numbers, always as many")
        table = np.zeros(beams.valid.shape + found.shape[1:])
        table[beams.valid] = found
        return table

    def _record(
        self, measured: _Measured | None, line: int, method: str, estimator: str, metric: str
    ) -> Estimate:
        unbiased = estimator in ("ht", "stepwise") and self._strategies[method].unbiased
        if measured is None:
            return Estimate(line, method, estimator, metric, unbiased)
        beams, log_weight = measured.beams, measured.log_weights[estimator]
        values, goal = measured.values[estimator, metric], self._options.target_error
        bar = error_bars.error_bar(
            values, not error_bars.has_spread(values) and measured.exhaustive
        )
        width = np.inf if bar.interval is None else np.max(bar.interval[1] - bar.estimate)
        compared, references = metric in REFERENCE_METRICS, self._references[line - 1]
        warnings = _bar_warnings(bar) | {
            "uneven_weights": weights_are_uneven(log_weight),
            "target_missed": goal is not None and width > goal,
            "blank_reference": compared and not references,
            "decomposed_reference": compared and is_decomposed(references),
        }
        dropped = beams.report.get("dropped_mass")
        return Estimate(
            line,
            method,
            estimator,
            metric,
            unbiased,
            *_plain(bar),
            values=values.tolist(),
            effective_sample_size=effective_sample_size(log_weight),
            dropped_mass=None if dropped is None else float(dropped.mean()),
            unfinished=int((beams.valid & ~beams.finished).sum()),
            warnings=[code for code, applies in warnings.items() if applies],
        )


def corpus_means(estimates: Iterable[Estimate]) -> list[Estimate]:
    """The mean over the non-blank lines, for each method, estimator and metric."""
    groups: dict[tuple[str, str, str, bool], list[Any]] = {}
    for record in estimates:
        name = record.method, record.estimator, record.metric, record.unbiased
        groups.setdefault(name, []).extend([np.array(record.values)] if record.values else [])
    means = []
    for name, values in groups.items():
        if values:
            bar = error_bars.corpus_error_bar(values)
            warnings = [code for code, applies in _bar_warnings(bar).items() if applies]
            means.append(Estimate(None, *name, *_plain(bar), warnings=warnings))
    return means


def references_by_line(
    references: Sequence[str | Sequence[str]] | None, lines: int
) -> list[list[str]]:
    """Each line's non-blank references, from one string or one list for each line."""
    if references is None:
        return [[] for _ in range(lines)]
    if isinstance(references, str) or len(references) != lines:
        count = 1 if isinstance(references, str) else len(references)
        raise ValueError(f"there are {lines} sources but {count} references; give one entry each")
    lists = [[entry] if isinstance(entry, str) else list(entry) for entry in references]
    for line, entry in enumerate(lists, 1):
        for reference in entry:
            check_segment(reference, f"reference {line}")
    return [[reference for reference in entry if reference.strip()] for entry in lists]


def _bar_warnings(bar: error_bars.ErrorBar) -> dict[str, bool]:
    single = bar.std_error is None
    return {"one_repeat": single, "no_spread": not single and bar.interval is None}


def _plain(bar: error_bars.ErrorBar) -> tuple[Any, Any, Any]:
    estimate, error, interval = (
        None if part is None else np.asarray(part).tolist() for part in bar
    )
    return estimate, error, interval
