"""A page's table: a row for each input, and what the row opens to show."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cpsbs_jax.records import folders, summary, words
from cpsbs_jax.records.by_input import OfInput, RunNotes, is_of_table, is_skipped
from cpsbs_jax.records.kinds import (
    Answers,
    Decision,
    Estimate,
    Figure,
    Rescored,
    Sample,
    Score,
)
from cpsbs_jax.records.notices import cut_count, warning_text
from cpsbs_jax.records.terms import chances_of

Data = dict[str, Any]  # JSON, for the page's script
# The lists of answers and samples share this many characters, evenly between the inputs.
_LIST_CHARACTERS, _LEAST_LISTED, _ENTRY_CHARACTERS = 6_000_000, 2, 40
_FIGURE_COLUMNS = 3
_DIGITS_OF_BARS = 4


class Cell(NamedTuple):
    """A figure, with what the column is sorted by."""

    text: str
    note: str = ""
    value: float | None = None

    @classmethod
    def of(cls, value: Figure, interval: Sequence[Figure] | None = None) -> "Cell":
        is_number = isinstance(value, int | float) and math.isfinite(value)
        return cls(words.number(value), words.span(interval), value if is_number else None)


class Row(NamedTuple):
    texts: dict[str, str]  # by column
    figures: dict[str, Cell]
    details: Data
    is_right: bool | None = None


def table_of_inputs(
    inputs: list[list[OfInput]], notes: RunNotes, warnings: Mapping[int, list[str]]
) -> Data:
    """`warnings` are those that no record carries, by line."""
    room, is_audio = room_for(len(inputs)), "audio_folder" in notes
    labelled = []
    for records in inputs:
        first = records[0]
        row = Row({}, {}, {"skipped": True})
        if not is_skipped(records):
            row = _KINDS[type(first)](records, room)
        details = row.details | remarks(records, warnings.get(first.line or 0, []))
        row = row._replace(texts=_given(first, is_audio) | row.texts, details=details)
        labelled.append((first.line if first.id is None else first.id, row))
    has_ids = any(records[0].id is not None for records in inputs)
    return table("id" if has_ids else "row" if is_of_table(notes) else "line", labelled)


def room_for(rows: int) -> int:
    """The characters that each row's lists may take."""
    return _LIST_CHARACTERS // max(rows, 1)


def table(label_name: str, labelled: Sequence[tuple[object, Row]]) -> Data:
    """The columns that any input has something in, and the rows."""
    rows = [row for _, row in labelled]
    filled = {name for row in rows for name, text in row.texts.items() if text}
    texts = list(dict.fromkeys(name for row in rows for name in row.texts if name in filled))
    figures = list(dict.fromkeys(name for row in rows for name in row.figures))
    return {
        "labelName": label_name,
        "texts": texts,
        "figures": figures,
        "rows": [
            {
                "label": folders.shown_source(str(label)),
                "texts": [row.texts.get(name, "") for name in texts],
                "figures": [row.figures.get(name, Cell("-")) for name in figures],
                "right": row.is_right,
            }
            | row.details
            for label, row in labelled
        ],
    }


def _given(record: OfInput, is_audio: bool) -> dict[str, str]:
    """The texts that came with an input."""
    gold = "gold answer" if isinstance(record, Answers) else "reference"
    return {
        "input": folders.shown_source(record.source or "", is_audio),
        "group": getattr(record, "group", None) or "",
        gold: " | ".join(getattr(record, "references", ())),
    }


def remarks(records: Sequence[OfInput], warnings: list[str]) -> Data:
    """The tags that mark a closed row, and the notes that say why when it is open."""
    codes = dict.fromkeys(code for record in records for code in getattr(record, "warnings", ()))
    notes = [*warnings, *map(warning_text, codes)]
    tags = ["warning"] if notes else []
    if share := summary.cut_share(records):
        tags.append(f"{words.percent(share)} cut")
        notes.append(f"the length limit cut {words.percent(share)} of the outputs, by probability")
    elif count := cut_count(records[0]):
        tags.append(f"{count:,} cut")
        notes.append(words.cut_outputs(count))
    return {"tags": tags, "notes": notes} if notes else {}


def _of_answers(records: list[Answers], room: int) -> Row:
    (record,) = records
    top = record.answers[0] if record.answers else None
    chances = {
        words.metric_name(name): Cell.of(chance["estimate"], chance["interval"])
        for name, chance in chances_of(record).items()
        if name != words.SAME_AS_CORRECT
    }
    figures = dict(itertools.islice(chances.items(), 1))
    if top:
        figures["likeliest answer's probability"] = Cell.of(top["probability"], top["interval"])
    if record.unseen_mass is not None:
        figures["unseen"] = Cell.of(record.unseen_mass)
    answers = [
        [answer["answer"], answer["probability"], answer["interval"], answer.get("correct", False)]
        for answer in record.answers
    ]
    samples = [
        [sample["text"], sample["weight"], sample.get("cut", False)] for sample in record.samples
    ]
    details = {
        "more": chances | ({"entropy of the answers": Cell.of(record.entropy)} if top else {}),
        "answers": fitting(answers, room // 2, is_wanted=lambda entry: entry[3]),
        "samples": fitting(samples, room // 2),
    }
    for entry in details["answers"]["entries"]:
        probability, interval = entry[1:3]
        ends = [end and round(end, _DIGITS_OF_BARS) for end in interval or ()]
        entry[1:3] = Cell.of(probability, interval), ends
    is_right = None if record.correct is None else bool(top and top.get("correct"))
    return Row(
        {"likeliest answer": said(top["answer"] if top else None)}, figures, details, is_right
    )


def said(text: str | None) -> str:
    """An empty answer is not the same as none."""
    return "" if text is None else text or "(empty)"


def _of_estimates(records: list[Estimate], room: int) -> Row:
    has_rivals = len({(record.method, record.estimator) for record in records}) > 1 and (
        len({record.metric for record in records}) < len(records)
    )
    figures = {}
    for record in records:
        how = f" ({record.method}, {record.estimator})" if has_rivals else ""
        figures[words.metric_name(record.metric) + how] = Cell.of(record.estimate, record.interval)
    shown = dict(itertools.islice(figures.items(), _FIGURE_COLUMNS))
    if (unseen := records[0].unseen_mass) is not None:
        shown["unseen"] = Cell.of(unseen)
    return Row({}, shown, {"more": figures})


def _of_samples(records: list[Sample], room: int) -> Row:
    totals: dict[str, float] = defaultdict(float)
    cut = set()
    for h in (h for sample in records for h in sample.hypotheses):
        weight = math.exp(h.log_prob if h.log_weight is None else h.log_weight)
        totals[h.text] += weight / len(records)
        if not h.finished:
            cut.add(h.text)
    first, figures = records[0], {}
    if first.hypotheses:
        figures["unseen"] = Cell.of(1 - summary.found_mass(first))
        best = next(h for h in first.hypotheses if h.text == first.best)
        bound = "at most" if best.least_log_prob is not None else ""
        figures["log p"] = Cell.of(best.log_prob)._replace(note=bound)
        figures["distinct texts"] = Cell(str(len(totals)), "", len(totals))
    heaviest_first = sorted(totals, key=lambda text: -totals[text])
    samples = fitting([[text, totals[text], text in cut] for text in heaviest_first], room)
    return Row({"best output": first.best}, figures, {"samples": samples})


def _of_choice(records: list[Decision | Rescored], room: int) -> Row:
    (record,) = records
    name = "score" if isinstance(record, Rescored) else "expected_utility"
    ranked = [[entry["text"], words.number(entry[name])] for entry in record.top]
    figures = {name.replace("_", " "): Cell.of(getattr(record, name))}
    return Row({"chosen output": record.text}, figures, {"top": fitting(ranked, room)})


def _of_score(records: list[Score], room: int) -> Row:
    (record,) = records
    count = len(record.tokens)
    figures = {"log p": Cell.of(record.log_prob), "tokens": Cell(str(count), "", count)}
    return Row({"given output": record.text or ""}, figures, {})


def fitting(
    entries: list[list], room: int, is_wanted: Callable[[list], bool] = lambda _: False
) -> Data:
    """The first entries that fit in `room`, those that are wanted, and the number of the others."""
    kept: list[list] = []
    for entry in entries:
        room -= len(entry[0]) + _ENTRY_CHARACTERS * (len(entry) - 1)
        if room >= 0 or len(kept) < _LEAST_LISTED or is_wanted(entry):
            kept.append(entry)
    return {"entries": kept, "more": len(entries) - len(kept)}


_KINDS: dict[type, Callable[[list, int], Row]] = {
    Answers: _of_answers,
    Estimate: _of_estimates,
    Sample: _of_samples,
    Decision: _of_choice,
    Rescored: _of_choice,
    Score: _of_score,
}
