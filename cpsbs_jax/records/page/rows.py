"""A page's table: a row for each input, and what the row opens to show."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cpsbs_jax.records import summary, words
from cpsbs_jax.records.figures import chances_of
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Rescored, Sample, Score
from cpsbs_jax.records.notices import WARNINGS

Data = dict[str, Any]
# The lists of answers and samples share this many characters, evenly between the inputs.
_LIST_CHARACTERS, _LEAST_LISTED, _ENTRY_CHARACTERS = 6_000_000, 2, 40
_FIGURE_COLUMNS = 3


class Cell(NamedTuple):
    """A figure, with what the column is sorted by."""

    text: str
    note: str = ""
    value: float | None = None

    @classmethod
    def of(cls, value: Any, interval: Sequence[Any] | None = None) -> "Cell":
        is_number = isinstance(value, int | float) and math.isfinite(value)
        return cls(words.number(value), words.span(interval), value if is_number else None)


class Row(NamedTuple):
    texts: dict[str, str]  # by column
    figures: dict[str, Cell]
    details: Data
    is_right: bool | None = None


def table_of(records: Sequence[Any]) -> Data:
    """The columns that any input has something in, and the rows."""
    if isinstance(records[0], Comparison):
        labelled = [(str(own["input"]), _of_difference(records[0], own)) for own in records[0].rows]
    else:
        lines = [list(own) for _, own in itertools.groupby(records, lambda record: record.line)]
        room = _LIST_CHARACTERS // len(lines)
        labelled = [
            (_label(own[0]), _with_common(own, _KINDS[type(own[0])](own, room))) for own in lines
        ]
    rows = [row for _, row in labelled]
    texts = list(dict.fromkeys(name for row in rows for name, text in row.texts.items() if text))
    figures = list(dict.fromkeys(name for row in rows for name in row.figures))
    return {
        "texts": texts,
        "figures": figures,
        "rows": [
            {
                "label": label,
                "texts": [row.texts.get(name, "") for name in texts],
                "figures": [row.figures.get(name, Cell("-")) for name in figures],
                "right": row.is_right,
            }
            | row.details
            for label, row in labelled
        ],
    }


def _label(record: Any) -> str:
    return str(record.line if record.id is None else record.id)


def _with_common(records: list[Any], row: Row) -> Row:
    first = records[0]
    texts = {"input": first.source or "", "group": getattr(first, "group", None) or ""}
    gold = "gold answer" if isinstance(first, Answers) else "reference"
    texts[gold] = " | ".join(getattr(first, "references", ()))
    codes = dict.fromkeys(code for own in records for code in getattr(own, "warnings", ()))
    notes = [WARNINGS.get(code, code.replace("_", " ")) for code in codes]
    if cut := getattr(first, "unfinished_mass", None):
        notes.append(
            f"{words.number(cut)} of the probability is on outputs that the length limit cut"
        )
    return row._replace(
        texts=texts | row.texts, details=row.details | ({"notes": notes} if notes else {})
    )


def _of_answers(records: list[Answers], room: int) -> Row:
    (record,) = records
    top = record.answers[0] if record.answers else None
    chances = {
        words.metric_name(name): Cell.of(chance["estimate"], chance["interval"])
        for name, chance in chances_of(record).items()
        if name != "pass@1"
    }
    figures = dict(itertools.islice(chances.items(), 1))
    if top and not figures:
        figures["its probability"] = Cell.of(top["probability"], top["interval"])
    if record.unseen_mass is not None:
        figures["unseen"] = Cell.of(record.unseen_mass)
    answers = [
        [own["answer"], own["probability"], own["interval"], own.get("correct", False)]
        for own in record.answers
    ]
    details = {
        "more": chances | ({"entropy of the answers": Cell.of(record.entropy)} if top else {}),
        "answers": _fitting(answers, room // 2, is_wanted=lambda entry: entry[3]),
        "samples": _fitting([[own["text"], own["weight"]] for own in record.samples], room // 2),
    }
    for entry in details["answers"]["entries"]:
        entry[1:3] = Cell.of(*entry[1:3]), [round(end, 4) for end in entry[2] or ()]
    is_right = None if record.correct is None else bool(top and top.get("correct"))
    return Row({"likeliest answer": _said(top and top["answer"])}, figures, details, is_right)


def _said(text: Any) -> str:
    """An empty answer is not the same as none."""
    return "" if text is None else text or "(empty)"


def _of_estimates(records: list[Estimate], room: int) -> Row:
    has_rivals = len({(own.method, own.estimator) for own in records}) > 1 and (
        len({own.metric for own in records}) < len(records)
    )
    figures = {}
    for own in records:
        how = f" ({own.method}, {own.estimator})" if has_rivals else ""
        figures[words.metric_name(own.metric) + how] = Cell.of(own.estimate, own.interval)
    shown = dict(itertools.islice(figures.items(), _FIGURE_COLUMNS))
    if (unseen := records[0].unseen_mass) is not None:
        shown["unseen"] = Cell.of(unseen)
    return Row({}, shown, {"more": figures})


def _of_samples(records: list[Sample], room: int) -> Row:
    totals: Any = Counter()
    for h in (h for sample in records for h in sample.hypotheses):
        totals[h.text] += math.exp(h.log_prob if h.log_weight is None else h.log_weight) / len(
            records
        )
    first, figures = records[0], {}
    if first.hypotheses:
        figures["unseen"] = Cell.of(1 - summary.found_mass(first))
        best = next(h for h in first.hypotheses if h.text == first.best)
        bound = "at most" if best.least_log_prob is not None else ""
        figures["log p"] = Cell.of(best.log_prob)._replace(note=bound)
        figures["distinct texts"] = Cell(str(len(totals)), "", len(totals))
    samples = _fitting(list(map(list, totals.most_common())), room)
    return Row({"best output": first.best}, figures, {"samples": samples})


def _of_choice(records: list[Decision | Rescored], room: int) -> Row:
    (record,) = records
    name = "score" if isinstance(record, Rescored) else "expected_utility"
    ranked = [[own["text"], words.number(own[name])] for own in record.top]
    figures = {name.replace("_", " "): Cell.of(getattr(record, name))}
    return Row({"chosen output": record.text}, figures, {"top": _fitting(ranked, room)})


def _of_score(records: list[Score], room: int) -> Row:
    (record,) = records
    count = len(record.tokens)
    figures = {"log p": Cell.of(record.log_prob), "tokens": Cell(str(count), "", count)}
    return Row({"given output": record.text or ""}, figures, {})


def _of_difference(comparison: Comparison, row: Data) -> Row:
    names = comparison.names or ["a", "b"]
    texts = {"input": row["source"] or "", "reference": " | ".join(row["references"])}
    texts |= {f"{name} says": _said(text) for name, text in zip(names, row["texts"], strict=True)}
    figures = {
        name: Cell.of(row[side], row[f"{side}_interval"])
        for side, name in zip("ab", names, strict=True)
    }
    gap = Cell.of(row["difference"], row.get("difference_interval"))
    return Row(texts, figures | {" − ".join(names): gap}, {})


def _fitting(
    entries: list[list[Any]], room: int, is_wanted: Callable[[list[Any]], bool] = lambda _: False
) -> Data:
    """The first entries that fit in `room`, those that are wanted, and the number of the others."""
    kept: list[list[Any]] = []
    for entry in entries:
        room -= len(entry[0]) + _ENTRY_CHARACTERS * (len(entry) - 1)
        if room >= 0 or len(kept) < _LEAST_LISTED or is_wanted(entry):
            kept.append(entry)
    return {"entries": kept, "more": len(entries) - len(kept)}


_KINDS: dict[type, Callable[[list[Any], int], Row]] = {
    Answers: _of_answers,
    Estimate: _of_estimates,
    Sample: _of_samples,
    Decision: _of_choice,
    Rescored: _of_choice,
    Score: _of_score,
}
