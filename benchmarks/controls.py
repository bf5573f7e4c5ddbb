"""How much control variates narrow each metric's interval, on the same draws."""

import warnings
from typing import Any
from unittest import mock

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row
from benchmarks.settings import Settings
from cpsbs_jax.engines.model import Model
from cpsbs_jax.tasks.pipeline.controls import Controls

_METRICS = ("bleu", "chrf", "wer", "entropy")
_SENTENCES, _WORDS = 16, range(1, 23)


def run(settings: Settings) -> list[Row]:
    """Each figure is the sum of the squared widths with the controls, over that without them."""
    warnings.simplefilter("ignore", UserWarning)
    model, pairs = cpsbs_jax.load(settings.model), settings.pairs(_WORDS)[:_SENTENCES]
    rows: list[Row] = []
    for temperature in (0.3, 0.7, 1.0):
        controlled = _squared_widths(model, pairs, temperature)
        # The product has no switch for this. The draws stay the same, and nothing is taken off.
        with mock.patch.object(Controls, "added", lambda self, example, outputs, values: values):
            plain = _squared_widths(model, pairs, temperature)
        shares = {metric: controlled[metric] / plain[metric] for metric in _METRICS}
        rows.append({"temperature": temperature, **shares})
    return rows


def _squared_widths(
    model: Model, pairs: list[tuple[str, str]], temperature: float
) -> dict[str, float]:
    sources, references = zip(*pairs, strict=True)
    options: dict[str, Any] = {"budget": 64, "temperature": temperature, "max_new_tokens": 64}
    totals = dict.fromkeys(_METRICS, 0.0)
    for record in cpsbs_jax.estimate(model, sources, references, metric=_METRICS, **options):
        if record.line is not None:
            totals[record.metric] += float(np.ptp(np.array(record.interval))) ** 2
    return totals
