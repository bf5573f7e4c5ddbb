"""The time and the tokens that `corpus_error` takes, beside equal, independent sampling.

Jobs are named "spread WORKLOAD" and "time WORKLOAD". Only the second kind needs an idle machine.
"""

import functools
import math
import warnings
from typing import Any

import numpy as np

import cpsbs_jax
from benchmarks import samplers, workloads
from benchmarks.efficiency_results import honesty
from benchmarks.measuring import Row, in_fresh_process, timed
from benchmarks.settings import Settings
from benchmarks.store import Store, publish
from benchmarks.workloads import Workload
from cpsbs_jax import Model
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from experiments.tables import bootstrap_band, resamples

_TIMED_RUNS = 3


def run(settings: Settings) -> list[Row]:
    store, rows = Store(settings.folder, "corpus_error"), []
    cases = (
        (workloads.questions(settings, 200, 16), 0.003),
        (workloads.solutions(settings, 3), 0.04),
    )
    for work, goal in cases:
        if settings.wants(f"spread {work.name}"):
            in_fresh_process(_spreads, store, work, goal)
        runs = [store.get(f"spread {work.name} {seed}") for seed in range(work.runs)]
        if None in runs:
            continue
        row = _row(work, goal, runs)
        if work.name == "questions":
            if settings.wants(f"time {work.name}"):
                peer = samplers.peer_seconds, work, row["independent samples"]
                store.measure(f"time {work.name} ours", in_fresh_process, _times, work, goal)
                store.measure(f"time {work.name} ctranslate2", in_fresh_process, *peer)
            row |= _sooner(store, work)
        rows.append(row)
    if len(rows) == len(cases):
        publish("corpus_error", rows)
    return rows


def _spreads(store: Store, work: Workload, goal: float) -> None:
    model = work.load()
    for seed in range(work.runs):
        store.measure(f"spread {work.name} {seed}", _ours, model, work, goal, seed)


def _ours(model: Model, work: Workload, goal: float, seed: int) -> dict[str, Any]:
    warnings.simplefilter("ignore", UserWarning)
    options: dict[str, Any] = {"temperature": work.temperatures[0], "seed": seed}
    options |= work.grading | {"max_new_tokens": work.max_new_tokens, "corpus_error": goal}
    options["metric"] = [work.metric, "length"]
    found = cpsbs_jax.estimate(model, work.sources, work.references, **options)
    mean, length = found.notes["corpus_means"]
    return {
        "mean": [mean.estimate, *mean.interval],
        # p·(1 − p), which the estimate's own variance would make too small.
        "variances": [own.estimate * (1 - own.estimate) + own.variance for own in found[::2]],
        "length": length.estimate,
        "model_rows": found.notes["model_rows"],
    }


def _times(work: Workload, goal: float) -> list[float]:
    """Of whole runs, pilots included, once their programs are compiled."""
    model = work.load()
    calls = [functools.partial(_ours, model, work, goal, seed) for seed in range(_TIMED_RUNS)]
    return [timed(call)[0] for call in calls + calls][_TIMED_RUNS:]


def _row(work: Workload, goal: float, runs: list[dict[str, Any]]) -> Row:
    """Independent sampling gets the least that would do: Var = Σ p(1 − p) / (samples·inputs²)."""
    means, variances = (np.array([each[name] for each in runs]) for name in ("mean", "variances"))
    reach, inputs = np.abs(means[:, 1:] - means[:, :1]).max(axis=1), len(work.pairs)
    of_input, tokens = variances.mean(axis=0), np.mean([each["model_rows"] for each in runs])
    samples = NORMAL_QUANTILE**2 * of_input.mean() / inputs / goal**2
    share = tokens / (samples * inputs * np.mean([each["length"] for each in runs]))
    resampled = np.array([of_input[own].mean() for own in resamples(inputs)]) / of_input.mean()
    row: Row = {"workload": work.name, "asked": goal, "runs": len(runs), "mean": means[:, 0].mean()}
    row |= {"reach": reach.mean(), "runs within": float((reach <= goal).mean()), "tokens": tokens}
    row |= {"independent samples": math.ceil(samples)}
    row |= bootstrap_band("share of their tokens", share, share / np.maximum(resampled, 1e-9))
    return row | honesty(means[:, None])


def _sooner(store: Store, work: Workload) -> Row:
    ours, peer = (store.get(f"time {work.name} {each}") for each in ("ours", "ctranslate2"))
    if not (ours and peer):
        return {}
    theirs = peer[str(work.temperatures[0])] * len(work.pairs)
    ratios = {"sooner": np.mean, "sooner_low": max, "sooner_high": min}
    row: Row = {"seconds": float(np.mean(ours)), "ctranslate2 seconds": theirs}
    return row | {name: float(theirs / pick(ours)) for name, pick in ratios.items()}  # type: ignore[operator]
