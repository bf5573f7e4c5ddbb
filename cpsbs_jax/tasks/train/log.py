"""A training run's log, and what it shows to be wrong with the run."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from cpsbs_jax.records.words import cut_outputs

# From this share of a step's outputs on, the user hears of it at once.
MUCH_CUT = 0.25
NO_SIGNAL = "all of an input's outputs got the same reward"
ADVICE = "check the reward, or raise k or the temperature"


class Entry(TypedDict, total=False):
    """One line of log.jsonl: a step's figures, or the held-out score after a step."""

    step: int
    loss: float
    reward: float
    kl: float
    entropy: float
    cut: float
    no_signal: float
    unfinished: int
    held_out: float | None
    interval: Sequence[float | None] | None


def is_stuck(log: Sequence[Entry], patience: int) -> bool:
    """Whether the last steps had no signal, and not because the model has learnt its task."""
    if log[-1].get("no_signal") != 1:
        return False
    steps = [entry for entry in log if "no_signal" in entry]
    last = steps[-patience:]
    if len(last) < patience or any(entry["no_signal"] < 1 for entry in last):
        return False
    first = [entry for entry in steps if entry["no_signal"] < 1][:patience]
    return not first or _mean_reward(last) <= _mean_reward(first)


def _mean_reward(steps: Sequence[Entry]) -> float:
    return fmean(entry["reward"] for entry in steps)


def closing_warnings(log: Sequence[Entry]) -> list[str]:
    warnings = []
    if cut := sum(entry.get("unfinished", 0) for entry in log):
        warnings.append(cut_outputs(cut))
    if all(entry.get("no_signal") == 1 for entry in log if "loss" in entry):
        warnings.append(f"no step had any signal, as {NO_SIGNAL}; {ADVICE}")
    return warnings
