"""Fits the control variates' coefficients for the built-in metrics, and writes them."""

import json
from pathlib import Path

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row
from benchmarks.settings import Settings
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.grading.metrics import text_metric
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.strategies.floor_pivotal import FloorAndWanted
from cpsbs_jax.tasks.pipeline import controls
from cpsbs_jax.tasks.pipeline.controls.features import NAMES

METRICS = ("bleu", "chrf", "wer")
TEMPERATURES = (0.3, 0.7, 1.0)
_LINES, _K, _WORDS = 96, 32, range(8, 26)
_PENALTY = 1e-3
# One line's centred features [n, D], and its centred values [n] for each metric.
Line = tuple[np.ndarray, dict[str, np.ndarray]]


def run(settings: Settings) -> list[Row]:
    """The gain in variance is measured on each half of the lines, with the other half's fit."""
    pairs = settings.pairs(_WORDS)
    pairs = pairs[:: len(pairs) // (_LINES * len(TEMPERATURES))]
    model = cpsbs_jax.load(settings.model)
    found = {
        temperature: _collect(model, pairs[i :: len(TEMPERATURES)][:_LINES], temperature)
        for i, temperature in enumerate(TEMPERATURES)
    }
    fitted, rows = {}, []
    for metric in METRICS:
        every = _fit(list(found.values()), metric).round(4).tolist()
        fitted[metric] = dict(zip(NAMES, every, strict=True))
        halves = [_fit([lines[i::2] for lines in found.values()], metric) for i in (1, 0)]
        row: Row = {"metric": metric}
        for temperature, lines in found.items():
            left = [y[metric] - x @ halves[i % 2] for i, (x, y) in enumerate(lines)]
            before = sum(y[metric] @ y[metric] for _, y in lines)
            row[f"gain at τ = {temperature}"] = before / sum(y @ y for y in left)
        rows.append(row)
    file = Path(controls.__file__).with_name("coefficients.json")
    file.write_text(json.dumps(fitted, indent=2) + "\n", encoding="utf-8")
    return rows


def _collect(
    model: cpsbs_jax.Model, pairs: list[tuple[str, str]], temperature: float
) -> list[Line]:
    system = System(model, Distribution(temperature=temperature, max_new_tokens=96), Resources())
    examples = system.read(examples_of([a for a, _ in pairs], [b for _, b in pairs]) or [])
    variates = controls.Controls(system, examples, set(METRICS))
    whole = FloorAndWanted(np.zeros(1, np.float32), np.zeros((1, 0, 1), np.int32))
    requests = [Request(e, 1, (whole, variates.reference(e).for_runs(1))) for e in examples]
    sampler = KeyedSampler(system, variates.around(Pivotal(_K)), examples, 1)
    drawn, lines = sampler.draw(requests, Seeds(0)), []
    for example in examples:
        outputs = drawn[example.line]
        draws = outputs.runs.draws
        if draws.drawn.sum() < 2:
            continue
        scores = {name: text_metric(name)(outputs.texts, example) for name in METRICS}
        values = {name: _centred(draws, outputs.table_of(scores[name], 0.0)) for name in METRICS}
        lines.append((_centred(draws, variates.scaled(example, outputs)), values))
    return lines


def _centred(draws: Draws, values: np.ndarray) -> np.ndarray:
    """The draws' values [n, ...], such that their squares sum to the estimate's variance."""
    own, unseen = values[draws.drawn], draws.unseen[draws.drawn]
    gaps = own - np.average(own, axis=0, weights=unseen)
    return (gaps.T * np.sqrt(draws.weight[draws.drawn] * unseen)).T


def _fit(groups: list[list[Line]], metric: str) -> np.ndarray:
    """Least squares in which each temperature counts alike."""
    xs, ys = [], []
    for lines in groups:
        y = np.concatenate([values[metric] for _, values in lines])
        xs.append(np.concatenate([x for x, _ in lines]) / np.linalg.norm(y))
        ys.append(y / np.linalg.norm(y))
    x, y = np.concatenate(xs), np.concatenate(ys)
    gram = x.T @ x
    return np.linalg.solve(gram + _PENALTY * np.diag(np.diag(gram) + 1e-12), x.T @ y)
