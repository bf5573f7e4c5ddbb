"""Whether time follows the work: a shared start, a limit that no output reaches, processors."""

import functools
import warnings

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row, fastest, in_fresh_process, timed
from benchmarks.settings import Settings
from benchmarks.systems import without_end_token
from benchmarks.workloads import FLAN, SMOL
from cpsbs_jax.common import hardware

_PROMPTS, _PROMPT_TOKENS, _SHARED_TOKENS = 16, 500, 480
_QUESTIONS, _LIMITS = 32, (64, 4096)


def shared_start(settings: Settings) -> list[Row]:
    """Random prompts, with one token of output, so that reading them is all of the work."""
    model, rng = cpsbs_jax.load(SMOL), np.random.default_rng(0)
    warnings.simplefilter("ignore", UserWarning)
    seconds = {}
    for shared in (0, _SHARED_TOKENS):
        prompts = rng.integers(model.vocabulary, size=(_PROMPTS, _PROMPT_TOKENS))
        prompts[:, :shared] = prompts[0, :shared]
        call = functools.partial(
            cpsbs_jax.sample, model, prompts.tolist(), method="pivotal", k=4, max_new_tokens=1
        )
        seconds[shared] = fastest(call, 2)  # the first try compiles
    return [
        {"tokens shared": shared, "seconds": own, "over none": own / seconds[0]}
        for shared, own in seconds.items()
    ]


def processors(settings: Settings) -> list[Row]:
    """A step at K = 10 with the four built-in processors, and with none. No output ends early."""
    warnings.simplefilter("ignore", UserWarning)
    model, sources = without_end_token(cpsbs_jax.load(settings.model)), settings.sentences(8)
    four = {
        "min_new_tokens": 8,
        "no_repeat_ngram_size": 3,
        "repetition_penalty": 1.2,
        "min_p": 1e-4,
    }
    sample = functools.partial(
        cpsbs_jax.sample, model, sources, k=10, max_new_tokens=settings.steps
    )
    calls = {"none": sample, "four": functools.partial(sample, **four)}  # type: ignore[arg-type]
    # In turns, so that a change in the machine's speed falls on both. The first turn compiles.
    turns = [[timed(call)[0] for call in calls.values()] for _ in range(5)]
    steps = np.min(turns, axis=0) * 1000 / len(sources) / settings.steps
    return [
        {"processors": name, "ms a step": own, "over none": own / steps[0]}
        for name, own in zip(calls, steps.tolist(), strict=True)
    ]


def generous_limit(settings: Settings) -> list[Row]:
    questions = [question for question, _ in settings.asked(_QUESTIONS)]
    return [in_fresh_process(_under_limits, name, questions) for name in ("cpu", "accelerator")]


def _under_limits(tuning: str, questions: list[str]) -> Row:
    hardware.chosen = hardware.CPU if tuning == "cpu" else hardware.ACCELERATOR
    warnings.simplefilter("ignore", UserWarning)
    ask = functools.partial(
        cpsbs_jax.sample, cpsbs_jax.load(FLAN), method="pivotal", k=4, temperature=0.3
    )
    # An answer that repeats itself for ever is no short answer. A blank keeps the others' keys.
    found = ask(questions, max_new_tokens=_LIMITS[0])
    short = [each.source if all(h.finished for h in each.hypotheses) else "" for each in found]
    row: Row = {"tuning": tuning, "questions": len(short) - short.count("")}
    for limit in _LIMITS:
        call = functools.partial(ask, short, max_new_tokens=limit)
        row[f"seconds at {limit}"] = fastest(call, 3)  # the first try compiles
    low, high = (row[f"seconds at {limit}"] for limit in _LIMITS)
    return row | {"ratio": high / low}
