"""A real checkpoint before and after training: expected BLEU, and beam search's own scores."""

import itertools
import time

import numpy as np
from matplotlib.figure import Figure

import cpsbs_jax
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.model import Model
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.updates import Training, TrainState
from experiments import corpus_scores, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import grid, mean_band, where

_TRAINING_PAIRS = 8
_BEAM: Row = {"method": "beam", "k": 4, "length_penalty": 1.0}
# The experiment's own names for a loss with options.
_VARIANTS = {"minimum_risk_ancestral": {"loss": "minimum_risk", "method": "ancestral"}}


def cells(settings: Settings) -> list[Row]:
    rates = {"learning_rate": settings.learning_rates} if settings.learning_rates else {}
    runs = grid(loss=settings.losses, **rates)
    return runs and [{"loss": "none"}, *runs]


def measure(lab: Lab, loss: str, **options: float) -> Row:
    """Trains with the command's defaults on all but the last `held_out` lines."""
    settings, model, steps = lab.settings, lab.model, 0
    cut = len(lab.sources) - settings.held_out
    if cut < 1:
        raise ValueError("--held_out leaves no line to train on")
    common: Row = {"seed": settings.seed, "max_new_tokens": settings.max_new_tokens}
    if loss != "none":
        chosen = TrainOptions.of(common | options | _VARIANTS.get(loss, {"loss": loss}))
        job = Training(model, examples_of(lab.sources[:cut], lab.references[:cut]) or [], chosen)
        state = _train(job, settings)
        model, steps = job.model_at(state), state.step
    places = [*range(min(cut, _TRAINING_PAIRS)), *range(cut, len(lab.sources))]
    scores = _expected_bleu(lab, model, places)
    found = cpsbs_jax.sample(model, lab.sources[cut:], **common | _BEAM)
    return {
        "steps": steps,
        "training": scores[: -settings.held_out],
        "held_out": scores[-settings.held_out :],
        "texts": [sample.best for sample in found],
    }


def _train(job: Training, settings: Settings) -> TrainState:
    state = job.start()
    times: list[float] = []
    while True:
        start = time.perf_counter()
        state = job.advance(state)[0]
        times.append(time.perf_counter() - start)
        # The median leaves out the few steps that compile.
        spent = len(times) * np.median(times) if len(times) >= 10 else 0
        if (spent >= settings.seconds) if settings.seconds else state.step == settings.steps:
            return state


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
    rows, before = [], records[0]
    for record, part in itertools.product(records, ("held_out", "training")):
        row: Row = {n: record[n] for n in ("loss", "learning_rate", "steps") if n in record}
        row |= {"pairs": part} | mean_band("bleu", record[part])
        row |= mean_band("gain", np.subtract(record[part], before[part]))
        # A run that version 0.1 began has no texts.
        if part == "held_out" and "texts" in before:
            scores = corpus_scores.compare(lab, before["texts"], record["texts"])
            row |= {f"beam_{name}": value for name, value in scores.items()}
        rows.append(row)
    return rows


def draw(rows: list[Row]) -> Figure:
    before, *trained = where(rows, pairs="held_out")
    names = [
        ", ".join(str(row[n]) for n in ("loss", "learning_rate") if n in row) for row in trained
    ]
    titles = {"bleu": "expected BLEU", "beam_bleu": "beam search's BLEU", "beam_chrf": "its chrF"}
    shown = [name for name in titles if name in before]
    figure, axes = figures.panels(1, len(shown), sharey=True)
    for panel, name in zip(axes[0], shown, strict=True):
        panel.plot([row[name] - before[name] for row in trained], names, "o", color="black")
        panel.axvline(0, color="grey")
        panel.set(xlabel=f"held-out gain in {titles[name]}", ymargin=0.2)
    return figure
