"""Settings of minimum Bayes risk, each against length-normalised beam search of width 4."""

from matplotlib.figure import Figure

import cpsbs_jax
from experiments import corpus_scores, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, where

WIDTH = 4
BASELINE: Row = {"method": "beam_normalised", "k": WIDTH, "temperature": 1.0, "epsilon": 0.0}


def cells(settings: Settings) -> list[Row]:
    runs = grid(
        method=settings.methods,
        k=settings.ks,
        temperature=settings.temperatures,
        epsilon=settings.epsilons or [0.0],
    )
    return runs and [BASELINE, *runs]


def measure(lab: Lab, method: str, k: int, temperature: float, epsilon: float) -> Row:
    """The texts that each way of choosing takes from one set of samples."""
    beams = lab.beams(WIDTH)
    if method == BASELINE["method"]:
        return {"choices": [{"texts": [found.best for found in beams]}]}
    samples = lab.sample(method, k=k, temperature=temperature, epsilon=epsilon or None)
    choices = []
    for way in grid(candidates=("samples", "with_beam"), utility=("pairwise", "aggregate")):
        candidates = [*samples, *beams] if way["candidates"] == "with_beam" else samples
        decisions = cpsbs_jax.mbr(candidates, samples, aggregate=way["utility"] == "aggregate")
        choices.append(way | {"texts": [decision.text for decision in decisions]})
    return {"choices": choices}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """Corpus scores, with p-values against the baseline."""
    baseline = records[0]["choices"][0]["texts"]
    return [
        {name: record[name] for name in BASELINE}
        | {name: choice.get(name, "none") for name in ("candidates", "utility")}
        | corpus_scores.compare(lab, baseline, choice["texts"])
        for record in records
        for choice in record["choices"]
    ]


def draw(rows: list[Row]) -> Figure:
    baseline, *runs = rows
    figure, axes = figures.panels(1, 2, sharey=True)
    for panel, metric in zip(axes[0], ("chrf", "bleu"), strict=True):
        for way in grid(candidates=distinct(runs, "candidates"), utility=distinct(runs, "utility")):
            own = where(runs, **way)
            names = ["K = {k:g}, τ = {temperature:g}, ε = {epsilon:g}".format(**r) for r in own]
            gains = [row[metric] - baseline[metric] for row in own]
            panel.plot(gains, names, "o", alpha=0.7, label=", ".join(way.values()))
        panel.axvline(0, color="black")
        panel.set(xlabel=f"corpus {metric} over beam search's", ymargin=0.15)
    return figures.with_legend(figure)
