"""From each row's gap to the records of a comparison, for `compare` and for `versus`."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING
from cpsbs_jax.estimators.intervals.gaps import RISK, Gaps, MeanGap, Scale
from cpsbs_jax.estimators.intervals.margin import PASS, UNDECIDED, Margin, remedy
from cpsbs_jax.records import words
from cpsbs_jax.records.by_input import RunNotes, notes_part
from cpsbs_jax.records.clusters import Clustered, clusters_of
from cpsbs_jax.records.folders import shown_source
from cpsbs_jax.records.kinds import (
    ComparedRow,
    Comparison,
    Gap,
    MeanFigure,
    StoredTerm,
    as_figure,
    as_pair,
)
from cpsbs_jax.records.terms import range_of, restored
from cpsbs_jax.tasks.verdicts import VerdictOptions

# A comparison lists so many rows, or more if their gaps are clear.
_ROWS_LISTED, _MOST_CLEAR_ROWS = 50, 300
_TIE = 10 * ROUNDING


@dataclasses.dataclass(frozen=True)
class Paired:
    """One metric of two systems, on the same N rows."""

    metric: str
    gaps: Gaps
    a: np.ndarray  # [N, ...]
    b: np.ndarray
    clusters: np.ndarray  # [N]
    within: Range | None
    unbiased: bool
    warnings: list[str]
    cut_mass: tuple[float, float]  # the mean of a, and of b
    row: Callable[[int], ComparedRow]  # for the page, from its place among the N
    is_known: np.ndarray | bool = True  # [N]: whether both sides have a figure

    @classmethod
    def of(cls, records: Sequence[Gap]) -> "Paired":
        """From the records of `versus` for one metric. Each must have a `term`."""
        cut = np.mean([(r.a_unfinished_mass or 0, r.b_unfinished_mass or 0) for r in records], 0)
        return cls(
            records[0].metric,
            Gaps.of([restored(record.term) for record in records if record.term]),
            np.array([record.a for record in records], float),
            np.array([record.b for record in records], float),
            clusters_of(records),
            range_of(records[0].metric, records[0]),
            all(record.unbiased for record in records),
            list(dict.fromkeys(code for record in records for code in record.warnings)),
            (float(cut[0]), float(cut[1])),
            lambda place: _row_of(records[place]),
        )

    @property
    def scale(self) -> Scale:
        return Scale.of(self.within, np.array([self.a, self.b]))

    @property
    def row_gaps(self) -> np.ndarray:
        """[N]: 0 where only rounding sets a and b apart, and NaN where one is not known."""
        gaps, size = self.gaps.estimate, np.maximum(np.abs(self.a), np.abs(self.b))
        return np.where(self.is_known, np.where(np.abs(gaps) > _TIE * size, gaps, 0), np.nan)

    def means(self, risk: float = RISK, unreached: int = 0) -> list[MeanGap]:
        """One for each number of the metric's value."""
        parts = self.gaps.components()
        return [MeanGap(part, self.clusters, self.scale, risk, unreached) for part in parts]


def comparisons_of_gaps(
    records: Sequence[Gap],
    names: Sequence[str],
    notes: Sequence[RunNotes],
    options: VerdictOptions,
    risk: float = RISK,
    unreached: int = 0,
) -> list[Comparison]:
    """One comparison for each metric of the records of `versus`; see `comparisons`.

    A record with no `term` is a blank line, and does not count. A metric is `paired_by` outputs if
    any of its rows is, and has `kl` and `total_variation` if all of them do.
    """
    by_metric: dict[str, list[Gap]] = {}
    for record in (record for record in records if record.term):
        by_metric.setdefault(record.metric, []).append(record)
    paired = [Paired.of(rows) for rows in by_metric.values()]
    plain = comparisons(paired, names, notes, options, risk, unreached)
    return [
        dataclasses.replace(
            comparison,
            paired_by="outputs" if any(row.paired_by == "outputs" for row in rows) else "rows",
            kl=_distance([row.kl for row in rows], None, each.clusters, unreached),
            total_variation=_distance(
                [row.total_variation for row in rows], (0.0, 1.0), each.clusters, unreached
            ),
        )
        for comparison, each, rows in zip(plain, paired, by_metric.values(), strict=True)
    ]


def comparisons(
    metrics: Sequence[Paired],
    names: Sequence[str],
    notes: Sequence[RunNotes],
    options: VerdictOptions,
    risk: float = RISK,
    unreached: int = 0,
) -> list[Comparison]:
    """One comparison of a and b for each metric. The first has the verdict, settings and rows.

    Args:
        metrics: The gaps.
        names: Of a and b; see `names_of`.
        notes: Of a and b, each with its `settings`.
        options: What verdict is asked for.
        risk: The chance that an interval misses: 5%, divided by the runs and the looks.
        unreached: How many of the table's rows have no gap, as the work stopped before them.
    """
    if not metrics:
        return []
    records = [_comparison(paired, names, risk, unreached) for paired in metrics]
    first = _described(records[0], notes, options)
    if metrics[0].a.ndim == 1:
        intervals = metrics[0].gaps.each_interval(metrics[0].scale)
        first = with_rows(first, metrics[0].row_gaps, intervals, metrics[0].row, notes)
    cut = notes_part(notes[0], "settings").get("cut")
    if margin := options.margin_for(first.metric, cut):
        first = _with_verdict(first, metrics[0].means(risk, unreached), margin)
    return [first, *records[1:]]


def _comparison(paired: Paired, names: Sequence[str], risk: float, unreached: int) -> Comparison:
    means, shape = paired.means(risk, unreached), paired.a.shape[1:]
    here = np.transpose([mean.interval() for mean in means])
    elsewhere = np.transpose([mean.interval_over_inputs() for mean in means])
    inputs, clusters = len(paired.clusters), len(np.unique(paired.clusters))
    return Comparison(
        paired.metric,
        as_figure(np.reshape([mean.estimate for mean in means], shape)),
        interval=as_pair(here.reshape(2, *shape)),
        interval_over_inputs=as_pair(elsewhere.reshape(2, *shape)),
        a=as_figure(np.tensordot(paired.gaps.shares, paired.a, 1)),
        b=as_figure(np.tensordot(paired.gaps.shares, paired.b, 1)),
        inputs=inputs,
        unbiased=paired.unbiased,
        warnings=paired.warnings,
        a_unfinished_mass=paired.cut_mass[0] or None,
        b_unfinished_mass=paired.cut_mass[1] or None,
        names=list(names),
        clusters=clusters if clusters < inputs else None,
        unreached=unreached or None,
        level=1 - risk if risk != RISK else None,
    )


def _described(first: Comparison, notes: Sequence[RunNotes], options: VerdictOptions) -> Comparison:
    """The first metric's comparison, with the runs' settings and what was asked of it."""
    return dataclasses.replace(
        first,
        settings=list(map(words.what_was_run, notes)),
        margin=options.margin,
        on_these_inputs=options.on_these_inputs or None,
        lower_is_better=options.lower_is_better or None,
    )


def _with_verdict(first: Comparison, means: list[MeanGap], margin: Margin) -> Comparison:
    if isinstance(first.difference, list):
        raise ValueError(f"--margin needs a metric that is one number, and {first.metric} is not")
    verdict = margin.verdict_on(means[0])
    budget, rows = remedy(means[0], margin) if verdict == UNDECIDED else (None, None)
    assumes = (verdict == PASS and means[0].scale.is_assumed) or None
    return dataclasses.replace(
        first, verdict=verdict, budget_needed=budget, inputs_needed=rows, assumes_range=assumes
    )


def with_rows(
    first: Comparison,
    gaps: np.ndarray,
    intervals: np.ndarray,
    row: Callable[[int], ComparedRow],
    notes: Sequence[RunNotes],
) -> Comparison:
    """Adds the rows whose gaps [N] are clear by their intervals [N, 2], and then the largest.

    A gap that is not known is NaN.
    """
    is_higher, is_lower = intervals[:, 0] > 0, intervals[:, 1] < 0
    order = np.lexsort((-np.abs(gaps), ~(is_higher | is_lower)))
    listed = np.clip((is_higher | is_lower).sum(), _ROWS_LISTED, _MOST_CLEAR_ROWS)
    rows, is_audio = [], any("audio_folder" in of_run for of_run in notes)
    for place in order[np.abs(gaps[order]) > 0][:listed]:
        rows.append(_without_folders(row(place), is_audio))
        rows[-1]["difference"] = float(gaps[place])
        rows[-1]["difference_interval"] = as_pair(intervals[place])
    return dataclasses.replace(
        first,
        rows=rows,
        higher=[int((gaps > 0).sum()), int((gaps < 0).sum())],
        unknown=int(np.isnan(gaps).sum()) or None,
        clearly_higher=[int(is_higher.sum()), int(is_lower.sum())],
    )


def _without_folders(row: ComparedRow, is_audio: bool) -> ComparedRow:
    """A recording's path may be the input, and its id too."""
    label = shown_source(row["input"]) if isinstance(row["input"], str) else row["input"]
    return {
        **row,
        "input": label,
        "source": row["source"] and shown_source(row["source"], is_audio),
    }


def row_about(record: Clustered, a: float, b: float) -> ComparedRow:
    """What every row of a comparison has."""
    return {
        "input": record.line if record.id is None else record.id,
        "source": record.source,
        "references": record.references,
        "a": a,
        "b": b,
    }


def _row_of(record: Gap) -> ComparedRow:
    return {**row_about(record, record.a, record.b), "gained": record.gained, "lost": record.lost}


def _distance(
    terms: Sequence[StoredTerm | None], within: Range | None, clusters: np.ndarray, unreached: int
) -> MeanFigure | None:
    """The mean of a figure that is never negative, with its 95% interval on these inputs."""
    if not all(terms):
        return None
    gaps = Gaps.of([restored(term) for term in terms if term])
    if not np.isfinite(gaps.estimate).all():
        return {"estimate": None, "interval": None}
    scale = Scale(within) if within else Scale((0.0, 2 * gaps.estimate.max()), is_assumed=True)
    mean = MeanGap(gaps, clusters, scale, RISK, unreached)
    return {"estimate": mean.estimate, "interval": as_pair(np.maximum(mean.interval(), 0))}


def names_of(stored: Sequence[object], notes: Sequence[RunNotes]) -> list[str]:
    """Names with no folder that tell the runs apart: their files', their models', or letters."""
    files = [Path(each).name for each in stored if isinstance(each, str | os.PathLike)]
    models = [words.what_was_run(each).get("model", "") for each in notes]
    for names in ([name.removesuffix(".jsonl") for name in files], models):
        if len(set(names) - {""}) == len(notes):
            return names
    return ["a", "b"] if len(notes) == 2 else ["a", *(f"b{n}" for n in range(1, len(notes)))]
