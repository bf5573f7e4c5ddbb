"""Which input each record is for, and whether records are those of one whole run."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from cpsbs_jax.common.line_warnings import input_name
from cpsbs_jax.records.kinds import (
    Answers,
    Comparison,
    Decision,
    Estimate,
    Gap,
    Rescored,
    Sample,
    Score,
)

OfInput: TypeAlias = Sample | Score | Estimate | Answers | Decision | Rescored | Gap
AnyRecord: TypeAlias = OfInput | Comparison
RunNotes: TypeAlias = Mapping[str, object]

# One run has several records for an input only if they differ in one of these.
_TOLD_APART_BY = ("method", "estimator", "metric", "repeat")


def by_input(records: Iterable[object]) -> list[list[OfInput]]:
    """The records of each input. A corpus mean or a comparison belongs to none."""
    inputs: dict[tuple[int, object], list[OfInput]] = {}
    for record in records:
        if isinstance(record, OfInput) and record.line is not None:
            inputs.setdefault((record.line, record.id), []).append(record)
    return list(inputs.values())


def refuse_joined(records: Iterable[object]) -> None:
    """Refuses several runs on the same inputs, which would pass for one run on more of them.

    Runs on different inputs may be joined, if ids tell that they are.
    """
    lines: Counter[tuple] = Counter()
    names: Counter[tuple] = Counter()
    for record in records:
        if isinstance(record, OfInput) and record.line is not None:
            figure = [getattr(record, field, None) for field in _TOLD_APART_BY]
            lines[record.line, *figure] += 1
            names[input_name(record.line, record.id), *figure] += 1
    if max(lines.values(), default=1) == 1:  # one run, whose table may well repeat an id
        return
    for (name, *_), count in names.items():
        if count > 1:
            raise ValueError(
                f"an input occurs twice ({name}), so these are the records of several runs; "
                "give one run at a time"
            )


def is_unfinished(notes: RunNotes) -> bool:
    return notes.get("complete") is False


def notes_part(notes: RunNotes, name: str) -> Mapping[str, object]:
    part = notes.get(name)
    return part if isinstance(part, Mapping) else {}


def comparisons_in(records: Iterable[object], notes: RunNotes) -> list[Comparison]:
    """Those of `compare`, which are its records, or those in the notes of a finished `versus`."""
    known = {field.name for field in dataclasses.fields(Comparison)}
    noted = notes.get("comparisons")
    return [record for record in records if isinstance(record, Comparison)] or [
        Comparison(**{name: each[name] for name in each.keys() & known})
        if isinstance(each, dict)
        else each
        for each in (noted if isinstance(noted, list) and not is_unfinished(notes) else ())
    ]


def is_of_table(notes: RunNotes) -> bool:
    """Whether the run's inputs were a table's rows."""
    parts = (notes_part(notes, name) for name in ("sampled", "table", "settings"))
    given = (name for part in parts for name, value in part.items() if value)
    return any(name == "template" or name.endswith("_field") for name in given)


def is_skipped(records: Sequence[OfInput]) -> bool:
    """Whether an input was blank: it has no result, and no warning says why."""
    return not any(_has_result(record) or getattr(record, "warnings", ()) for record in records)


def _has_result(record: OfInput) -> bool:
    if isinstance(record, Sample):
        return bool(record.hypotheses or record.constraint)
    if isinstance(record, Answers):
        return bool(record.answers or record.samples or record.correct)
    if isinstance(record, Estimate):
        return record.estimate is not None or bool(record.values)
    if isinstance(record, Gap):
        return record.term is not None
    return bool(record.tokens if isinstance(record, Score) else record.top)
