"""From two evaluations on the same inputs to their paired differences."""

import os
from typing import Any, NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals import pooling
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.records import paths
from cpsbs_jax.records.corpus import Name, pooled_warnings, range_of, terms_of
from cpsbs_jax.records.jsonl import Stored, each_record, notes_of, to_line
from cpsbs_jax.records.kinds import Answers, Comparison, Estimate, as_figure


class _Column(NamedTuple):
    """One metric of one side. An input is "line N", or "id X" if both sides have ids."""

    name: Name
    terms: dict[str, Term]
    warnings: list[str]


def compare(
    a: Stored[Any], b: Stored[Any], output: paths.Name | None, encoding: str = "utf-8"
) -> tuple[list[Comparison], list[str]]:
    """A record for each metric that both sides have, and notes on what is left out."""
    files = [side for side in (a, b) if isinstance(side, str | os.PathLike)]
    paths.check_outputs([output], paths.with_notes(*files))
    sides = {"a": list(each_record(a, encoding)), "b": list(each_record(b, encoding))}
    for side, records in sides.items():
        if not records or not all(isinstance(r, Estimate | Answers) and r.line for r in records):
            raise ValueError(f"{side} must hold the records of `estimate` or of `answers`")
    by_id = all(record.id is not None for records in sides.values() for record in records)
    _check_pairs(sides, by_id)
    notes: list[str] = []
    ours, theirs = (_columns(side, records, by_id, notes) for side, records in sides.items())
    if not ours.keys() & theirs.keys():
        have = [", ".join(columns) or "none" for columns in (ours, theirs)]
        raise ValueError(f"a and b share no metric: a has {have[0]}, and b has {have[1]}")
    notes += [f"only one side has {metric}" for metric in sorted(ours.keys() ^ theirs.keys())]
    stored = [notes_of(a), notes_of(b)]
    digests = {each.get("settings", {}).get("references_sha256") for each in stored}
    if len(digests - {None}) > 1 and not by_id:
        notes.append("a and b were scored against different references")
    if any(each.get("complete") is False for each in stored):
        notes.append("a run did not finish, so lines are missing")
    found = [_compare(m, ours[m], theirs[m]) for m in ours if m in theirs]
    if output:
        paths.write_text(output, "".join(map(to_line, found)))
    return found, notes


def _input(record: Estimate | Answers, by_id: bool) -> str:
    return f"id {record.id}" if by_id else f"line {record.line}"


def _check_pairs(sides: dict[str, list], by_id: bool) -> None:
    first: dict[str, dict[str, Estimate | Answers]] = {side: {} for side in sides}
    for side, records in sides.items():
        for record in records:
            other = first[side].setdefault(_input(record, by_id), record)
            if other.line != record.line:
                raise ValueError(
                    f"{side} has id {record.id} on lines {other.line} and {record.line}"
                )
    for side, other_side in ("ab", "ba"):
        for name, record in first[side].items():
            partner = first[other_side].get(name)
            if partner is None:
                raise ValueError(
                    f"a and b do not pair up: {side} has {name}, and {other_side} lacks it"
                )
            golds = [set(getattr(each, "references", ())) for each in (record, partner)]
            if all(golds) and golds[0] != golds[1]:
                raise ValueError(f"a and b do not pair up: their gold answers differ at {name}")


def _columns(side: str, records: list, by_id: bool, notes: list[str]) -> dict[str, _Column]:
    """For each metric, its first method and estimator."""
    columns: dict[str, _Column] = {}
    for record in records:
        for name, term in terms_of(record):
            column = columns.setdefault(name.metric, _Column(name, {}, []))
            used = " ".join(column.name[:2])
            note = f"{side} has several estimates of {name.metric}; {used} is used"
            if name[:2] != column.name[:2]:
                notes += [note] * (note not in notes)
            elif _input(record, by_id) in column.terms:
                raise ValueError(f"{side} has {_input(record, by_id)} twice")
            elif term is not None:
                column.terms[_input(record, by_id)] = term
                column.warnings.extend(record.warnings)
    return columns


def _compare(metric: str, a: _Column, b: _Column) -> Comparison:
    for name in sorted(a.terms.keys() ^ b.terms.keys()):
        raise ValueError(f"a and b do not pair up: only one has {metric} for {name}")
    pairs = [(term, -b.terms[name]) for name, term in a.terms.items()]
    terms = [term for pair in pairs for term in pair]
    if len({term.estimate.shape for term in terms}) != 1:
        raise ValueError(f"{metric} has no values, or has different lengths in a and b")
    bar = pooling.sampling_bar(terms, len(pairs))
    if bar.interval and np.array_equal(*bar.interval):
        bar = bar._replace(interval=None)  # repeats that agree prove nothing
    within = range_of(metric)
    span = within and (within[0] - within[1], within[1] - within[0])
    brackets = np.array([one.bracket + other.bracket for one, other in pairs])
    wider = pooling.over_inputs(brackets, bar.interval, span)
    means = [np.mean([term.estimate for term in side.terms.values()], axis=0) for side in (a, b)]
    intervals = (np.clip(each, *span) if each and span else each for each in (bar.interval, wider))
    return Comparison(
        metric,
        as_figure(bar.estimate),
        interval=as_figure(next(intervals)),
        interval_over_inputs=as_figure(next(intervals)),
        a=as_figure(means[0]),
        b=as_figure(means[1]),
        inputs=len(pairs),
        unbiased=a.name.unbiased and b.name.unbiased,
        warnings=pooled_warnings(bar, a.warnings + b.warnings),
    )
