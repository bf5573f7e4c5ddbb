"""The solver for Inspect against `answers` and against plain epochs, and the time to read a log."""

import dataclasses
import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row, command, in_fresh_process, timed
from benchmarks.settings import Settings
from benchmarks.store import Store, publish
from benchmarks.workloads import FLAN
from cpsbs_jax.engines.loading import DEFAULT_MODEL

if TYPE_CHECKING:
    from inspect_ai.log import EvalLog

_K, _SEEDS = 16, 4
_DISTRIBUTION: dict = {"temperature": 0.7, "max_new_tokens": 16}


@dataclasses.dataclass(frozen=True)
class _Size:
    questions: int = 200
    log_rows: int = 15_000


def run(settings: Settings) -> list[Row]:
    """`--only` takes time, variance and log. With `small` among them, it is a smoke test."""
    is_small = "small" in settings.only
    size = _Size(4, 20) if is_small else _Size()
    store = Store(settings.folder, "inspect_path" + "_small" * is_small)
    parts = {"time": _times, "variance": _variances, "log": _log_times}
    wanted = (part for name, part in parts.items() if settings.wants(name))
    rows = [row for part in wanted for row in part(settings, size, store)]
    if not settings.only:
        publish("inspect_path", rows)
    return rows


def _model(settings: Settings) -> str:
    return FLAN if settings.model == DEFAULT_MODEL else settings.model


def _times(settings: Settings, size: _Size, store: Store) -> list[Row]:
    """In a fresh process each, with the loading of the model and the compiling."""

    def seconds(name: str, *job: object) -> float:
        return store.measure(name, in_fresh_process, *job)

    answers = seconds("answers", _time_of_answers, settings, size)
    rows: list[Row] = [{"figure": "answers, seconds", "value": answers}]
    for at_once in (size.questions, None):
        took = seconds(f"inspect_{at_once}", _time_of_inspect, settings, size, at_once)
        name = f"Inspect with {f'max_samples={at_once}' if at_once else 'its defaults'}, seconds"
        rows.append({"figure": name, "value": took, "ratio": took / answers})
    return rows


def _time_of_answers(settings: Settings, size: _Size) -> float:
    warnings.simplefilter("ignore", UserWarning)
    questions, golds = zip(*settings.asked(size.questions), strict=True)
    answers, load = cpsbs_jax.answers, cpsbs_jax.load  # the imports are not timed
    options = {"k": _K, "repeats": 1, **_DISTRIBUTION}
    return timed(lambda: answers(load(_model(settings)), questions, golds, **options))[0]


def _time_of_inspect(settings: Settings, size: _Size, at_once: int | None) -> float:
    import cpsbs_jax.integrations.inspect_scoring  # noqa: F401

    return timed(lambda: _evaluate(settings, size, at_once))[0]


def _evaluate(settings: Settings, size: _Size, at_once: int | None, **options: object) -> "EvalLog":
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import exact

    from cpsbs_jax.integrations.inspect_ai import weighted, weighted_generate

    warnings.simplefilter("ignore", UserWarning)
    task = inspect_ai.Task(
        [Sample(question, target=golds) for question, golds in settings.asked(size.questions)],
        solver=weighted_generate(_model(settings), k=_K, **_DISTRIBUTION, **options),
        scorer=weighted(exact()),
    )
    folder = str(Path(settings.folder, "inspect_logs"))
    (log,) = inspect_ai.eval(task, model=None, log_dir=folder, display="none", max_samples=at_once)
    if log.status != "success":
        raise ValueError(f"the evaluation failed: {log.error and log.error.message}")
    return log


def _variances(settings: Settings, size: _Size, store: Store) -> list[Row]:
    """Of the mean over the questions, from each question's scores under several seeds.

    `ancestral` with K = 16 is the mean score of 16 plain samples, which is what 16 epochs give.
    """
    variances = {}
    for method in ("ancestral", "pivotal"):
        jobs = ((f"{method}_{n}", _scores, settings, size, method, n) for n in range(_SEEDS))
        scores = np.array([store.measure(*job) for job in jobs])  # [seeds, questions]
        variances[method] = float(scores.var(axis=0, ddof=1).sum() / scores.shape[1] ** 2)
    plain, ours = variances.values()
    return [
        {"figure": f"variance of {_K} plain epochs", "value": plain},
        {"figure": f"variance of K = {_K}", "value": ours, "ratio": ours / plain if plain else ""},
    ]


def _scores(settings: Settings, size: _Size, method: str, seed: int) -> list[float]:
    samples = _evaluate(settings, size, size.questions, method=method, seed=seed).samples or []
    return [(sample.scores or {})["weighted"].as_float() for sample in samples]


def _log_times(settings: Settings, size: _Size, store: Store) -> list[Row]:
    """The whole command, on two logs."""

    def seconds(form: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            write = _write_lm_eval_log if form == "jsonl" else _write_inspect_log
            a, b = (Path(folder, f"{name}.{form}") for name in "ab")
            for seed, file in enumerate((a, b)):
                write(file, (np.random.default_rng(seed).random(size.log_rows) < 0.5).tolist())
            return command("compare", f"--a={a}", f"--b={b}")["seconds"]

    return [
        {
            "figure": f"compare on two .{form} logs of {size.log_rows} rows, seconds",
            "value": store.measure(f"log_{form}", seconds, form),
        }
        for form in ("jsonl", "eval", "json")
    ]


def _question(number: int) -> str:
    return f"Question {number}. " + "It is about as long as one from a school test. " * 5


def _write_lm_eval_log(file: Path, are_right: Sequence[bool]) -> None:
    """In the form of a generation task with five shots."""
    with file.open("w", encoding="utf-8") as lines:
        for number, is_right in enumerate(are_right):
            question, text = _question(number), "yes" if is_right else "no"
            row = {
                "doc_id": number,
                "doc": {"question": question, "answer": "yes"},
                "target": "yes",
                "arguments": {"gen_args_0": {"arg_0": question * 6, "arg_1": {"until": ["\n"]}}},
                "resps": [[text]],
                "filtered_resps": [text],
                "filter": "none",
                "metrics": ["exact_match"],
                **dict.fromkeys(["doc_hash", "prompt_hash", "target_hash"], f"{number:064}"),
                "exact_match": float(is_right),
            }
            print(json.dumps(row), file=lines)


def _write_inspect_log(file: Path, are_right: Sequence[bool]) -> None:
    """One real sample, with all its events, copied for each row and saved by Inspect's writer."""
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.log import recompute_metrics, write_eval_log
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.scorer import Score, match

    output = ModelOutput.from_content("mock", "yes").model_copy(update={"usage": ModelUsage()})
    (log,) = inspect_ai.eval(
        inspect_ai.Task([Sample(_question(0), target="yes")], scorer=match()),
        model=get_model("mockllm/model", custom_outputs=[output]),
        log_dir=str(file.parent / "first"),
        display="none",
    )
    (first,) = log.samples or []
    scores = [{"match": Score(value="C" if is_right else "I")} for is_right in are_right]
    log.samples = [
        first.model_copy(update={"id": number, "input": _question(number), "scores": score})
        for number, score in enumerate(scores, 1)
    ]
    log.eval.dataset.sample_ids = [sample.id for sample in log.samples]
    recompute_metrics(log)
    write_eval_log(log, file)
