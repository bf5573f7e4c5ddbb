"""GRPO on weighted distinct rollouts against plain GRPO, on sums that a program wrote.

Each arm's rate is tuned on the first seed, with sums of its own, and the later seeds are reported.
"""

import itertools
import time

import numpy as np
from matplotlib.figure import Figure

import cpsbs_jax
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.model import Model
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.updates import Training
from experiments import figures, tiny
from experiments.folder import Row
from experiments.lab import Lab
from experiments.settings import Settings
from experiments.tables import distinct, grid, mean_band, where

# Each arm's method, and its rollouts as a multiple of k.
ARMS = {"plain": ("ancestral", 1), "weighted": ("pivotal", 1), "plain_4x": ("ancestral", 4)}
_TUNED = "plain", "weighted"
_SEEDS_OF_4X = 2
_POINTS = 6  # at which a run is scored, after its start
_BATCH = 4
# Without an example, the model seldom answers with a number, and few groups have any signal.
_SHOT, _SHOT_TERMS = "2 + 7 = 9\n", (2, 7)
_COLOURS = {"plain": "#7f7f7f", "weighted": "#2ca02c", "plain_4x": "#1f77b4"}
Sum = tuple[str, str]  # a question, and its answer


def cells(settings: Settings) -> list[Row]:
    """`repeats` is the number of seeds that are reported."""
    if not settings.learning_rates:
        raise ValueError("give --learning_rates, from which each arm's is chosen")
    first, seeds = settings.seed, range(settings.seed + 1, settings.seed + 1 + settings.repeats)
    tuning = grid(part=["tuning"], arm=_TUNED, seed=[first], rate=settings.learning_rates)
    # Seed by seed, so that a slow hour of the machine falls on both arms.
    reported = grid(part=["report"], seed=seeds, arm=_TUNED)
    return tuning + reported + grid(part=["report"], seed=seeds[:_SEEDS_OF_4X], arm=["plain_4x"])


def sums(settings: Settings) -> dict[str, list[Sum]]:
    """For `tuning`, for the `report` and for `training`. No two parts share a + b or b + a."""
    every = itertools.combinations_with_replacement(range(settings.largest_term + 1), 2)
    pairs = [pair for pair in every if pair != _SHOT_TERMS]
    rng, count = np.random.default_rng(0), settings.held_out
    if len(pairs) < 2 * count + _BATCH:
        raise ValueError("--held_out leaves too few sums to train on; raise --largest_term")
    written = [_written(settings, *rng.permutation(pair)) for pair in rng.permutation(pairs)]
    tuning, report, training = written[:count], written[count : 2 * count], written[2 * count :]
    return {"tuning": tuning, "report": report, "training": training}


def _written(settings: Settings, a: int, b: int) -> Sum:
    if settings.model == "tiny":  # its only words are letters
        first, second, total = (tiny.WORDS[n % len(tiny.WORDS)] for n in (a, b, a + b))
        return f"{first} {second}", total
    return f"{_SHOT}{a} + {b} =", str(a + b)


def _grading(settings: Settings) -> Row:
    """An output's answer is the number with which it begins."""
    extract = r"^\s*([a-z])" if settings.model == "tiny" else r"^\s*(\d+)"
    return {"metric": "exact_match", "extract": extract, "max_new_tokens": settings.max_new_tokens}


def job_of(lab: Lab, arm: str, seed: int, rate: float) -> Training:
    (method, multiple), settings = ARMS[arm], lab.settings
    given = {"loss": "grpo", "method": method, "k": multiple * settings.ks[0], "seed": seed}
    given |= {"learning_rate": rate, "batch_size": _BATCH} | _grading(settings)
    questions, answers = zip(*sums(settings)["training"], strict=True)
    return Training(lab.model, examples_of(questions, answers) or [], TrainOptions.of(given))


def measure(lab: Lab, part: str, arm: str, seed: int, rate: float | None = None) -> Row:
    rate = rate or best_rate(lab.records, arm)
    job, held_out = job_of(lab, arm, seed, rate), sums(lab.settings)[part]
    state, times, log, accuracy = job.start(), [], [], []
    points = np.unique(np.linspace(0, lab.settings.steps, _POINTS + 1).round()).astype(int).tolist()
    if part == "tuning":
        points = points[-1:]  # the final accuracy alone chooses the rate
    for point in points:
        while state.step < point:
            start = time.perf_counter()
            state, entry = job.advance(state)
            times.append(time.perf_counter() - start)
            log.append(entry)
        accuracy.append(_accuracy(lab.settings, job.model_at(state), held_out, seed))
    # The median leaves out the few steps that compile.
    seconds = (np.median(times) * np.array(points)).tolist()
    return {"rate": rate, "steps": points, "seconds": seconds, "accuracy": accuracy, "log": log}


def best_rate(records: list[Row], arm: str) -> float:
    """By the final accuracy in tuning. An arm that is not tuned takes the plain one's."""
    tried = where(records, part="tuning", arm=arm if arm in _TUNED else "plain")
    return max(tried, key=lambda record: record["accuracy"][-1])["rate"]


def _accuracy(settings: Settings, model: Model, held_out: list[Sum], seed: int) -> float:
    """The chance that one plain sample is right. Every arm is scored in the same way."""
    questions, answers = zip(*held_out, strict=True)
    options: Row = {"k": settings.ks[0], "repeats": 1, "seed": seed, **_grading(settings)}
    estimates = cpsbs_jax.estimate(model, questions, answers, **options)
    return float(np.mean([record.estimate for record in estimates]))


def summarise(lab: Lab, records: list[Row]) -> list[Row]:
    """Intervals are over seeds. A gain pairs each run with plain GRPO's of the same seed."""
    rows = [
        {name: run[name] for name in ("part", "arm", "rate")} | {"accuracy": run["accuracy"][-1]}
        for run in where(records, part="tuning")
    ]
    plain = {run["seed"]: run for run in where(records, part="report", arm="plain")}
    goal = float(np.mean([run["accuracy"][-1] for run in plain.values()]))
    for arm in ARMS:
        runs = where(records, part="report", arm=arm)
        about = {"arm": arm, "rate": runs[0]["rate"], "seeds": len(runs)}
        for i, step in enumerate(runs[0]["steps"]):
            seconds = float(np.mean([run["seconds"][i] for run in runs]))
            row = {"part": "curve"} | about | {"step": step, "seconds": seconds}
            row |= mean_band("accuracy", [run["accuracy"][i] for run in runs])
            for axis in ("steps", "seconds") if arm != "plain" else ():
                gains = [_gain(run, plain[run["seed"]], axis, i) for run in runs]
                row |= mean_band(f"gain_by_{axis}", gains)
            rows.append(row)
        rows.append({"part": "goal"} | about | {"accuracy": goal} | _time_to(goal, runs))
    return rows


def _gain(run: Row, plain: Row, axis: str, point: int) -> float:
    """The gap in accuracy after equal steps or seconds, at a point that both runs have reached."""
    spent = min(run[axis][point], plain[axis][point])
    ours, theirs = (np.interp(spent, each[axis], each["accuracy"]) for each in (run, plain))
    return float(ours - theirs)


def _time_to(goal: float, runs: list[Row]) -> Row:
    """When runs first scored `goal`. A mean of only those that did would flatter their arm."""
    firsts = [(run, np.flatnonzero(np.array(run["accuracy"]) >= goal)) for run in runs]
    row: Row = {"reached": sum(bool(points.size) for _, points in firsts)}
    for axis in ("steps", "seconds") if row["reached"] == len(runs) else ():
        row |= mean_band(f"{axis}_to_goal", [run[axis][points[0]] for run, points in firsts])
    return row


def draw(rows: list[Row]) -> Figure:
    figure, axes = figures.panels(1, 2, sharey=True)
    curves = where(rows, part="curve")
    for panel, (axis, label) in zip(
        axes[0], (("step", "steps"), ("seconds", "seconds")), strict=True
    ):
        for arm in distinct(curves, "arm"):
            points = where(curves, arm=arm)
            if points[0]["seeds"] <= _SEEDS_OF_4X:  # so wide a band would hide the others
                points = [{name: row[name] for name in (axis, "accuracy")} for row in points]
            figures.curve(panel, points, axis, "accuracy", arm, color=_COLOURS[arm])
        panel.set(title="held-out expected accuracy", xlabel=f"{label} of training")
    return figures.with_legend(figure)
