"""Fits the control variates' coefficients for the built-in metrics, and writes them."""

import json
from pathlib import Path

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row
from benchmarks.settings import Settings
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.estimators.controls import coefficients, features
from cpsbs_jax.estimators.controls.matching import Reference
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.grading.metrics import text_metric
from cpsbs_jax.strategies.thrifty import Allowance

METRICS = ("bleu", "chrf", "wer")
TEMPERATURES = (0.3, 0.7, 1.0)
_LINES, _K, _WORDS, _REFERENCE_SIZE = 96, 32, range(8, 26), 128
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
        fitted[metric] = dict(zip(coefficients.NAMES, every, strict=True))
        halves = [_fit([lines[i::2] for lines in found.values()], metric) for i in (1, 0)]
        row: Row = {"metric": metric}
        for temperature, lines in found.items():
            left = [y[metric] - x @ halves[i % 2] for i, (x, y) in enumerate(lines)]
            before = sum(y[metric] @ y[metric] for _, y in lines)
            row[f"gain at τ = {temperature}"] = before / sum(y @ y for y in left)
        rows.append(row)
    file = Path(coefficients.__file__).with_suffix(".json")
    file.write_text(json.dumps(fitted, indent=2) + "\n", encoding="utf-8")
    return rows


def _collect(
    model: cpsbs_jax.Model, pairs: list[tuple[str, str]], temperature: float
) -> list[Line]:
    options = DecodeOptions(k=_K, temperature=temperature, max_new_tokens=96)
    inputs = Inputs(model, examples_of([a for a, _ in pairs], [b for _, b in pairs]) or [], options)
    strategy = features.Controlled(_K, sizes=features.token_sizes(model.token_bytes), compares=True)
    ids = [model.encode_target(reference, end_token=False) for _, reference in pairs]
    references = [Reference.of(own, model.token_bytes, _REFERENCE_SIZE) for own in ids]
    whole = Allowance(np.zeros(1, np.float32), np.zeros((1, 0, 1), np.int32))
    requests = [Request(n, 1, (whole, own.for_runs(1))) for n, own in enumerate(references, 1)]
    lines = []
    for line, outputs in sorted(sampler_for(inputs, strategy, 1).draw(requests).items()):
        draws = outputs.evidence.draws
        if draws.drawn.sum() < 2:
            continue
        report = {name: np.asarray(own) for name, own in outputs.beams.report["own"].items()}
        sums, values = coefficients.scaled(report, temperature, len(ids[line - 1])), {}
        for name in METRICS:
            found = np.zeros(outputs.valid.shape)
            found[outputs.valid] = text_metric(name)(outputs.texts, inputs.examples[line - 1])
            values[name] = _centred(draws, found)
        lines.append((_centred(draws, sums), values))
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
