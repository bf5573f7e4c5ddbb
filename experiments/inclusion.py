"""The error of the two estimates of an inclusion probability against M, beside their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from cpsbs_jax import Target
from cpsbs_jax.estimators import hindsight_log_inclusion
from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.strategies import CPSBS
from experiments import exact, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, mean_band, where

TOY = ToyDecoder(vocabulary=3, depth=3)
K = 2
# Of the sequences of full length: an early end has π near its one step's, which hindsight knows.
RANKS = {"likeliest": 0, "middling": 5, "rarest": -1}
_COLOURS = {"frequency": figures.COLOURS["ancestral"], "hindsight": figures.COLOURS["cpsbs"]}


def cells(settings: Settings) -> list[Row]:
    return grid(sequence=RANKS, estimator=_COLOURS)


def measure(lab: Lab, sequence: str, estimator: str) -> Row:
    settings, temperature = lab.settings, lab.settings.temperatures[0]
    params = TOY.init(jax.random.key(0))
    log_probs = TOY.enumerate(params, temperature)
    full = sorted((y for y in log_probs if len(y) == TOY.depth), key=lambda y: -log_probs[y])
    tokens, runs = full[RANKS[sequence]], exact.every_run(log_probs, K)
    pi, count = exact.inclusion(runs, tokens), settings.trials * max(settings.inclusion_runs)
    if estimator == "frequency":
        beams = exact.toy_runs(TOY, params, CPSBS(K), temperature, count, settings.seed)
        terms, bound = np.equal(beams.tokens, tokens).all(axis=-1).any(axis=-1), pi - pi**2
    else:
        keys = jax.random.split(jax.random.key(settings.seed), (1, count, 1))
        forced = jnp.tile(jnp.array(tokens), (1, count, 1))
        inputs, target = jnp.zeros((1, TOY.vocabulary)), Target(temperature)
        terms = np.exp(hindsight_log_inclusion(TOY, params, inputs, keys, CPSBS(K), forced, target))
        # Var(1/π̂) ≤ (r − 1)/(M·π²) for r = max ∏π_t / π, and Var(π̂) is π⁴ times that.
        bound = (max(results.get(tokens, 0) for _, results in runs) / pi - 1) * pi**2
    table = terms.reshape(settings.trials, -1).astype(np.float64)
    estimates = {m: table[:, :m].mean(axis=1).tolist() for m in settings.inclusion_runs}
    return {"exact": pi, "variance_formula": bound, "estimates": estimates}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """The mean squared error of π̂ as a share of π², and what the formula gives for it."""
    rows = []
    for record in records:
        pi = record["exact"]
        for runs, estimates in record["estimates"].items():
            row = {name: record[name] for name in ("sequence", "estimator", "exact")}
            row |= {"m": int(runs), "mean": float(np.mean(estimates))}
            row |= mean_band("squared_error", (np.array(estimates) / pi - 1) ** 2)
            rows.append(row | {"formula": record["variance_formula"] / int(runs) / pi**2})
    return rows


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, len(RANKS), sharey=True)
    axes[0, 0].set(yscale="log", ylabel="squared error of the estimate / π²")
    for panel, sequence in zip(axes[0], RANKS, strict=True):
        for estimator, colour in _COLOURS.items():
            own = where(rows, sequence=sequence, estimator=estimator)
            figures.curve(panel, own, "m", "squared_error", estimator, color=colour)
            label = f"{estimator}: " + ("formula" if estimator == "frequency" else "upper bound")
            figures.curve(panel, own, "m", "formula", label, color=colour, ls=":", marker="")
        figures.log_x(panel, distinct(rows, "m"), "M")
        panel.set_title(f"{sequence} sequence, π = {own[0]['exact']:.2g}")
    return figures.with_legend(figure)
