"""BLEU and model score against beam width, with errors split between the search and the model."""

import numpy as np
from matplotlib.figure import Figure

import cpsbs_jax
from experiments import corpus_scores, figures
from experiments.folder import Row
from experiments.lab import VARIANTS, Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, mean_band, where

# Two scores closer than this differ by rounding.
_TIE = 1e-4
_PANELS = {
    "bleu": "corpus BLEU",
    "log_prob": "mean log p",
    "search_errors": "share of search errors",
}


def cells(settings: Settings) -> list[Row]:
    runs = grid(k=settings.ks, method=settings.methods)
    return runs and [{"k": 0, "method": "reference"}, *runs]


def measure(lab: Lab, k: int, method: str) -> Row:
    """For each sentence, the output, and (log p, length) of each result with the output's first."""
    if method == "reference":
        texts = lab.reference_streams[0]
        scores = cpsbs_jax.score(lab.model, lab.sources, texts)
        return {"found": [[(score.log_prob, len(score.tokens))] for score in scores]}
    samples = lab.sample(method, k=k)
    ranked = [sorted(sample.hypotheses, key=lambda h: -(h.score or 0)) for sample in samples]
    found = [[(h.log_prob, len(h.tokens)) for h in line] for line in ranked]
    return {"texts": [sample.best for sample in samples], "found": found}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """A search error: the reference, or a result of another run, scores better than the output.

    That is a lower bound. Any other output that is no reference counts as a model error.
    The p-values compare each row with the first.
    """
    known = [np.concatenate(line) for line in zip(*(r["found"] for r in records), strict=True)]
    references, rows = np.array(records[0]["found"])[:, 0], []
    for record in records[1:]:
        power = VARIANTS.get(record["method"], {}).get("length_penalty", 0)
        log_prob, length = np.array([line[0] for line in record["found"]]).T
        best = np.array([(line[:, 0] / line[:, 1] ** power).max() for line in known])
        missed = best > log_prob / length**power + _TIE
        right = np.array([t in r for t, r in zip(record["texts"], lab.references, strict=True)])
        row = {"method": record["method"], "k": record["k"]}
        row |= corpus_scores.compare(lab, records[1]["texts"], record["texts"])
        row |= mean_band("log_prob", log_prob) | mean_band("search_errors", missed & ~right)
        row["model_errors"] = float(np.mean(~missed & ~right))
        beaten = references[:, 0] / references[:, 1] ** power > log_prob / length**power + _TIE
        row["reference_scores_higher"] = float(beaten.mean())
        rows.append(row | {"length_ratio": float(length.sum() / references[:, 1].sum())})
    return rows


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, len(_PANELS))
    for panel, (name, title) in zip(axes[0], _PANELS.items(), strict=True):
        for method in distinct(rows, "method"):
            figures.curve(panel, where(rows, method=method), "k", name, method)
        figures.log_x(panel, distinct(rows, "k"), "beam width")
        panel.set_title(title)
    return figures.with_legend(figure)
