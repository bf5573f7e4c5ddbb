"""Variance × time of an estimate under a budget, beside independent and arithmetic sampling.

Jobs are named "spread WORKLOAD TEMPERATURE" and "time WORKLOAD". Only the second kind needs an idle
machine.
"""

import functools
import warnings
from typing import Any

import numpy as np

import cpsbs_jax
from benchmarks import efficiency_results, samplers
from benchmarks.measuring import Row, in_fresh_process, timed
from benchmarks.settings import PEERS, Settings
from benchmarks.store import Store
from benchmarks.workloads import BUDGET, Workload, workloads
from cpsbs_jax import Model

# A peer's batch sizes, in inputs of BUDGET samples each. They are tried on so many inputs.
_BATCHES, _TRIED_ON = (1, 4), 4


def run(settings: Settings) -> list[Row]:
    store, every = Store(settings.folder, "efficiency"), list(workloads(settings))
    for work in every:
        wanted = [t for t in work.temperatures if settings.wants(f"spread {work.name} {t}")]
        if wanted:
            in_fresh_process(_spreads, store, work, wanted)
        if settings.wants(f"time {work.name}"):
            for system in ("ours", *PEERS):
                store.measure(f"time {work.name} {system}", in_fresh_process, _times, system, work)
    return efficiency_results.report(store, every)


def _spreads(store: Store, work: Workload, temperatures: list[float]) -> None:
    model = work.load()
    for temperature in temperatures:
        for system, runs in (("budget", work.runs), ("arithmetic", work.arithmetic_runs)):
            for seed in range(runs):
                name = f"spread {work.name} {temperature} {system} {seed}"
                store.measure(name, _ours, system, model, work, temperature, seed)


def _ours(system: str, model: Model, work: Workload, temperature: float, seed: int) -> list:
    """For each input: under a budget, the estimate and its interval; or else every value."""
    warnings.simplefilter("ignore", UserWarning)
    options: dict[str, Any] = {"temperature": temperature, "seed": seed}
    options["max_new_tokens"] = work.max_new_tokens
    if system == "budget":
        references = [own for _, own in work.pairs]
        found = cpsbs_jax.estimate(
            model, work.sources, references, metric=work.metric, budget=BUDGET, **options
        )
        return [[each.estimate, *(each.interval or ())] for each in found]
    samples = cpsbs_jax.sample(model, work.sources, method=system, k=BUDGET, **options)
    return [work.values(s.line, [h.text for h in s.hypotheses]).tolist() for s in samples]


def _times(system: str, work: Workload) -> dict[str, dict[str, float]]:
    """Seconds for each input, by system and temperature, with the metric and without compiling."""
    work = work.first(work.timed)
    model, calls = work.load(), {}
    if system == "ours":
        for name in ("budget", "ancestral", *["arithmetic"] * bool(work.arithmetic_runs)):
            calls[name] = functools.partial(_ours, name, model, work, seed=0)
            calls[name](temperature=0.01)
    else:
        draw = samplers.sampler(system, model, work)
        few = functools.partial(_peer, draw, model, work.first(_TRIED_ON), temperature=0.7)
        best = min(_BATCHES[::-1], key=lambda batch: timed(functools.partial(few, batch))[0])
        calls[system] = functools.partial(_peer, draw, model, work, best)
    return {
        name: {
            str(t): timed(functools.partial(call, temperature=t))[0] / len(work.pairs)
            for t in work.temperatures
        }
        for name, call in calls.items()
    }


def _peer(
    draw: samplers.Draw, model: Model, work: Workload, batch: int, temperature: float
) -> list[float]:
    inputs = model.encode_sources(work.sources)
    order, means = sorted(range(len(inputs)), key=lambda i: len(inputs[i])), []
    for start in range(0, len(order), batch):
        part = order[start : start + batch]
        texts = list(map(model.text, draw([inputs[i] for i in part], temperature)))
        for n, i in enumerate(part):
            means.append(float(np.mean(work.values(i + 1, texts[n * BUDGET : (n + 1) * BUDGET]))))
    return means
