"""Decoding time for a sentence, against K and temperature."""

import time

from matplotlib.figure import Figure

from experiments import figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, mean_band, where


def cells(settings: Settings) -> list[Row]:
    return grid(method=settings.methods, k=settings.ks, temperature=settings.temperatures)


def measure(lab: Lab, method: str, k: int, temperature: float) -> Row:
    """One call for each repeat, so that repeats share no work. A first call compiles."""
    seconds = []
    for repeat in range(lab.settings.repeats + 1):
        start = time.perf_counter()
        lab.sample(method, k=k, temperature=temperature, seed=lab.settings.seed + repeat)
        seconds.append((time.perf_counter() - start) / len(lab.sources))
    return {"seconds": seconds[1:]}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    return [record | mean_band("seconds", record["seconds"]) for record in records]


def draw(rows: list[Row]) -> Figure:
    temperatures = distinct(rows, "temperature")
    figure, axes = figures.panels(1, len(temperatures), sharey=True)
    axes[0, 0].set(yscale="log", ylabel="seconds for a sentence")
    for panel, temperature in zip(axes[0], temperatures, strict=True):
        for method in distinct(rows, "method"):
            own = where(rows, method=method, temperature=temperature)
            figures.curve(panel, own, "k", "seconds", method)
        figures.log_x(panel, distinct(rows, "k"), "K")
        panel.set_title(f"temperature {temperature:g}")
    return figures.with_legend(figure)
