"""The quality of minimum Bayes risk against K, for each source of samples, beside beam search."""

from matplotlib.figure import Figure

import cpsbs_jax
from experiments import corpus_scores, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, where


def cells(settings: Settings) -> list[Row]:
    """Beam search is run once at each width, at temperature 1, and gives its own best result."""
    return [
        {"temperature": temperature, "k": k, "method": method}
        for k in settings.ks
        for method in settings.methods
        for temperature in ([1.0] if method == "beam" else settings.temperatures)
    ]


def measure(lab: Lab, temperature: float, k: int, method: str) -> Row:
    samples = lab.sample(method, k=k, temperature=temperature)
    if method == "beam":
        return {"texts": [sample.best for sample in samples]}
    return {"texts": [decision.text for decision in cpsbs_jax.mbr(samples, utility="chrf")]}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """The p-values compare each row with ancestral samples at the same K and temperature."""
    rows = []
    for record in records:
        cell = {name: record[name] for name in ("temperature", "k", "method")}
        baseline = where(records, **cell | {"method": "ancestral"})
        row = corpus_scores.compare(lab, (baseline or [record])[0]["texts"], record["texts"])
        rows.append(cell | {n: v for n, v in row.items() if baseline or not n.endswith("_p")})
    return rows


def draw(rows: list[Row]) -> Figure:
    sampled = [row for row in rows if row["method"] != "beam"]
    temperatures = distinct(sampled or rows, "temperature")
    figure, axes = figures.panels(len(temperatures), 2, sharey="col")
    for panel, cell in zip(axes.flat, grid(t=temperatures, metric=("chrf", "bleu")), strict=True):
        for method in distinct(rows, "method"):
            own = where(rows, method=method, temperature=1 if method == "beam" else cell["t"])
            figures.curve(panel, own, "k", cell["metric"], method)
        figures.log_x(panel, distinct(rows, "k"), "K")
        panel.set_title("corpus {metric}, samples at temperature {t:g}".format(**cell))
    return figures.with_legend(figure)
