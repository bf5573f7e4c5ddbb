"""What a page shows of each kind of record, as plain data for its script."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cpsbs_jax.records.corpus import corpus_means
from cpsbs_jax.records.flat import Row, rows_of
from cpsbs_jax.records.jsonl import to_json
from cpsbs_jax.records.kinds import Answers, Comparison, Estimate, Sample
from cpsbs_jax.records.notices import Notices

# The lists of answers and samples share this many bytes, evenly between the inputs.
_LIST_BYTES = 7_000_000
_LEAST_LISTED, _LONGEST_TEXT = 2, 1000
_COLUMNS = (
    *(
        "line",
        "id",
        "group",
        "source",
        "majority",
        "majority_probability",
        "correct",
        "entropy",
        "method",
    ),
    *("estimator", "metric", "estimate", "interval_low", "interval_high", "text", "outputs"),
    *("log_prob", "expected_utility", "score", "unfinished_mass", "warnings"),
)


def content(records: Sequence[Any]) -> dict[str, Any]:
    kind = type(records[0]) if records else None
    if kind is Comparison:
        return {
            "figures": list(map(_comparison, records)),
            "columns": [],
            "inputs": [],
            "warnings": [],
        }
    groups = [[record] for record in records]
    if kind is Sample:
        groups = [list(own) for _, own in itertools.groupby(records, lambda record: record.line)]
    rows, room = list(map(_row, groups)), _LIST_BYTES // max(len(groups), 1)
    columns = [n for n in _COLUMNS if any(row.get(n) not in (None, [], 0) for row in rows)]
    return {
        "figures": list(map(_mean, corpus_means(records))),
        "columns": columns,
        "inputs": [
            {"cells": [_short(row.get(name)) for name in columns]} | _details(group, room)
            for row, group in zip(rows, groups, strict=True)
        ],
        "warnings": Notices(records).messages(),
    }


def _mean(mean: Estimate) -> Row:
    of_answers = mean.method == "answers"
    name = mean.metric if of_answers else f"{mean.metric} ({mean.method}, {mean.estimator})"
    return _figure(name if mean.group is None else f"{name}: {mean.group}", mean.estimate, mean)


def _comparison(record: Comparison) -> Row:
    cut = (record.a_unfinished_mass or 0, record.b_unfinished_mass or 0)
    note = " (cut: {:.0%} of a, {:.0%} of b)".format(*cut) if any(cut) else ""
    return _figure(f"{record.metric}: a − b{note}", record.difference, record)


def _figure(name: str, value: Any, record: Estimate | Comparison) -> Row:
    intervals = {"here": record.interval, "elsewhere": record.interval_over_inputs}
    return {"name": name, "value": value, "biased": not record.unbiased} | intervals


def _row(group: list[Any]) -> Row:
    row = next(rows_of(group[0]))
    if isinstance(group[0], Sample):
        return row | {"outputs": len(_texts(group)), "text": group[0].best, "score": None}
    return row


def _details(group: list[Any], room: int) -> Row:
    record = group[0]
    if isinstance(record, Sample):
        return {"samples": _fitting(_texts(group), room)}
    if not isinstance(record, Answers):
        top = getattr(record, "top", [])
        ranked = [[each["text"], each.get("score", each.get("expected_utility"))] for each in top]
        return {"top": _fitting(ranked, room)} if ranked else {}
    answers = [
        [
            each["answer"],
            each["probability"],
            *(each["interval"] or (None, None)),
            each.get("correct"),
        ]
        for each in record.answers
    ]
    return {
        "gold": _fitting([[gold] for gold in record.references], room // 10),
        "answers": _fitting(answers, room * 4 // 10),
        "samples": _fitting([[each["text"], each["weight"]] for each in record.samples], room // 2),
    }


def _texts(samples: list[Sample]) -> list[list[Any]]:
    """Each distinct text with its mean weight, or for a search its probability."""
    totals: Any = Counter()
    for h in (h for sample in samples for h in sample.hypotheses):
        weight = math.exp(h.log_prob if h.log_weight is None else h.log_weight)
        totals[h.text] += weight / len(samples)
    return list(map(list, totals.most_common()))


def _fitting(entries: list[list[Any]], room: int) -> Row:
    """The first entries that fit in `room` bytes, and the number of the others."""
    kept: list[list[Any]] = []
    for entry in entries:
        short = list(map(_short, entry))
        room -= len(escaped(short).encode())
        if room < 0 and len(kept) >= _LEAST_LISTED:
            break
        kept.append(short)
    return {"entries": kept, "more": len(entries) - len(kept)}


def _short(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return value[:_LONGEST_TEXT] + " […]"
    return value


def escaped(value: object) -> str:
    """JSON in which no text can end the script element that holds it."""
    return to_json(value).replace("<", "\\u003c")
