"""The AUROC of the top answer's probability as a sign that it is right."""

import warnings
from typing import Any

import numpy as np
from scipy import stats

import cpsbs_jax
from benchmarks.measuring import Row
from benchmarks.settings import Settings
from benchmarks.store import Store, publish
from benchmarks.workloads import FLAN
from experiments.tables import bootstrap_band, resamples

_QUESTIONS, _SAMPLES = 600, 16


def run(settings: Settings) -> list[Row]:
    store, rows = Store(settings.folder, "confidence"), []
    for method in ("pivotal", "ancestral"):
        chance, right = np.array(store.measure(method, _top_answers, settings, method)).T
        resampled = [auroc(chance[each], right[each]) for each in resamples(len(right))]
        row: Row = {"method": method, "majority right": float(right.mean())}
        rows.append(row | bootstrap_band("auroc", auroc(chance, right), np.array(resampled)))
    publish("confidence", rows)
    return rows


def _top_answers(settings: Settings, method: str) -> list[tuple[float, bool]]:
    warnings.simplefilter("ignore", UserWarning)
    questions, golds = zip(*settings.asked(_QUESTIONS), strict=True)
    options: dict[str, Any] = {"k": _SAMPLES, "temperature": 0.7, "max_new_tokens": 16}
    samples = cpsbs_jax.sample(cpsbs_jax.load(FLAN), questions, method=method, **options)
    tops = [each.answers[0] for each in cpsbs_jax.answers(references=golds, samples=samples)]
    return [(top["probability"], bool(top["correct"])) for top in tops]


def auroc(scores: np.ndarray, right: np.ndarray) -> float:
    """The chance that a right answer outscores a wrong one. A tie counts half."""
    of_right, of_wrong = scores[right > 0].round(6), scores[right == 0].round(6)
    return stats.mannwhitneyu(of_right, of_wrong).statistic / of_right.size / of_wrong.size
