"""The variance of the minimum-risk gradient against K, on an enumerable model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from cpsbs_jax import Strategy, Target, sequence_log_probs
from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.training import MinimumRisk, Rollouts
from experiments import exact, figures
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, mean_band, where

TOY = ToyDecoder(vocabulary=5, depth=4)
REPEATS = 2


def exact_gradient(toy: ToyDecoder, params: Array, temperature: float) -> np.ndarray:
    """∇ of −Σ p(y)·reward(y) over every sequence."""
    sequences = list(toy.enumerate(params))
    tokens, length = exact.padded(sequences, toy.depth), np.array(list(map(len, sequences)))

    def risk(params: Array) -> Array:
        inputs, target = jnp.zeros((1, toy.vocabulary)), Target(temperature)
        log_prob = sequence_log_probs(toy, params, inputs, tokens[None], length[None], target)[0]
        return -(jnp.exp(log_prob) * exact.matches(tokens)).sum()

    return np.asarray(jax.grad(risk)(params))


def sampled_gradients(
    loss: MinimumRisk, toy: ToyDecoder, params: Array, strategy: Strategy, trials: int, seed: int
) -> np.ndarray:
    """Independent gradients [trials, ...], each from REPEATS runs."""
    temperature = 1.0 if loss.temperature is None else loss.temperature
    beams = exact.toy_runs(toy, params, strategy, temperature, trials * REPEATS, seed)
    beams = jax.tree.map(lambda leaf: leaf.reshape(trials, 1, REPEATS, *leaf.shape[1:]), beams)
    inputs = jnp.zeros((trials, 1, toy.vocabulary))
    batches = Rollouts.of(inputs, beams, jnp.asarray(exact.matches(beams.tokens)))
    return np.asarray(each_gradient(loss, params, batches))


@functools.partial(jax.jit, static_argnums=0)
def each_gradient(loss: MinimumRisk, params: Array, batches: Rollouts) -> Array:
    return jax.vmap(jax.grad(loss), (None, 0))(params, batches)


def cells(settings: Settings) -> list[Row]:
    return grid(k=settings.ks, method=settings.methods, temperature=settings.temperatures)


def measure(lab: Lab, k: int, method: str, temperature: float) -> Row:
    params, loss = TOY.init(jax.random.key(0)), MinimumRisk(TOY, temperature)
    trials, seed = lab.settings.trials, lab.settings.seed
    gradients = sampled_gradients(loss, TOY, params, METHODS[method](k), trials, seed)
    truth = exact_gradient(TOY, params, temperature)
    return {"errors": (((gradients - truth) ** 2).sum(axis=(1, 2)) / (truth**2).sum()).tolist()}


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """E|ĝ − g|² / |g|², and its ratio to that of independent samples."""
    rows = []
    for record in records:
        row = {name: record[name] for name in ("temperature", "k", "method")}
        plain = where(records, **row | {"method": "ancestral"})
        row |= mean_band("variance", record["errors"])
        if plain:
            row["ratio"] = row["variance"] / np.mean(plain[0]["errors"])
        rows.append(row)
    return rows


def draw(rows: list[Row]) -> Figure:
    temperatures = distinct(rows, "temperature")
    figure, axes = figures.panels(1, len(temperatures))
    for panel, temperature in zip(axes[0], temperatures, strict=True):
        for method in distinct(rows, "method"):
            own = where(rows, method=method, temperature=temperature)
            figures.curve(panel, own, "k", "variance", method)
        figures.log_x(panel, distinct(rows, "k"), "K")
        panel.set(
            title=f"temperature {temperature:g}", yscale="log", ylabel="variance / |gradient|²"
        )
    return figures.with_legend(figure)
