"""Expected BLEU before and after training a real checkpoint, on held-out and training pairs."""

import numpy as np
from matplotlib.figure import Figure

import cpsbs_jax
from cpsbs_jax.backends.model import Model
from cpsbs_jax.tasks.train import Training
from cpsbs_jax.tasks.train_options import TrainOptions
from experiments import figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import grid, mean_band

_TRAINING_PAIRS = 8


def cells(settings: Settings) -> list[Row]:
    return grid(loss=["none", *settings.losses]) if settings.losses else []


def measure(lab: Lab, loss: str) -> Row:
    """Trains with the command's defaults on all but the last `held_out` lines."""
    settings, model = lab.settings, lab.model
    cut = len(lab.sources) - settings.held_out
    if cut < 1:
        raise ValueError("--held_out leaves no line to train on")
    if loss != "none":
        options = TrainOptions(loss, seed=settings.seed, max_new_tokens=settings.max_new_tokens)
        job = Training(model, lab.sources[:cut], lab.references[:cut], options)
        state = job.start()
        for _ in range(settings.steps):
            state = job.advance(state)[0]
        model = job.model_at(state)
    places = [*range(min(cut, _TRAINING_PAIRS)), *range(cut, len(lab.sources))]
    scores = _expected_bleu(lab, model, places)
    return {"training": scores[: -settings.held_out], "held_out": scores[-settings.held_out :]}


def _expected_bleu(lab: Lab, model: Model, places: list[int]) -> list[float]:
    settings = lab.settings
    sources, references = [lab.sources[i] for i in places], [lab.references[i] for i in places]
    options = {name: getattr(settings, name) for name in ("repeats", "seed", "max_new_tokens")}
    found = cpsbs_jax.estimate(
        model, sources, references, metric="bleu", k=settings.ks[0], **options
    )
    return [record.estimate for record in found]


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """Intervals are over the sentences; that of a gain pairs each with its value before."""
    return [
        {"loss": record["loss"], "pairs": part}
        | mean_band("bleu", record[part])
        | mean_band("gain", np.subtract(record[part], records[0][part]))
        for record in records
        for part in ("held_out", "training")
    ]


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, 1)
    trained = [row for row in rows if row["loss"] != "none"]
    names = [f"{row['loss']}, {row['pairs'].replace('_', '-')} pairs" for row in trained]
    gains, errors = zip(*((r["gain"], r["gain_high"] - r["gain"]) for r in trained), strict=True)
    axes[0, 0].errorbar(gains, names, xerr=errors, fmt="o", color="black")
    axes[0, 0].axvline(0, color="grey")
    axes[0, 0].set(xlabel="gain in expected BLEU", ymargin=0.5)
    return figure
