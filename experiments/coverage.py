"""How often the 95% interval of `estimate` holds the exact value, on enumerable models."""

import functools

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from cpsbs_jax.estimators import weighted_estimate
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.mean import Values, estimate_mean
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.strategies.named import METHODS
from experiments import exact, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, where

# Thousands of sequences each: far more than a run holds.
MODELS = {"wide": ToyDecoder(vocabulary=8, depth=4), "deep": ToyDecoder(vocabulary=4, depth=7)}
# Each with its known range.
METRICS: dict[str, Range | None] = {"entropy": None, "matches": (0.0, 1.0)}


def cells(settings: Settings) -> list[Row]:
    return grid(model=MODELS, method=settings.methods, temperature=settings.temperatures)


def measure(lab: Lab, model: str, method: str, temperature: float) -> Row:
    settings, toy = lab.settings, MODELS[model]
    params, strategy = toy.init(jax.random.key(0)), METHODS[method](settings.ks[0])
    log_probs = toy.enumerate(params, temperature)
    log_prob, tokens = np.array(list(log_probs.values())), exact.padded(list(log_probs), toy.depth)
    truth = np.exp(log_prob) @ np.stack([-log_prob, exact.matches(tokens)], axis=1)
    count = settings.trials * settings.repeats
    beams = exact.toy_runs(toy, params, strategy, temperature, count, settings.seed)
    shape = settings.trials, settings.repeats, -1
    log_prob, log_weight = (
        np.asarray(own, float).reshape(shape) for own in (beams.log_prob, beams.log_weight)
    )
    tokens = np.asarray(beams.tokens)
    # As numbers, the sequences stand in the order of their tokens.
    identity = (tokens @ toy.vocabulary ** np.arange(toy.depth)[::-1]).reshape(shape)
    trials = [
        WeightedRuns(*trial, rank=trial[-1], error_bars=strategy.error_bars)
        for trial in zip(log_prob, log_weight, identity, strict=True)
    ]
    values = np.where(log_weight > -np.inf, [-log_prob, exact.matches(tokens).reshape(shape)], 0)
    outcomes: dict[str, dict[str, list[str]]] = {"ht": {}, "normalized": {}}
    for estimator, by_metric in outcomes.items():
        for (metric, within), own, value in zip(METRICS.items(), values, truth, strict=True):
            by_metric[metric] = [
                _outcome(runs, slots, within, estimator, value)
                for runs, slots in zip(trials, own, strict=True)
            ]
    return {"outcomes": outcomes}


def _outcome(
    runs: WeightedRuns, values: np.ndarray, within: Range | None, estimator: str, truth: float
) -> str:
    normalized = functools.partial(weighted_estimate, runs.log_weight, normalized=True)
    by_run = normalized if estimator == "normalized" else None
    interval = estimate_mean(runs, Values.known(values, within), by_run).bar.interval
    if interval is None:
        return "none"
    return "held" if interval[0] <= truth <= interval[1] else "missed"


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """A trial that gives no interval counts as one that does not cover."""
    rows = []
    for record in records:
        for estimator, by_metric in record["outcomes"].items():
            for metric, outcomes in by_metric.items():
                held, trials = outcomes.count("held"), len(outcomes)
                low, high = stats.binomtest(held, trials).proportion_ci()
                row = {name: record[name] for name in ("model", "temperature", "method")}
                row |= {"estimator": estimator, "metric": metric, "coverage": held / trials}
                row |= {"coverage_low": float(low), "coverage_high": float(high)}
                rows.append(row | {"no_interval": outcomes.count("none") / trials})
    return rows


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(len(MODELS), len(METRICS), sharey=True)
    for panel, cell in zip(axes.flat, grid(model=MODELS, metric=METRICS), strict=True):
        for method in distinct(rows, "method"):
            own = where(rows, method=method, estimator="ht", **cell)
            figures.curve(panel, own, "temperature", "coverage", method)
        panel.axhline(0.95, color="black", lw=0.7)
        figures.log_x(panel, distinct(rows, "temperature"), "temperature")
        panel.set(title="{model} model, {metric}".format(**cell), ylabel="coverage")
    return figures.with_legend(figure)
