"""How often each method's 95% interval holds the exact value, on enumerable models."""

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from cpsbs_jax.estimators import error_bar, weighted_estimate
from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.strategies.named import METHODS
from experiments import exact, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, where

# Thousands of sequences each: far more than a run holds.
MODELS = {"wide": ToyDecoder(vocabulary=8, depth=4), "deep": ToyDecoder(vocabulary=4, depth=7)}
METRICS = ("entropy", "matches")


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
    values = np.stack(
        [-np.asarray(beams.log_prob), exact.matches(np.asarray(beams.tokens))], axis=-1
    )
    outcomes: dict[str, dict[str, list[str]]] = {}
    for estimator in ("ht", "normalized"):
        estimates = weighted_estimate(np.float64(beams.log_weight), values, estimator != "ht")
        trials = estimates.reshape(settings.trials, settings.repeats, -1)
        outcomes[estimator] = {
            metric: [_outcome(trial[:, i], truth[i]) for trial in trials]
            for i, metric in enumerate(METRICS)
        }
    return {"outcomes": outcomes}


def _outcome(values: np.ndarray, truth: float) -> str:
    interval = error_bar(values).interval
    return (
        "none" if interval is None else "held" if interval[0] <= truth <= interval[1] else "missed"
    )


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
