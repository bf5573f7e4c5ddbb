"""The error of one run's estimate of expected BLEU and entropy, against K and temperature."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from experiments import figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import RESAMPLES, bootstrap_band, distinct, grid, where

METRICS = ("bleu", "entropy")
# For entropy, the stepwise estimator is the more precise of the two unbiased ones.
_REFERENCES = {"bleu": "ht", "entropy": "stepwise"}
BASELINE = "sbs", "normalized"
# Errors below this share of the value are float32 rounding. They count as this much.
ROUNDING = 1e-5
_STYLES = {"ht": "-", "normalized": "--", "hindsight": ":"}
_WEIGHTS_SUM_TO_ONE = (
    "ancestral",
    "arithmetic",
    "sum_and_sample",
    "pivotal",
    "pivotal_plain",
    "calibrated",
)


def cells(settings: Settings) -> list[Row]:
    temperatures = settings.temperatures
    runs = grid(method=settings.methods, k=settings.ks, temperature=temperatures)
    return (
        runs
        and grid(method=["reference"], k=[settings.reference_k], temperature=temperatures) + runs
    )


def measure(lab: Lab, method: str, k: int, temperature: float) -> Row:
    """For each estimator and metric, the estimates [sentences, repeats]."""
    settings = lab.settings
    estimators = ["ht", "normalized", "stepwise"]
    estimators += ["hindsight"] * (method == "cpsbs" and k <= settings.hindsight_max_k)
    options = {"repeats": settings.repeats, "inclusion_runs": settings.inclusion_runs[0]}
    if method == "reference":
        method = "pivotal_plain"
        options = {"repeats": settings.reference_repeats, "seed": settings.seed + 1}
    values: dict[str, dict[str, list]] = {}
    for record in lab.estimate(
        method, k=k, temperature=temperature, estimator=estimators, **options
    ):
        values.setdefault(record.estimator, {}).setdefault(record.metric, []).append(record.values)
    return {"values": values}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """RMSE and its ratio to the baseline's, as geometric means over sentences (and both metrics).

    The reference's own row has its standard error in place of an RMSE. Bands resample the repeats.
    """
    rows = []
    for record in records:
        cell = {name: record[name] for name in ("temperature", "k", "method")}
        beside = where(records, temperature=record["temperature"])
        reference = where(beside, method="reference")[0]["values"]
        wide = {metric: np.array(reference[by][metric]) for metric, by in _REFERENCES.items()}
        truth = {metric: values.mean(axis=1) for metric, values in wide.items()}
        if record["method"] == "reference":
            for metric, by in _REFERENCES.items():
                error = np.maximum(_standard_error(wide[metric]), _floor(truth[metric]))
                rows.append(cell | {"estimator": by, "metric": metric, "rmse": stats.gmean(error)})
            continue
        baseline = where(beside, method=BASELINE[0], k=record["k"])
        for estimator, values in record["values"].items():
            for metrics in [(m,) for m in values] + [METRICS] * (len(values) > 1):
                metric = "both" if len(metrics) > 1 else metrics[0]
                row = cell | {"estimator": estimator, "metric": metric}
                own = _log_rmse(record, estimator, metrics, truth)
                if metric != "both":
                    found = np.array(values[metric])
                    errors = np.hypot(_standard_error(found), _standard_error(wide[metric]))
                    row |= _geometric_mean("rmse", own)
                    row["mean_error"] = found.mean() - truth[metric].mean()
                    row["mean_error_se"] = np.hypot.reduce(errors) / len(found)
                if baseline and (record["method"], estimator) != BASELINE:
                    other = _log_rmse(baseline[0], BASELINE[1], metrics, truth)
                    row |= _ratio(own, other, np.concatenate([truth[m] for m in metrics]))
                rows.append(row)
    return rows


def _standard_error(values: np.ndarray) -> np.ndarray:
    deviations, count = values - values.mean(axis=1, keepdims=True), values.shape[1]
    return np.hypot.reduce(deviations, axis=1) / np.sqrt(count * (count - 1))


def _floor(exact: np.ndarray) -> np.ndarray:
    return ROUNDING * np.maximum(np.abs(exact), 1)


def _log_rmse(record: Row, estimator: str, metrics: tuple[str, ...], truth: Row) -> np.ndarray:
    """log RMSE [1 + RESAMPLES, metrics × sentences]: as measured, then resampled."""
    parts = []
    for metric in metrics:
        errors = np.array(record["values"][estimator][metric]) - truth[metric][:, None]
        # A method's metrics and estimators come from the same runs, so they share resamples.
        rng = np.random.default_rng(list(record["method"].encode()))
        index = rng.integers(errors.shape[1], size=(RESAMPLES, *errors.shape))
        samples = np.concatenate([errors[None], np.take_along_axis(errors[None], index, axis=2)])
        # The squares of some hindsight estimates overflow even float64.
        rmse = np.hypot.reduce(samples, axis=2) / np.sqrt(errors.shape[1])
        parts.append(np.log(np.maximum(rmse, _floor(truth[metric]))))
    return np.concatenate(parts, axis=1)


def _geometric_mean(name: str, logs: np.ndarray) -> Row:
    means = logs.mean(axis=1)
    # The log of a resampled RMSE runs low, so only the resamples' spread is kept.
    return bootstrap_band(name, np.exp(means[0]), np.exp(means[0] + means[1:] - means[1:].mean()))


def _ratio(own: np.ndarray, other: np.ndarray, exact: np.ndarray) -> Row:
    counted = np.maximum(own[0], other[0]) > np.log(_floor(exact))
    ratio = _geometric_mean("ratio", (own - other)[:, counted]) if counted.any() else {}
    return ratio | {"cases": int(counted.sum())}


def draw(rows: list[Row]) -> Figure:
    runs = [row for row in rows if row["method"] != "reference"]
    temperatures, ks = distinct(rows, "temperature"), distinct(runs, "k")
    if len(ks) == 1:
        figure, axes = figures.panels(1, 2)
        for panel, metric in zip(axes[0], METRICS, strict=True):
            _curves(panel, where(runs, metric=metric), "temperature")
            figures.log_x(panel, temperatures, "temperature")
            panel.set(title=f"{metric}, K = {ks[0]:g}", ylabel="RMSE")
        return figures.with_legend(figure)
    figure, axes = figures.panels(2, len(temperatures))
    for line, metric in zip(axes, METRICS, strict=True):
        line[0].set_ylabel(f"RMSE of {metric}")
        for panel, temperature in zip(line, temperatures, strict=True):
            _curves(panel, where(runs, metric=metric, temperature=temperature), "k")
            (own,) = where(rows, method="reference", metric=metric, temperature=temperature)
            panel.axhline(own["rmse"], color="black", lw=0.7, label="reference's own error")
            figures.log_x(panel, ks, "K")
            panel.set_title(f"temperature {temperature:g}")
    return figures.with_legend(figure)


def _curves(panel: Any, rows: list[Row], x: str) -> None:
    panel.set_yscale("log")
    for method in distinct(rows, "method"):
        for estimator, style in _STYLES.items():
            if estimator == "ht" or method not in _WEIGHTS_SUM_TO_ONE:
                chosen = where(rows, method=method, estimator=estimator)
                figures.curve(panel, chosen, x, "rmse", f"{method}, {estimator}", ls=style)
    # Hindsight can be off by many orders of magnitude, which would flatten every other curve.
    highest = max(row["rmse_high"] for row in rows if row["estimator"] != "hindsight")
    if panel.get_ylim()[1] > 10 * highest:
        panel.set_ylim(min(row["rmse_low"] for row in rows) / 5, 10 * highest)
