"""From two evaluations on the same inputs to their paired differences."""

import dataclasses
import os
from typing import Any, TypeAlias

import numpy as np

from cpsbs_jax.common import storage
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.pairing import first_mismatch
from cpsbs_jax.estimators.intervals import pooling
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.grading.corpus_scores import middle_95
from cpsbs_jax.grading.metrics import text_metric
from cpsbs_jax.records import paths
from cpsbs_jax.records.corpus import scores_of
from cpsbs_jax.records.jsonl import Stored, each_record, notes_of, refuse_unfinished, to_line
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, as_figure
from cpsbs_jax.records.terms import Name, chances_of, range_of, terms_of
from cpsbs_jax.tasks.differences import Figure, described, names_of, span_of_gaps

Graded: TypeAlias = Estimate | Answers | Decision


class _Side:
    """One of the two runs. An input is "line N", or "id X" if both sides have ids."""

    def __init__(self, name: str, stored: Stored[Any], encoding: str):
        refuse_unfinished(stored)
        self.name, self.notes = name, notes_of(stored)
        self.records: list[Graded] = list(each_record(stored, encoding))
        if not self.records or not all(isinstance(r, Graded) and r.line for r in self.records):
            raise ValueError(f"{name} must hold the records of `estimate`, `answers` or `mbr`")
        self.by_id = all(record.id is not None for record in self.records)

    def input_of(self, record: Graded) -> str:
        return f"id {record.id}" if self.by_id else f"line {record.line}"

    def inputs(self) -> dict[str, Graded]:
        first: dict[str, Graded] = {}
        for record in self.records:
            other = first.setdefault(self.input_of(record), record)
            if other.line != record.line:
                lines = f"lines {other.line} and {record.line}"
                raise ValueError(f"{self.name} has id {record.id} on {lines}")
        return first

    def setting(self, name: str) -> Any:
        return self.notes.get("settings", {}).get(name)

    @property
    def judged_by(self) -> str | None:
        """The metric behind `correct`."""
        named = (r.metric for r in self.records if isinstance(r, Answers) and r.metric)
        return next(named, self.setting("metric") if self.setting("command") == "answers" else None)


@dataclasses.dataclass
class _Column:
    """One metric of one side."""

    name: Name
    terms: dict[str, Term] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    cut_mass: float = 0.0
    within: Range | None = None
    figures: dict[str, Figure] = dataclasses.field(default_factory=dict)  # unless it is a vector


def compare(
    a: Stored[Any], b: Stored[Any], output: paths.Name | None, encoding: str, overwrite: bool
) -> tuple[list[Comparison], list[str]]:
    """A record for each metric that both sides have, and notes on what is left out."""
    files = [side for side in (a, b) if isinstance(side, str | os.PathLike)]
    paths.check_outputs([output], paths.with_notes(*files))
    ours, theirs = _Side("a", a, encoding), _Side("b", b, encoding)
    ours.by_id = theirs.by_id = ours.by_id and theirs.by_id
    pairs = _pairs(ours, theirs)
    if None not in (judges := (ours.judged_by, theirs.judged_by)) and judges[0] != judges[1]:
        raise ValueError("a is judged by {}, and b by {}".format(*judges))
    notes: list[str] = []
    seeds = ours.setting("seed"), theirs.setting("seed")
    shares_keys = None in seeds or seeds[0] == seeds[1]
    if any(isinstance(record, Decision) for record in pairs[0]):
        found = _of_choices(pairs)
        figures = _figures_of_choices(pairs, found[0].metric)
    else:
        columns = _columns(ours, notes), _columns(theirs, notes)
        found = _of_means(*columns, shares_keys, notes)
        first, second = (own[found[0].metric].figures for own in columns)
        figures = [(own, second[name]) for name, own in first.items() if name in second]
    runs = ours.notes, theirs.notes
    found = described(found, names_of((a, b), runs), runs, figures, shares_keys)
    if output:
        paths.write_text(output, "".join(map(to_line, found)), overwrite)
    return found, notes


def _pairs(ours: _Side, theirs: _Side) -> list[tuple[Graded, Graded]]:
    """The first record of each input, on both sides."""
    a, b = ours.inputs(), theirs.inputs()
    for name in a | b:
        if name not in a or name not in b:
            has, lacks = "ab" if name in a else "ba"
            raise ValueError(f"a and b do not pair up: {has} has {name}, and {lacks} lacks it")
        golds = set(a[name].references), set(b[name].references)
        # The same option is a letter in one run and a text in another.
        if all(golds) and golds[0] != golds[1] and _by_letter(ours) == _by_letter(theirs):
            raise ValueError(f"a and b do not pair up: their gold answers differ at {name}")
    pairs = [(a[name], b[name]) for name in a]
    if not ours.by_id:
        _check_same_inputs(ours, theirs, pairs)
    return pairs


def _by_letter(side: _Side) -> bool:
    return side.notes.get("table", {}).get("letters") or side.setting("letters") or False


def _check_same_inputs(ours: _Side, theirs: _Side, pairs: list[tuple[Graded, Graded]]) -> None:
    """Lines that have no ids must be the same rows, or ask the same questions."""

    def both(value: object, other: object) -> bool:
        return value is not None and value == other

    same_rows = both(ours.notes.get("rows_sha256"), theirs.notes.get("rows_sha256"))
    same_golds = ours.setting("references_sha256") == theirs.setting("references_sha256")
    sources = [[record.source or "" for record in side] for side in zip(*pairs, strict=True)]
    advice = "give both runs an --id_field, if they are the same"
    if all(map(any, sources)):
        if not same_rows and (place := first_mismatch(*sources)) is not None:
            line = pairs[place][0].line
            raise ValueError(
                f"a and b do not pair up: their inputs differ at line {line}; {advice}"
            )
    elif "format" in ours.notes and "format" in theirs.notes:  # a file's notes have digests
        has_golds = ours.setting("references_sha256") not in (None, storage.digest(None))
        same_inputs = both(ours.setting("input_sha256"), theirs.setting("input_sha256"))
        if not (same_golds and (has_golds or same_inputs or same_rows)):
            raise ValueError(f"a and b do not pair up: their inputs or references differ; {advice}")


def _columns(side: _Side, notes: list[str]) -> dict[str, _Column]:
    """For each metric, its first method and estimator."""
    columns: dict[str, _Column] = {}
    for record in side.records:
        assert not isinstance(record, Decision)
        for name, term in terms_of(record):
            column = columns.setdefault(name.metric, _Column(name))
            used = " ".join(column.name[:2])
            note = f"{side.name} has several estimates of {name.metric}; {used} is used"
            if name[:2] != column.name[:2]:
                notes += [] if note in notes else [note]
            elif side.input_of(record) in column.terms:
                raise ValueError(f"{side.name} has {side.input_of(record)} twice")
            elif term is not None:
                column.terms[side.input_of(record)] = term
                column.name = name if column.name.unbiased else column.name
                column.warnings += record.warnings
                column.cut_mass += record.unfinished_mass or 0
                column.within = range_of(name.metric, record)
                if not term.estimate.ndim:
                    interval = _interval_of(record, name.metric)
                    own = Figure(record, float(term.estimate), interval, term)
                    column.figures[side.input_of(record)] = own
    for column in (column for column in columns.values() if column.terms):
        unknown = Term.unknown(list(column.terms.values()), column.within)
        for record in (own for own in side.records if "no_survivor" in own.warnings):
            column.terms.setdefault(side.input_of(record), unknown)
    return columns


def _interval_of(record: Estimate | Answers, metric: str) -> list[float] | None:
    if isinstance(record, Estimate):
        return record.interval
    return chance["interval"] if (chance := chances_of(record).get(metric)) else None


def _of_means(
    a: dict[str, _Column], b: dict[str, _Column], shares_keys: bool, notes: list[str]
) -> list[Comparison]:
    if not a.keys() & b.keys():
        have = [", ".join(columns) or "none" for columns in (a, b)]
        raise ValueError(f"a and b share no metric: a has {have[0]}, and b has {have[1]}")
    notes += [f"only one side has {metric}" for metric in sorted(a.keys() ^ b.keys())]
    return [_difference(metric, a[metric], b[metric], shares_keys) for metric in a if metric in b]


def _difference(metric: str, a: _Column, b: _Column, shares_keys: bool) -> Comparison:
    for name in sorted(a.terms.keys() ^ b.terms.keys()):
        raise ValueError(f"a and b do not pair up: only one has {metric} for {name}")
    if len({term.estimate.shape for side in (a, b) for term in side.terms.values()}) != 1:
        raise ValueError(f"{metric} has no values, or has different lengths in a and b")
    ours, theirs = (pooling.weighted([side.terms[name] for name in a.terms]) for side in (a, b))
    against, inputs = [-term for term in theirs], len(ours)
    bar, span = pooling.difference_bar(ours, theirs, shares_keys), span_of_gaps(a.within)
    brackets = pooling.brackets_of(ours) + pooling.brackets_of(against)
    wider = pooling.over_inputs(brackets, bar.interval, span)
    intervals = (np.clip(each, *span) if each and span else each for each in (bar.interval, wider))
    return Comparison(
        metric,
        as_figure(bar.estimate),
        interval=as_figure(next(intervals)),
        interval_over_inputs=as_figure(next(intervals)),
        a=as_figure(np.mean([term.estimate for term in ours], axis=0)),
        b=as_figure(np.mean([term.estimate for term in theirs], axis=0)),
        inputs=inputs,
        unbiased=a.name.unbiased and b.name.unbiased,
        warnings=list(dict.fromkeys(a.warnings + b.warnings)),
        a_unfinished_mass=a.cut_mass / inputs or None,
        b_unfinished_mass=b.cut_mass / inputs or None,
    )


def _of_choices(pairs: list[tuple[Any, Any]]) -> list[Comparison]:
    """Corpus scores, by the paired bootstrap. One run does not show how its choices would vary."""
    if not all(isinstance(record, Decision) for record in pairs[0]):
        raise ValueError("only one of a and b is a run of `mbr`")
    scored = [pair for pair in pairs if pair[0].references and pair[1].references]
    if not scored:
        raise ValueError("a run of `mbr` needs --references to be compared")
    if scored[0][0].tokenize != scored[0][1].tokenize:
        raise ValueError("a and b have different tokenizers for BLEU")
    ours, theirs = (scores_of(list(side)) for side in zip(*scored, strict=True))
    found = []
    for metric, a, b in zip(ours, ours.values(), theirs.values(), strict=True):
        wider = middle_95(a.resampled() - b.resampled(), len(scored))
        figures = a.score - b.score, None, wider, a.score, b.score
        found.append(Comparison(metric, *figures, len(scored), unbiased=True, of_choices=True))
    return found


def _figures_of_choices(pairs: list[tuple[Any, Any]], metric: str) -> list[tuple[Figure, Figure]]:
    """Each chosen output's own score."""

    def figure(own: Decision) -> Figure:
        score = text_metric(metric, own.tokenize or "13a")
        return Figure(own, score([own.text], Example(own.line, references=own.references))[0])

    return [(figure(a), figure(b)) for a, b in pairs if a.references and b.references]
