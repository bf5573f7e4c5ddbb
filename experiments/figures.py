"""The look that all figures share: one colour for a method, and a band for its uncertainty."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from experiments.folder import Row

COLOURS = {
    "ancestral": "#7f7f7f",
    "arithmetic": "#bcbd22",
    "epsilon": "#8c564b",
    "sum_and_sample": "#9467bd",
    "sbs": "#1f77b4",
    "cpsbs": "#d62728",
    "cpsbs_99": "#ff9896",
    "calibrated": "#ff7f0e",
    "pivotal": "#2ca02c",
    "pivotal_plain": "#98df8a",
    "beam": "#000000",
    "beam_normalised": "#17becf",
    "diverse_beam": "#e377c2",
}


def panels(rows: int, columns: int, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure((max(3.5 * columns, 8), 3 * rows + 1), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for panel in axes.flat:
        panel.grid(alpha=0.25)
    return figure, axes


def curve(panel: Any, rows: Sequence[Row], x: str, y: str, label: str, **style: Any) -> None:
    """y against x, inside the band from y_low to y_high where the rows have one."""
    if not rows:
        return
    style = {"color": COLOURS.get(rows[0].get("method", "")), "marker": "o", "ms": 3} | style
    xs = [row[x] for row in rows]
    (line,) = panel.plot(xs, [row[y] for row in rows], label=label, **style)
    if f"{y}_low" in rows[0]:
        band = ([row[f"{y}_{end}"] for row in rows] for end in ("low", "high"))
        panel.fill_between(xs, *band, color=line.get_color(), alpha=0.13, lw=0)


def log_x(panel: Any, ticks: Sequence[float], label: str) -> None:
    panel.set_xscale("log")
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel(label)


def with_legend(figure: Figure) -> Figure:
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        lines, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, lines, strict=True))
    columns = min(len(entries), int(figure.get_figwidth() / 2))
    place: Any = "outside lower center"
    figure.legend(entries.values(), entries, loc=place, ncols=columns, frameon=False)
    return figure
