"""From the efficiency benchmark's measurements to its table and its plot."""

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.measuring import Row
from benchmarks.settings import PEERS
from benchmarks.store import RESULTS, Store, publish
from benchmarks.workloads import BUDGET, Workload
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from experiments import figures
from experiments.tables import RESAMPLES, bootstrap_band, distinct, where

_COLOURS = figures.COLOURS | {
    "budget": figures.COLOURS["pivotal"],
    "ctranslate2": "#1f77b4",
    "transformers": "#ff7f0e",
}


def report(store: Store, workloads: list[Workload]) -> list[Row]:
    """The rows of every workload that has been measured in full."""
    rows = [row for w in workloads for t in w.temperatures for row in _rows(store, w, t)]
    if where(rows, workload="short"):
        publish("efficiency", rows)
        _draw(where(rows, workload="short")).savefig(RESULTS / "efficiency.png", dpi=110)
    return rows


def _rows(store: Store, work: Workload, temperature: float) -> list[Row]:
    name = f"spread {work.name} {temperature}"
    ours = [store.get(f"{name} budget {seed}") for seed in range(work.runs)]
    drawn = [store.get(f"{name} arithmetic {seed}") for seed in range(work.arithmetic_runs)]
    times = [store.get(f"time {work.name} {system}") for system in ("ours", *PEERS)]
    if None in [*ours, *drawn, *times]:
        return []
    seconds = {system: own[str(temperature)] for each in times for system, own in each.items()}
    estimates, values = np.array(ours)[..., 0], np.array(drawn)
    variances, rng = _variances(estimates, values), np.random.default_rng(0)
    resampled = [
        _variances(_resampled(estimates, rng), _resampled(values, rng)) for _ in range(RESAMPLES)
    ]
    rows = []
    for system, time in seconds.items():
        kind = system if system in variances else "independent"
        row: Row = {"workload": work.name, "temperature": temperature, "system": system}
        row |= {"seconds": time, "error": float(np.sqrt(variances[kind]))}
        if system == "budget":
            row |= _honesty(np.array(ours))
        else:
            ratios = np.array([each[kind] / each["budget"] for each in [variances, *resampled]])
            ratios *= time / seconds["budget"]
            # Resampling a few runs shrinks their variance, so the band is centred on the ratio.
            band = ratios[1:] * ratios[0] / np.median(ratios[1:])
            row |= bootstrap_band("sooner", ratios[0], band)
        rows.append(row)
    return rows


def _variances(estimates: np.ndarray, values: np.ndarray) -> dict[str, float]:
    """Means over inputs, from our estimates [runs, inputs] and values [runs, inputs, BUDGET]."""
    found = {"budget": estimates.var(axis=0, ddof=1).mean()}
    if values.size:
        found["arithmetic"] = values.mean(axis=2).var(axis=0, ddof=1).mean()
        # Each arithmetic sample by itself is an exact one.
        of_one = values.var(axis=(0, 2)).mean() + found["arithmetic"] / len(values)
    else:
        chance = estimates.mean(axis=0)  # of a metric that is 0 or 1
        of_one = (chance * (1 - chance)).mean() + found["budget"] / len(estimates)
    return found | {"independent": of_one / BUDGET}


def _resampled(runs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each input's runs [runs, inputs, ...], drawn again with replacement."""
    if not runs.size:
        return runs
    return runs[rng.integers(len(runs), size=runs.shape[:2]), np.arange(runs.shape[1])]


def _honesty(runs: np.ndarray) -> Row:
    """Of [runs, inputs, 3]. The mean of a run's fellows stands for the truth."""
    estimates, low, high = np.moveaxis(runs, 2, 0)
    others = (estimates.sum(axis=0) - estimates) / (len(runs) - 1)
    needed = 2 * NORMAL_QUANTILE * estimates.std(axis=0, ddof=1).mean()
    return {
        "coverage": float(((low <= others) & (others <= high)).mean()),
        "width over needed": float((high - low).mean() / needed),
    }


def _draw(rows: list[Row]) -> Figure:
    temperatures = distinct(rows, "temperature")
    figure, axes = figures.panels(1, len(temperatures))
    for panel, temperature in zip(axes[0], temperatures, strict=True):
        for row in where(rows, temperature=temperature):
            repeats, colour = np.array([1, 10]), _COLOURS[row["system"]]
            seconds, error = row["seconds"] * repeats, row["error"] / np.sqrt(repeats)
            panel.loglog(seconds, error, "o-", markevery=[0], color=colour, label=row["system"])
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
        panel.set(title=f"temperature {temperature:g}", xlabel="seconds for a sentence")
    axes[0, 0].set_ylabel("standard error of expected BLEU")
    figure.suptitle(f"Dots are measured, at {BUDGET} sequences. Lines repeat that run.", size=10)
    return figures.with_legend(figure)
