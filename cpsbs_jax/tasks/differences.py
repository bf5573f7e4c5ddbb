"""What a comparison says besides its figures: the two runs' names, and where they differ most."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals import pooling
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.records import words
from cpsbs_jax.records.kinds import Comparison, as_figure
from cpsbs_jax.records.terms import range_of

MOST_ROWS = 50


class Figure(NamedTuple):
    """One run's figure for one input."""

    record: Any
    value: float
    interval: list[float] | None = None
    term: Term | None = None  # a chosen output's score has none


def names_of(stored: Sequence[object], notes: Sequence[Mapping[str, Any]]) -> list[str]:
    """The first pair of names that tells the runs apart: their files', or their models'."""
    files = [Path(own) for own in stored if isinstance(own, str | os.PathLike)]
    models = [own.get("settings", {}).get("model") or "" for own in notes]
    candidates = [
        [file.name.removesuffix(".jsonl") for file in files],
        [str(Path(file.parent.name, file.name)) for file in files],
        models,
    ]
    return next((pair for pair in candidates if len(set(pair) - {""}) == 2), ["a", "b"])


def described(
    found: list[Comparison],
    names: list[str],
    notes: Sequence[Mapping[str, Any]],
    pairs: Sequence[tuple[Figure, Figure]],
    shares_keys: bool,
) -> list[Comparison]:
    """The first comparison, whose figures by input are `pairs`, also gets the rows and settings."""
    differing = [(a, b) for a, b in pairs if a.value != b.value]
    differing.sort(key=lambda pair: -abs(pair[0].value - pair[1].value))
    higher = sum(a.value > b.value for a, b in differing)
    first = dataclasses.replace(
        found[0],
        settings=list(map(words.what_was_run, notes)),
        rows=[_row(a, b, found[0].metric, shares_keys) for a, b in differing[:MOST_ROWS]],
        higher=[higher, len(differing) - higher] if pairs else [],
    )
    return [dataclasses.replace(own, names=names) for own in (first, *found[1:])]


def span_of_gaps(within: Range | None) -> Range | None:
    """What the difference of two values from this range lies within."""
    return within and (within[0] - within[1], within[1] - within[0])


def _gap_interval(a: Figure, b: Figure, metric: str, shares_keys: bool) -> list[float] | None:
    if a.term is None or b.term is None:
        return None
    interval = pooling.difference_bar([a.term], [b.term], shares_keys).interval
    span = span_of_gaps(range_of(metric, a.record))
    return as_figure(np.clip(interval, *span) if interval and span else interval)


def _row(a: Figure, b: Figure, metric: str, shares_keys: bool) -> dict[str, Any]:
    records = a.record, b.record
    return {
        "input": a.record.line if a.record.id is None else a.record.id,
        "source": a.record.source or b.record.source,
        "references": a.record.references,
        "texts": [getattr(own, "majority", getattr(own, "text", None)) for own in records],
        "a": a.value,
        "a_interval": a.interval,
        "b": b.value,
        "b_interval": b.interval,
        "difference": a.value - b.value,
        "difference_interval": _gap_interval(a, b, metric, shares_keys),
    }
