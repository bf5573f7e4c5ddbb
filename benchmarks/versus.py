"""What scoring under both systems gains over two plain runs, and what a verdict costs.

The jobs of `gain` are "8 bits", "careful" and "unlike". Its figures are for a table of 64 rows. If
`--inputs` is fewer, those rows are repeated to make 64, and the times are scaled. A variance comes
from the draws within each row. Compiling is left out of the times. The unlike model runs on the
rows of the trial alone, as the others would not be scored. `compare`'s half-widths are the narrower
of those with a shared seed and with two seeds.
"""

import pickle
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

import cpsbs_jax
from benchmarks.measuring import Row
from benchmarks.rounding import save_rounded
from benchmarks.settings import Settings
from benchmarks.store import publish
from benchmarks.workloads import FLAN, SMOL
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.data.tables import read_table
from cpsbs_jax.engines.keys import Stream
from cpsbs_jax.estimators.intervals.gaps import Gaps, MeanGap, Scale
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.records import terms
from cpsbs_jax.tasks.versus import pairing, rows, visits
from cpsbs_jax.tasks.versus.contender import Contender, Drawn
from cpsbs_jax.tasks.versus.entries import Entry
from cpsbs_jax.tasks.versus.options import VersusOptions

Result = TypeVar("Result")
_ROWS, _BUDGET, _QUESTIONS, _MARGIN = 64, 16, 1000, 0.02
_SUM = "{Body}. {Question} Think step by step."
_UNLIKE = "HuggingFaceTB/SmolLM2-360M-Instruct"


class _Steps:
    """Each step's result and seconds, kept on disk. Remove the folder to measure afresh."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._spans: list[tuple[float, float]] = []  # of compiling
        folder.mkdir(parents=True, exist_ok=True)
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start_time, end_time))

    def __call__(self, name: str, step: Callable[[], Result]) -> tuple[Result, float]:
        file = self._folder / f"{name}.pickle"
        if not file.exists():
            self._spans.clear()
            start, result = time.time(), step()
            seconds = time.time() - start - _covered(self._spans)
            file.with_suffix(".partial").write_bytes(pickle.dumps((result, seconds)))
            file.with_suffix(".partial").replace(file)
            print(f"{name}: {seconds:.0f} s", flush=True)
        return pickle.loads(file.read_bytes())


def _covered(spans: Sequence[tuple[float, float]]) -> float:
    """The length of their union, as tracing nests."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def gain(settings: Settings) -> list[Row]:
    if not settings.sums:
        raise ValueError("this benchmark needs --sums")
    name, sums = settings.first_model or SMOL, read_table(settings.sums)
    folder = Path(settings.folder, "versus", Path(name).name)
    options = VersusOptions.of({"temperature": 0.7, "max_new_tokens": 128, "metric": "contains"})

    def entry(model: cpsbs_jax.Model, count: int, more: str = "") -> Entry:
        prompts = [_SUM.format(**row) + more for row in sums[:count]]
        golds = [f"{float(row['Answer']):g}" for row in sums[:count]]
        return Entry(model, examples_of(prompts, golds), options)

    def load(name: str | Path) -> cpsbs_jax.Model:
        return cpsbs_jax.load(name, chat=True)

    model = load(name)
    variants: dict[str, Callable[[int], Entry]] = {
        "8 bits": lambda count: entry(load(save_rounded(name, folder / "8 bits")), count),
        "careful": lambda count: entry(model, count, " Be careful."),
        "unlike": lambda count: entry(load(settings.unlike_model or _UNLIKE), count),
    }
    table = []
    for variant in filter(settings.wants, variants):
        count = min(settings.inputs, visits.TRIAL_ROWS if variant == "unlike" else _ROWS)
        a, steps = Contender(entry(model, count), Stream.MAIN), _Steps(folder / f"{count} rows")
        table.append(_gain_on(variant, a, variants[variant](count), steps))
    if len(table) == len(variants) and name == SMOL:
        publish("versus", table)
    return table


def _gain_on(variant: str, a: Contender, entry: Entry, steps: _Steps) -> Row:
    """a's draws serve every variant, and both ways of comparing."""
    b, b_with_same_seed = Contender(entry, Stream.VARIANT, a), Contender(entry, Stream.MAIN, a)
    lines = [example.line for example in a.examples]
    for side in (a, b):
        side.sampler(_BUDGET)
    ours, a_seconds = steps("a", lambda: a.draw(lines, _BUDGET, 0))
    theirs, b_seconds = steps(variant, lambda: b.draw(lines, _BUDGET, 0))
    drawn = {line: (ours[line], theirs[line]) for line in lines}
    pairings, scoring = steps(f"{variant} scored", lambda: pairing.paired(a, b, drawn))
    same_seed, _ = steps(f"{variant} same seed", lambda: b_with_same_seed.draw(lines, _BUDGET, 0))

    scored = [rows.records(*drawn[line], pairings[line], _BUDGET)[0] for line in lines]
    unscored = [rows.records(*drawn[line], None, _BUDGET)[0] for line in lines]
    trial = visits.Visits(a, b, lines)
    for record in scored:
        trial.note(record)
    scored_rows = visits.TRIAL_ROWS if trial.has_given_up else _ROWS
    records = _repeated(scored)[:scored_rows] + _repeated(unscored)[scored_rows:]
    versus = _mean(Gaps.of([terms.restored(record.term) for record in records if record.term]))
    apart = _mean(Gaps.between(_terms(ours), _terms(theirs), shares_keys=False))
    plain = _mean(Gaps.between(_terms(ours), _terms(same_seed), shares_keys=True))

    plain_seconds = (a_seconds + b_seconds) * _ROWS / len(lines)
    seconds = plain_seconds + scoring * scored_rows / len(lines)
    variance, apart_variance = (each.gaps.variance.mean() / _ROWS for each in (versus, apart))
    # A shared seed's error shows only against a better estimate of the same rows' gaps. The two
    # share a's draws, so this is a little low, and it is rough on few rows.
    errors = plain.gaps.estimate - versus.gaps.estimate
    same_seed_variance = np.mean(errors**2) / _ROWS if not trial.has_given_up else apart_variance
    # `compare` allows for the worst correlation under a shared seed, so two seeds can beat it.
    here, *of_compare = (np.ptp(each.interval()) / 2 for each in (versus, plain, apart))
    on_others, *compare_on_others = (
        np.ptp(each.interval_over_inputs()) / 2 for each in (versus, plain, apart)
    )
    plain_here = min(of_compare)
    return {
        "variant": variant,
        "rows run": len(lines),
        "gap": versus.estimate,
        "kl": float(np.mean([record.kl["estimate"] or np.inf for record in scored if record.kl])),
        "variance": variance,
        "times less than independent runs": apart_variance / variance,
        "times less than a shared seed": same_seed_variance / variance,
        "half-width": here,
        "compare's": plain_here,
        "seconds": seconds,
        "compare's seconds": plain_seconds,
        "sooner": plain_here**2 * plain_seconds / (here**2 * seconds),
        "half-width on others": on_others,
        "compare's on others": min(compare_on_others),
    }


def _repeated(of_rows: list[Result]) -> list[Result]:
    return (of_rows * _ROWS)[:_ROWS]


def _terms(drawn: dict[int, Drawn]) -> list[Term]:
    named = (next(terms.terms_of(each.estimates[0])) for each in drawn.values())
    return _repeated([term for _, term in named if term])


def _mean(gaps: Gaps) -> MeanGap:
    return MeanGap(gaps, np.arange(_ROWS), Scale((-1.0, 1.0)))


def verdict(settings: Settings) -> list[Row]:
    """The tokens of a whole budget are counted on `--inputs` rows from all over the table."""
    warnings.simplefilter("ignore", UserWarning)
    name, asked = settings.first_model or FLAN, settings.asked(_QUESTIONS)
    folder = Path(settings.folder, "versus", Path(name).name)
    model, other = cpsbs_jax.load(name), cpsbs_jax.load(save_rounded(name, folder / "8 bits"))

    def run(pairs: list[tuple[str, list[str]]], margin: float | None) -> cpsbs_jax.Results:
        return cpsbs_jax.versus(
            model,
            [question for question, _ in pairs],
            [golds for _, golds in pairs],
            variant={"model": other},
            temperature=0.7,
            max_new_tokens=16,
            margin=margin,
            output=folder / f"{len(pairs)} questions, margin {margin}.jsonl",
        )

    def tokens(result: cpsbs_jax.Results) -> int:
        return result.notes["decoded_tokens"] + result.notes["scored_tokens"]

    some = asked[:: max(len(asked) // settings.inputs, 1)]
    stopped, whole = run(asked, _MARGIN), run(some, None)
    (gap,), of_whole = stopped.comparisons, tokens(whole) * len(asked) / len(some)
    low, high = gap.interval_over_inputs or (None, None)
    row: Row = {"verdict": gap.verdict, "gap": gap.difference, "low": low, "high": high}
    row |= {"rows reached": gap.inputs, "tokens": tokens(stopped), "rows counted": len(some)}
    row |= {"tokens of a budget of 16": of_whole, "share": tokens(stopped) / of_whole}
    if name == FLAN:
        publish("versus_verdict", [row])
    return [row]
