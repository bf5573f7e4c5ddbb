"""From stored evaluations on the same inputs to the differences of each from the first."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.common.checked import option
from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.options import FileOptions
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.gaps import RISK, Gaps
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.grading.metrics import text_metric
from cpsbs_jax.records import paths
from cpsbs_jax.records.clusters import clusters_of
from cpsbs_jax.records.corpus import scores_of
from cpsbs_jax.records.jsonl import Stored, to_line
from cpsbs_jax.records.kinds import Answers, ComparedRow, Comparison, Decision, Estimate
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.records.terms import (
    Name,
    chances_of,
    is_unknown,
    least_and_most,
    range_of,
    terms_of,
)
from cpsbs_jax.tasks.differences import Paired, comparisons, names_of, row_about, with_rows
from cpsbs_jax.tasks.paired_runs import Graded, Run, check_same_graders, paired_inputs, unpaired
from cpsbs_jax.tasks.verdicts import VerdictOptions

MOST_RUNS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingOptions(FileOptions):
    metric: str | None = option(None, str, "The metric that comes first, and so decides.")
    cluster_field: str | None = option(
        None,
        str,
        "For logs: rows are one observation if they agree in this field of their documents.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareOptions(Composed):
    reading: ReadingOptions = group()
    verdict: VerdictOptions = group()
    output: OutputOptions = group(only=("output", "overwrite"))


class _Cell(NamedTuple):
    """One run's figure for one input."""

    record: Estimate | Answers
    term: Term


@dataclasses.dataclass
class _Column:
    """One metric of one run."""

    name: Name
    cells: dict[str, _Cell] = dataclasses.field(default_factory=dict)  # by input
    within: Range | None = None


def compare(
    stored: Sequence[Stored[Graded]], options: CompareOptions
) -> tuple[list[Comparison], list[str]]:
    """For each run after the first, a record for each metric; and notes on what is left out."""
    if len(stored) > MOST_RUNS:
        raise ValueError(f"compare takes at most {MOST_RUNS} runs; got {len(stored)}")
    files = [each for each in stored if isinstance(each, str | os.PathLike)]
    letters, reading = names_of((), [{}] * len(stored)), options.reading
    named = zip(letters, stored, strict=True)
    runs = [Run(*each, reading.encoding, reading.cluster_field) for each in named]
    logs = [run.log for run in runs if run.log]
    files += [file for log in logs for file in log.files]
    paths.check_outputs([options.output.output], paths.with_notes(*files))
    if reading.cluster_field and not logs:
        raise ValueError("--cluster_field is for other tools' logs; our records have their cluster")
    by_id, names = all(run.by_id for run in runs), names_of(stored, [run.notes for run in runs])
    for run in runs:
        run.by_id = by_id
    a, *others = runs
    notes = [note for log in logs for note in log.warnings]
    records: list[Comparison] = []
    ours, first, risk = _columns(a, notes), options.reading.metric, RISK / len(others)
    for b, name in zip(others, names[1:], strict=True):
        pairs = paired_inputs(a, b)
        are_choices = any(isinstance(record, Decision) for record in pairs[0])
        metrics = _of_choices(a, b, pairs) if are_choices else _of_means(a, b, ours, notes)
        metrics = _with_first(metrics, first, a, b)
        first = metrics[0].metric  # the same one decides for every run
        gaps = comparisons(metrics, [names[0], name], [a.notes, b.notes], options.verdict, risk)
        records += _as_choices(gaps, metrics[0], a) if are_choices else gaps
    if options.output.output:
        lines = "".join(map(to_line, records))
        paths.write_text(options.output.output, lines, options.output.overwrite)
    return records, list(dict.fromkeys(notes))


def _with_first(metrics: list[Paired], first: str | None, a: Run, b: Run) -> list[Paired]:
    shared = [paired.metric for paired in metrics]
    if first is not None and first not in shared:
        raise ValueError(
            f"{a.name} and {b.name} do not both have {first}; --metric can be {', '.join(shared)}"
        )
    return sorted(metrics, key=lambda paired: paired.metric != first)


def _columns(run: Run, notes: list[str]) -> dict[str, _Column]:
    """For each metric, its first method and estimator."""
    columns: dict[str, _Column] = {}
    graded = [record for record in run.records if not isinstance(record, Decision)]
    for record in graded:
        place = run.input_of(record)
        for name, term in terms_of(record):
            column = columns.setdefault(name.metric, _Column(name))
            if name[:2] != column.name[:2]:
                used = " ".join(column.name[:2])
                notes.append(f"{run.name} has several estimates of {name.metric}; {used} is used")
            elif place in column.cells:
                raise ValueError(f"{run.name} has {place} twice")
            elif term is not None:
                column.cells[place] = _Cell(record, term)
                column.name = name if column.name.unbiased else column.name
                column.within = range_of(name.metric, record)
    unknown = list(filter(is_unknown, graded))
    for column in (column for column in columns.values() if column.cells and unknown):
        terms = [cell.term for cell in column.cells.values()]
        for record in unknown:
            # A call that timed out could have given anything, so no range is assumed for it.
            limits = column.within or least_and_most(column.name.metric)
            term = Term.unknown(terms, limits if record.timed_out else column.within)
            column.cells.setdefault(run.input_of(record), _Cell(record, term))
    return columns


def _of_means(a: Run, b: Run, ours: dict[str, _Column], notes: list[str]) -> list[Paired]:
    theirs = _columns(b, notes)
    shared = [metric for metric in ours if metric in theirs]
    if not shared:
        first, second = (", ".join(columns) or "none" for columns in (ours, theirs))
        have = f"{a.name} has {first}, and {b.name} has {second}"
        raise ValueError(f"{a.name} and {b.name} share no metric: {have}")
    check_same_graders(a, b, shared)
    notes += [f"only one side has {metric}" for metric in sorted(ours.keys() ^ theirs.keys())]
    return [_paired(a, b, ours[metric], theirs[metric]) for metric in shared]


def _paired(a: Run, b: Run, ours: _Column, theirs: _Column) -> Paired:
    metric = ours.name.metric
    for name in sorted(ours.cells.keys() ^ theirs.cells.keys()):
        raise unpaired(a, b, f"only one has {metric} for {name}")
    sides = [[column.cells[name] for name in ours.cells] for column in (ours, theirs)]
    terms = [[cell.term for cell in side] for side in sides]
    records = [[cell.record for cell in side] for side in sides]
    if len({term.estimate.shape for side in terms for term in side}) != 1:
        raise ValueError(f"{metric} has no values, or different lengths in {a.name} and {b.name}")
    seeds = a.setting("seed"), b.setting("seed")
    ranges = [column.within for column in (ours, theirs) if column.within]
    within = (np.min(ranges), np.max(ranges)) if ranges else None
    cut = [float(np.mean([record.unfinished_mass or 0 for record in side])) for side in records]

    def row(place: int) -> ComparedRow:
        one, other = (side[place] for side in sides)
        values = float(one.term.estimate), float(other.term.estimate)
        about = one.record if one.record.source else other.record
        return row_about(about, *values) | {
            "texts": [getattr(cell.record, "majority", None) for cell in (one, other)],
            "a_interval": _interval_of(one.record, metric),
            "b_interval": _interval_of(other.record, metric),
        }

    return Paired(
        metric,
        Gaps.between(terms[0], terms[1], None in seeds or seeds[0] == seeds[1], within),
        np.array([term.estimate for term in terms[0]]),
        np.array([term.estimate for term in terms[1]]),
        clusters_of(*records),
        within,
        ours.name.unbiased and theirs.name.unbiased,
        list(dict.fromkeys(code for side in records for r in side for code in r.warnings)),
        (cut[0], cut[1]),
        row,
        ~np.any([list(map(is_unknown, side)) for side in records], axis=0),
    )


def _interval_of(record: Estimate | Answers, metric: str) -> list[float] | None:
    if isinstance(record, Estimate):
        return record.interval
    return chance["interval"] if (chance := chances_of(record).get(metric)) else None


def _of_choices(a: Run, b: Run, pairs: list[tuple[Graded, Graded]]) -> list[Paired]:
    """Corpus scores, as means of the lines' pseudo-values."""
    chosen = [(x, y) for x, y in pairs if isinstance(x, Decision) and isinstance(y, Decision)]
    if not chosen:
        raise ValueError(f"only one of {a.name} and {b.name} is a run of `mbr`")
    scored = [pair for pair in chosen if pair[0].references and pair[1].references]
    if not scored:
        raise ValueError("a run of `mbr` needs --references to be compared")
    if scored[0][0].tokenize != scored[0][1].tokenize:
        raise ValueError(f"{a.name} and {b.name} have different tokenizers for BLEU")
    sides = [list(side) for side in zip(*scored, strict=True)]
    scores, clusters = list(map(scores_of, sides)), clusters_of(*sides)

    def paired(metric: str) -> Paired:
        ours, theirs = (of_side[metric].pseudo_values() for of_side in scores)
        # One run does not show how its choices would vary, so no row has a variance.
        terms = [
            Term(gap, gap * np.nan, np.inf, np.zeros(2), np.full(2, gap)) for gap in ours - theirs
        ]

        def row(place: int) -> ComparedRow:
            one, other = scored[place]
            own_scores = _own_score(one, metric), _own_score(other, metric)
            return row_about(one, *own_scores) | {"texts": [one.text, other.text]}

        within = range_of(metric)
        return Paired(metric, Gaps.of(terms), ours, theirs, clusters, within, True, [], (0, 0), row)

    return list(map(paired, scores[0]))


def _own_score(chosen: Decision, metric: str) -> float:
    score = text_metric(metric, chosen.tokenize or "13a")
    return score([chosen.text], Example(chosen.line, references=chosen.references))[0]


def _as_choices(records: list[Comparison], first: Paired, a: Run) -> list[Comparison]:
    """The rows go by each chosen output's own score, and not by its pseudo-value."""
    rows = list(map(first.row, range(len(first.clusters))))
    gaps = np.array([row["a"] - row["b"] for row in rows])
    no_intervals = np.full((len(rows), 2), np.nan)
    records[0] = with_rows(records[0], gaps, no_intervals, rows.__getitem__, [a.notes])
    return [dataclasses.replace(record, of_choices=True) for record in records]
