"""The error in a constraint's probability, at equal numbers of sequences.

Each constraint ends with a stop string. The prompts and patterns are model-written.
"""

import functools
import warnings
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row
from benchmarks.particles import Particles
from benchmarks.settings import Settings
from benchmarks.store import Store, publish
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from cpsbs_jax.targets.constraints import lookahead
from cpsbs_jax.targets.target import Target

MODEL = "distilbert/distilgpt2"
BUDGET, TRIALS, STEPS = 64, 20, 10
_REFERENCE_BUDGET = 32 * BUDGET
_THRESHOLDS = {"smc": 0.5}
_TRUSTS, _TUNING_TRIALS = (0.0, 0.25, 0.5, 0.75), 10


class Event(NamedTuple):
    prompt: str
    regex: str
    stop: str = "."

    @property
    def options(self) -> dict[str, Any]:
        return {"regex": self.regex, "stop": self.stop, "max_new_tokens": STEPS, "cut": "wrong"}


EVENTS = {
    "a place": Event("He was born in", "( [A-Z][a-z]+){1,2}", ","),
    "no letter e": Event("She opened the door and", "[a-df-z ]+"),
    "five short words": Event("The old man said that", "( [a-z]{1,4}){5}"),
    "names an elephant": Event("At the zoo we saw", "[a-z ]* elephant[a-z ]*"),
    "five words in s": Event("The children", "( s[a-z]+){5}"),
}
TUNING_EVENTS = {
    "four long words": Event("The report describes", "( [a-z]{7,}){4}"),
    "ends in rain": Event("We stayed at home because", "[a-z ]* rain"),
    "three words in b": Event("In the kitchen there is a", "( b[a-z]+){3}"),
}


def run(settings: Settings) -> list[Row]:
    """Each error is the RMSE over the probability. Rejection sampling's is by its formula."""
    store, rows = Store(settings.folder, "rare_events"), []
    for name, event in EVENTS.items():
        (reference,) = store.measure(f"{name} reference", _ours, event, _REFERENCE_BUDGET, 1, 1)
        truth, truth_error = reference[:2]
        ours = np.array(store.measure(f"{name} ours", _ours, event, BUDGET, TRIALS))
        errors = {"rejection": float(np.sqrt((1 - truth) / (BUDGET * truth)))}
        for rival, found in store.measure(f"{name} rivals", _rivals, event).items():
            errors[rival] = _relative_error(np.array(found), truth)
        error = _relative_error(ours[:, 0], truth)
        row: Row = {"constraint": name, "probability": truth}
        row |= {"reference error": truth_error / truth, **errors, "ours": error}
        row["over best rival"] = error / min(errors.values())
        row["coverage"] = float(((ours[:, 2] <= truth) & (truth <= ours[:, 3])).mean())
        needed = 2 * NORMAL_QUANTILE * error * truth
        row["width over needed"] = float(np.median(ours[:, 3] - ours[:, 2]) / needed)
        rows.append(row)
    publish("rare_events", rows)
    return rows


def tune(settings: Settings) -> list[Row]:
    """The spread of the estimate's logarithm for each `lookahead.TRUST`, on other constraints."""
    store, rows = Store(settings.folder, "look_ahead"), []
    for name, event in TUNING_EVENTS.items():
        row: Row = {"constraint": name}
        for trust in _TRUSTS:
            with mock.patch.object(lookahead, "TRUST", trust):
                found = store.measure(f"{name} {trust}", _ours, event, BUDGET, _TUNING_TRIALS)
            row[f"trust {trust}"] = float(np.log(np.array(found)[:, 0]).std(ddof=1))
        rows.append(row)
    return rows


@functools.cache
def _model() -> cpsbs_jax.Model:
    return cpsbs_jax.load(MODEL)


def _ours(event: Event, budget: int, trials: int, seed: int = 0) -> list[list[float]]:
    """Each trial's estimate, standard error and interval."""
    warnings.simplefilter("ignore", UserWarning)
    prompts = [event.prompt] * trials
    found = cpsbs_jax.estimate(_model(), prompts, budget=budget, seed=seed, **event.options)
    return [[each.estimate, each.std_error, *(each.interval or ())] for each in found]


class _WithNoLookAhead(System):
    def target(self, example: Example) -> Target:
        guided = super().target(example)
        assert guided.constraint is not None
        flat = np.zeros(guided.constraint.log_lookahead.shape, np.float32)
        return guided.replace(constraint=guided.constraint.replace(log_lookahead=flat))


def _rivals(event: Event) -> dict[str, list[float]]:
    """They have no look-ahead, but they too mask tokens after which no accepted text fits."""
    system = _WithNoLookAhead(_model(), Distribution(**event.options), Resources())
    (example,), found = system.read(examples_of([event.prompt]) or []), {}
    for name, threshold in _THRESHOLDS.items():
        sampler = KeyedSampler(system, Particles(BUDGET, threshold), [example], TRIALS)
        beams = sampler.draw([Request(example, TRIALS)], Seeds(0))[1].beams
        found[name] = np.exp(np.asarray(beams.log_weight, float)).sum(axis=1).tolist()
    return found


def _relative_error(estimates: np.ndarray, truth: float) -> float:
    return float(np.sqrt(np.mean((estimates / truth - 1) ** 2)))
