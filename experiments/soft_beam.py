"""The soft beam's temperature and learning rate, on the task and the warm start of `learning`."""

import numpy as np
from matplotlib.figure import Figure

from experiments import figures, learning
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, where


def cells(settings: Settings) -> list[Row]:
    """`repeats` is the number of seeds."""
    return grid(
        temperature=settings.soft_temperatures or [1.0],
        rate=settings.learning_rates or [learning.RATE],
        seed=range(settings.seed, settings.seed + settings.repeats),
    )


def measure(lab: Lab, temperature: float, rate: float, seed: int) -> Row:
    """Gains on pairs that depend on --seed, so that a run with another seed is held out."""
    settings = lab.settings
    start = learning.warm_start(seed, settings.warm_steps)
    job = learning.job_of(start, "soft_beam", rate, seed, soft_temperature=temperature)
    state = job.start()
    for _ in range(settings.steps):
        state = job.advance(state)[0]
    before, after = (
        learning.rewards(model, settings.held_out, settings.seed + 1)
        for model in (start, job.model_at(state))
    )
    return {name: after[name] - before[name] for name in learning.REWARDS}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """The seeds' mean and range."""
    rows = grid(temperature=distinct(records, "temperature"), rate=distinct(records, "rate"))
    for row in rows:
        seeds = where(records, **row)
        for name in learning.REWARDS:
            row |= learning.with_range(f"{name}_gain", np.array([seed[name] for seed in seeds]))
    return rows


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, 2)
    for panel, (name, title) in zip(axes[0], learning.REWARDS.items(), strict=True):
        for rate in distinct(rows, "rate"):
            own = where(rows, rate=rate)
            figures.curve(panel, own, "temperature", f"{name}_gain", f"rate {rate:g}")
        figures.log_x(panel, distinct(rows, "temperature"), "the soft beam's temperature")
        panel.set_title(f"gain in {title}")
    return figures.with_legend(figure)
