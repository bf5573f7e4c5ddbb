"""(Reported half-width)² × time of each input's estimate under a budget, beside plain sampling.

Jobs are named "spread WORKLOAD" and "time WORKLOAD". Only the second kind needs an idle machine.
"""

import functools
import warnings
from typing import Any

import cpsbs_jax
from benchmarks import efficiency_results, samplers
from benchmarks.measuring import Row, in_fresh_process, timed
from benchmarks.settings import Settings
from benchmarks.store import Store
from benchmarks.workloads import Workload, workloads
from cpsbs_jax import Model


def run(settings: Settings) -> list[Row]:
    store, every = Store(settings.folder, "efficiency"), list(workloads(settings))
    for work in every:
        if settings.wants(f"spread {work.name}"):
            in_fresh_process(_spreads, store, work)
        if settings.wants(f"time {work.name}"):
            store.measure(f"time {work.name} ours", in_fresh_process, _times, work)
            peer = samplers.peer_seconds, work, work.budget
            store.measure(f"time {work.name} ctranslate2", in_fresh_process, *peer)
    return efficiency_results.report(store, every)


def _spreads(store: Store, work: Workload) -> None:
    model = work.load()
    for temperature in work.temperatures:
        for system, runs in efficiency_results.runs_of(work).items():
            for seed in range(runs):
                name = f"spread {work.name} {temperature} {system} {seed}"
                store.measure(name, _ours, system, model, work, temperature, seed)


def _ours(system: str, model: Model, work: Workload, temperature: float, seed: int) -> list:
    """For each input, the estimate and its interval."""
    warnings.simplefilter("ignore", UserWarning)
    options: dict[str, Any] = {"temperature": temperature, "seed": seed}
    options["max_new_tokens"] = work.max_new_tokens
    if system == "budget":
        options |= work.grading
        found = cpsbs_jax.estimate(
            model, work.sources, work.references, budget=work.budget, **options
        )
    else:
        samples = cpsbs_jax.sample(model, work.sources, method=system, k=work.budget, **options)
        found = cpsbs_jax.estimate(references=work.references, samples=samples, **work.grading)
    return [[each.estimate, *(each.interval or ())] for each in found]


def _times(work: Workload) -> dict[str, dict[str, float]]:
    """Seconds for each input, by system and temperature, with the metric and without compiling."""
    work, found = work.first(work.timed), {}
    model = work.load()
    for system in efficiency_results.runs_of(work):
        call = functools.partial(_ours, system, model, work, seed=0)
        call(temperature=1e-4)
        found[system] = {
            str(t): timed(functools.partial(call, temperature=t))[0] / len(work.pairs)
            for t in work.temperatures
        }
    return found
