"""From the efficiency benchmark's measurements to its table and its plot."""

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.measuring import Row
from benchmarks.store import RESULTS, Store, publish
from benchmarks.workloads import Workload
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from experiments import figures
from experiments.tables import RESAMPLES, bootstrap_band, distinct, where

_COLOURS = figures.COLOURS | {"budget": figures.COLOURS["pivotal"], "ctranslate2": "#1f77b4"}


def runs_of(work: Workload) -> dict[str, int]:
    """Independent samples give the same intervals in any engine, so ours stand for all."""
    return {"budget": work.runs, "ancestral": max(work.runs // 4, 1)}


def report(store: Store, workloads: list[Workload]) -> list[Row]:
    """The rows of every workload that has been measured in full."""
    rows = [row for w in workloads for t in w.temperatures for row in _rows(store, w, t)]
    if where(rows, workload="short"):
        publish("efficiency", rows)
        _draw(where(rows, workload="short")).savefig(RESULTS / "efficiency.png", dpi=110)
    return rows


def _rows(store: Store, work: Workload, temperature: float) -> list[Row]:
    name = f"spread {work.name} {temperature}"
    ours, plain = (
        [store.get(f"{name} {system} {seed}") for seed in range(runs)]
        for system, runs in runs_of(work).items()
    )
    own_times, peers = (store.get(f"time {work.name} {each}") for each in ("ours", "ctranslate2"))
    if None in [*ours, *plain, own_times, peers]:
        return []
    times = own_times | {"ctranslate2": peers}
    seconds = {system: own[str(temperature)] for system, own in times.items()}
    squares, plain_squares = (
        np.mean((np.diff(np.array(own)[..., 1:]) / 2) ** 2, axis=(0, 2)) for own in (ours, plain)
    )
    inputs = np.random.default_rng(0).integers(len(squares), size=(RESAMPLES, len(squares)))
    ratio = plain_squares.mean() / squares.mean()
    resampled = plain_squares[inputs].mean(axis=1) / squares[inputs].mean(axis=1)
    rows = []
    for system, time in seconds.items():
        half_width = np.sqrt((squares if system == "budget" else plain_squares).mean())
        row: Row = {"workload": work.name, "temperature": temperature, "system": system}
        row |= {"seconds": time, "half-width": float(half_width)}
        if system == "budget":
            row |= honesty(np.array(ours))
        else:
            slower = time / seconds["budget"]
            row |= bootstrap_band("sooner", ratio * slower, resampled * slower)
        rows.append(row)
    return rows


def honesty(runs: np.ndarray) -> Row:
    """Of [runs, inputs, 3]: each estimate and its interval.

    The mean of a run's fellows stands for the truth. It has an error of its own, so a run's
    distance from it is shrunk to what its distance from the truth would be.
    """
    estimates, low, high = np.moveaxis(runs, 2, 0)
    count = len(runs)
    others = (estimates.sum(axis=0) - estimates) / (count - 1)
    truth = estimates + (others - estimates) * np.sqrt((count - 1) / count)
    needed = 2 * NORMAL_QUANTILE * np.sqrt(estimates.var(axis=0, ddof=1).mean())
    return {
        "coverage": float(((low <= truth) & (truth <= high)).mean()),
        "intervals": estimates.size,
        "width over needed": float(np.sqrt(np.mean((high - low) ** 2)) / needed),
    }


def _draw(rows: list[Row]) -> Figure:
    temperatures = distinct(rows, "temperature")
    figure, axes = figures.panels(1, len(temperatures))
    for panel, temperature in zip(axes[0], temperatures, strict=True):
        for row in where(rows, temperature=temperature):
            repeats, colour = np.array([1, 10]), _COLOURS[row["system"]]
            seconds, error = row["seconds"] * repeats, row["half-width"] / np.sqrt(repeats)
            panel.loglog(seconds, error, "o-", markevery=[0], color=colour, label=row["system"])
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
        panel.set(title=f"temperature {temperature:g}", xlabel="seconds for a sentence")
    axes[0, 0].set_ylabel("half-width of expected BLEU's interval")
    figure.suptitle("Dots are measured, at 64 sequences. Lines repeat that run.", size=10)
    return figures.with_legend(figure)
