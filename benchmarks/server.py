"""SmolLM2 through llama-server: `trunks` beside as many independent requests, and in process.

`llama-server` must be on the PATH. The metric is an answer's length in characters.
"""

import functools
import warnings

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row, timed
from benchmarks.settings import Settings
from benchmarks.store import Store, publish
from benchmarks.workloads import SMOL
from cpsbs_jax import Estimate, Model
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from experiments.tables import bootstrap_band, resamples

_QUESTIONS, _REQUESTS, _RUNS, _TEMPERATURES = 8, 16, 6, (0.3, 0.7, 1.0)
_MOST_TOKENS = 6


def characters(text: str, references: object = ()) -> list[int]:
    return [len(text), len(text) ** 2]


def run(settings: Settings) -> list[Row]:
    from benchmarks import llama  # it needs gguf

    warnings.simplefilter("ignore", UserWarning)
    store, rows = Store(settings.folder, "server"), []
    prompts = [f"Q: {question}\nA:" for question, _ in settings.asked(_QUESTIONS)]
    here = cpsbs_jax.load(SMOL)
    with llama.serving(SMOL) as url:
        there = cpsbs_jax.load(SMOL, server=url)
        for temperature in _TEMPERATURES:
            measure = functools.partial(_measure, prompts, temperature)
            runs = {
                "trunks": store.measure(f"{temperature} trunks", measure, there, "trunks", _RUNS),
                "plain": store.measure(f"{temperature} plain", measure, there, "ancestral", 1),
                "pivotal": store.measure(f"{temperature} pivotal", measure, here, "pivotal", _RUNS),
            }
            rows.append({"temperature": temperature} | _row(**runs))
    publish("server", rows)
    return rows


def _measure(prompts: list[str], temperature: float, model: Model, method: str, runs: int) -> Row:
    def estimate() -> list[Estimate]:
        return cpsbs_jax.estimate(
            model,
            prompts,
            metric=characters,
            method=method,
            k=_REQUESTS,
            repeats=runs,
            temperature=temperature,
            max_new_tokens=_MOST_TOKENS,
            stop="\n",
        )

    seconds, records = timed(estimate)
    return {"values": [each.values for each in records], "seconds": seconds / len(prompts) / runs}


def _row(trunks: Row, plain: Row, pivotal: Row) -> Row:
    ours, theirs = (np.array(each["values"]) for each in (trunks, pivotal))  # [inputs, runs, 2]
    mean, square = np.concatenate([ours, theirs], axis=1).mean(axis=1).T
    independent = (square - mean**2) / _REQUESTS
    served, lock_step = (each[..., 0].var(axis=1, ddof=1) for each in (ours, theirs))
    resampled = np.array([served[i].sum() / independent[i].sum() for i in resamples(len(served))])
    row = bootstrap_band("variance over independent", served.sum() / independent.sum(), resampled)
    row["that of pivotal"] = lock_step.sum() / independent.sum()
    row |= {"seconds": trunks["seconds"], "independent seconds": plain["seconds"]}
    row["gap to in process"] = (ours - theirs)[..., 0].mean()
    return row | {
        "its 95% reach": NORMAL_QUANTILE * np.sqrt((served + lock_step).sum() / _RUNS) / len(served)
    }
