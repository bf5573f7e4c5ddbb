"""The least, mean and greatest BLEU within a set, against the set's n-gram diversity."""

import numpy as np
from matplotlib.figure import Figure

import cpsbs_jax
from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.metrics import text_metric
from experiments import figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, mean_band, where

_SUMMARIES: Row = {"minimum": np.min, "mean": np.mean, "maximum": np.max}


def cells(settings: Settings) -> list[Row]:
    """`setting` is a sampler's temperature, or the penalty of diverse beam search."""
    return [
        {"method": method, "setting": setting}
        for method in settings.methods
        for setting in (settings.penalties if method == "diverse_beam" else settings.temperatures)
    ]


def measure(lab: Lab, method: str, setting: float) -> Row:
    """Each figure [sentences, repeats]."""
    options = {"temperature": setting, "repeats": lab.settings.repeats}
    if method == "diverse_beam":
        options = {"diversity_penalty": setting}
    bleu, references, found = text_metric("bleu"), lab.references, []
    for sample in lab.sample(method, k=lab.settings.ks[0], **options):
        texts = [hypothesis.text for hypothesis in sample.hypotheses]
        scores = bleu(texts, Example(sample.line, references=references[sample.line - 1]))
        found.append([cpsbs_jax.diversity(texts), *(f(scores) for f in _SUMMARIES.values())])
    table = np.array(found).T.reshape(4, len(references), -1)
    return dict(zip(("diversity", *_SUMMARIES), table.tolist(), strict=True))


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """Means, with intervals over the sentences."""
    rows = []
    for record in records:
        rows.append({name: record[name] for name in ("method", "setting")})
        for name in ("diversity", *_SUMMARIES):
            rows[-1] |= mean_band(name, np.mean(record[name], axis=1))
    return rows


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, 3, sharey=True)
    axes[0, 0].set_ylabel("sentence BLEU")
    for panel, name in zip(axes[0], _SUMMARIES, strict=True):
        for method in distinct(rows, "method"):
            figures.curve(panel, where(rows, method=method), "diversity", name, method)
        panel.set(title=f"{name} in the set", xlabel="diversity D")
    return figures.with_legend(figure)
