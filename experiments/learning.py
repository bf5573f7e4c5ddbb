"""Each loss after a likelihood warm start, for a small Transformer on a synthetic task."""

import functools
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cpsbs_jax
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.model import Model
from cpsbs_jax.grading.metrics import text_metric
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.updates import Training
from experiments import figures, tiny
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, where

PAIRS, BATCH, TOKENS, POINTS = 4000, 16, 12, 4
WARM_RATE, RATE = 3e-3, 3e-4
REWARDS = {"expected": "expected BLEU of a sample", "beam": "BLEU of beam search"}
_COLOURS = {
    "likelihood": "#444444",
    "grpo": "#2ca02c",
    "minimum_risk": "#0b7a75",
    "beam_margin": "#7b2d8b",
    "soft_beam": "#c98a00",
    "actor_critic": "#b23a48",
}


def cells(settings: Settings) -> list[Row]:
    """`repeats` is the number of seeds."""
    return grid(loss=settings.losses, seed=range(settings.seed, settings.seed + settings.repeats))


def measure(lab: Lab, loss: str, seed: int) -> Row:
    steps = lab.settings.steps
    job = job_of(warm_start(seed, lab.settings.warm_steps), loss, RATE, seed, steps // 2)
    state, curve = job.start(), []
    for point in np.linspace(0, steps, POINTS + 1).round():
        while state.step < point:
            state = job.advance(state)[0]
        curve.append({"step": state.step} | rewards(job.model_at(state), lab.settings.held_out))
    return {"curve": curve}


def job_of(
    model: Model,
    loss: str,
    rate: float,
    seed: int,
    critic_warmup: int = 0,
    soft_temperature: float = 1.0,
) -> Training:
    given = {"loss": loss, "learning_rate": rate, "batch_size": BATCH, "max_new_tokens": TOKENS}
    of_loss: dict[str, Row] = {
        "actor_critic": {"critic_warmup": critic_warmup},
        "soft_beam": {"soft_temperature": soft_temperature},
    }
    options = TrainOptions.of(given | {"seed": seed} | of_loss.get(loss, {}))
    return Training(model, examples_of(*tiny.pairs(PAIRS, seed=0)) or [], options)


@functools.cache
def warm_start(seed: int, steps: int) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        model = cpsbs_jax.load(tiny.write_checkpoint(Path(folder), seed, width=32, layers=2))
    job = job_of(model, "likelihood", WARM_RATE, seed)
    state = job.start()
    for _ in range(steps):
        state = job.advance(state)[0]
    return job.model_at(state)


def rewards(model: Model, count: int, seed: int = 1) -> Row:
    seen = set(tiny.pairs(PAIRS, seed=0)[0])
    fresh = [pair for pair in zip(*tiny.pairs(2 * count, seed), strict=True) if pair[0] not in seen]
    sources, targets = map(list, zip(*fresh[:count], strict=True))
    options: dict = {"k": 4, "max_new_tokens": TOKENS, "batch_size": BATCH}
    estimates = cpsbs_jax.estimate(model, sources, targets, metric="bleu", repeats=2, **options)
    bleu, found = text_metric("bleu"), cpsbs_jax.sample(model, sources, method="beam", **options)
    beam = np.mean(
        [bleu([s.best], Example(s.line, references=[targets[s.line - 1]])) for s in found]
    )
    return {"expected": cpsbs_jax.corpus_means(estimates)[0].estimate, "beam": float(beam)}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """Held-out rewards, and their gains over the warm start: the seeds' mean and range."""
    rows = []
    for loss in distinct(records, "loss"):
        curves = [record["curve"] for record in where(records, loss=loss)]
        for i, point in enumerate(curves[0]):
            rows.append({"loss": loss, "step": point["step"]})
            for name in REWARDS:
                start, now = (np.array([curve[j][name] for curve in curves]) for j in (0, i))
                rows[-1] |= with_range(name, now) | with_range(f"{name}_gain", now - start)
    return rows


def with_range(name: str, values: np.ndarray) -> Row:
    return {name: values.mean(), f"{name}_low": values.min(), f"{name}_high": values.max()}


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, 2)
    for panel, (name, title) in zip(axes[0], REWARDS.items(), strict=True):
        for loss in distinct(rows, "loss"):
            figures.curve(panel, where(rows, loss=loss), "step", name, loss, color=_COLOURS[loss])
        panel.set(title=f"held-out {title}", xlabel="steps after the warm start")
    return figures.with_legend(figure)
