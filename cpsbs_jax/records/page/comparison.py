"""What the page of `compare` or of `versus` shows."""

import dataclasses
from collections.abc import Mapping, Sequence

from cpsbs_jax.records import folders, gap_words, run_in_words, words
from cpsbs_jax.records.by_input import RunNotes, by_input
from cpsbs_jax.records.gap_words import clear_side, metric_of, quoted
from cpsbs_jax.records.kinds import ComparedRow, Comparison, Figure, Gap, MovedOutput
from cpsbs_jax.records.notices import warning_text
from cpsbs_jax.records.page import rows
from cpsbs_jax.records.page.rows import Cell, Data, Row
from cpsbs_jax.records.page.run_warnings import RunWarnings
from cpsbs_jax.records.words import ELSEWHERE, HERE, counted, number, span

_INTERVALS = [f"95% interval {HERE}", ELSEWHERE]
_GAP = "gap"


def without_folders(gap: Comparison) -> Comparison:
    """An older comparison may have paths as its names and as its settings."""
    names = list(map(_name_alone, gap.names))
    settings = list(map(run_in_words.stored_without_folders, gap.settings))
    return dataclasses.replace(gap, names=names if len(set(names)) > 1 else [], settings=settings)


def _name_alone(name: str) -> str:
    """A model on the hub keeps its owner."""
    is_path = name.endswith(".jsonl") or name.count("/") != 1
    return folders.name_alone(name) if is_path else folders.without_folders(name)


def of_comparisons(comparisons: Sequence[Comparison]) -> Data:
    firsts = gap_words.deciding(comparisons)
    first, is_several = firsts[0], len(firsts) > 1
    codes = dict.fromkeys(code for gap in comparisons for code in gap.warnings)
    room = rows.room_for(sum(len(gap.rows) for gap in firsts))
    labelled = [
        (row["input"], _of_row(row, quoted(gap), room, is_several))
        for gap in firsts
        for row in gap.rows
    ]
    ranked = _best_first(firsts)
    return {
        "verdict": gap_words.overall(firsts),
        "remarks": gap_words.how_measured(comparisons),
        "purpose": f"This compares {len(firsts) + 1} runs on {counted(first.inputs, 'input')}.",
        "picture": _picture(ranked),
        "ranking": _ranking(ranked) if is_several else None,
        "figures": _figures(comparisons, is_several),
        "settings": _departures(firsts) if is_several else _side_by_side(first),
        "warnings": [*map(warning_text, codes), *_cuts(firsts)],
        "table": rows.table("row", labelled),
        "tableTitle": f"The {counted(len(labelled), 'row')} that moved most in {metric_of(first)}",
        "tableNotes": _counts(first, is_several),
    }


def of_versus(records: Sequence[Gap], comparisons: Sequence[Comparison], notes: RunNotes) -> Data:
    """Every input has a row. An unfinished run has no `comparisons`."""
    inputs = by_input(records)
    settings = list(run_in_words.what_was_run(notes).items())
    data = of_comparisons(comparisons) if comparisons else {"figures": [], "settings": settings}
    names = quoted(comparisons[0]) if comparisons else ('"a"', '"b"')
    warnings, room = RunWarnings(inputs, notes), rows.room_for(len(inputs))
    by_line: dict[tuple[int, object], list[Gap]] = {}
    for record in records:
        by_line.setdefault((record.line, record.id), []).append(record)
    labelled = []
    for of_input in sorted(by_line.values(), key=lambda of_input: _rank(of_input[0])):
        first = of_input[0]
        row = _of_records(of_input, names, room, "audio_folder" in notes)
        row.details.update(rows.remarks(of_input, warnings.by_line.get(first.line, [])))
        labelled.append((first.line if first.id is None else first.id, row))
    return data | {
        "warnings": [*warnings.messages, *_cuts(comparisons[:1])],
        "table": rows.table("row", labelled),
        "tableTitle": f"Each input's {words.metric_name(records[0].metric)}",
    }


def _best_first(firsts: Sequence[Comparison]) -> list[Comparison]:
    if isinstance(firsts[0].difference, list):
        return list(firsts)
    sign = gap_words.better_sign(firsts[0]) or 1
    return sorted(firsts, key=lambda gap: sign * gap.difference)


def _picture(ranked: Sequence[Comparison]) -> Data | None:
    """Each gap with its interval, on one axis with 0 and the margin."""
    first, (a, b) = ranked[0], quoted(ranked[0])
    if isinstance(first.difference, list):
        return None
    decides = HERE if first.on_these_inputs else ELSEWHERE
    if len(ranked) > 1:
        b, kind = "each run", f", with its interval {decides}"
        lines = [
            _line(quoted(gap)[1], gap, gap_words.deciding_interval(gap), gap.verdict)
            for gap in ranked
        ]
    else:
        kind = ", with 95% intervals"
        both = {HERE: first.interval, ELSEWHERE: first.interval_over_inputs}
        lines = [
            _line(where, first, ends, first.verdict if where == decides else None)
            for where, ends in both.items()
            if ends
        ]
    sign = gap_words.better_sign(first)
    reading = "If an interval crosses 0, the gap may be noise."
    if first.verdict:
        reading = "An interval passes if it misses the shaded part, and fails if it lies in it."
    left, right = ("better", "worse")[::sign] if sign else ("higher", "lower")
    run = b if len(ranked) == 1 else "the run"
    return {
        "caption": f"The {metric_of(first)} of {a} minus that of {b}{kind}. {reading}",
        "lines": lines,
        "margin": None if first.margin is None else _margin(first.margin, sign or 1),
        "sides": [
            f"←\N{NO-BREAK SPACE}{run} is {left}",
            "0",
            f"{run} is {right}\N{NO-BREAK SPACE}→",
        ],
    }


def _margin(size: float, side: int) -> Data:
    """Where on the axis b begins to be too much worse, and on which side of that it is."""
    return {"at": side * size, "side": side, "label": f"margin {size:g}"}


def _line(label: str, gap: Comparison, ends: list[Figure] | None, verdict: str | None) -> Data:
    figures = number(gap.difference) + f" ({span(ends)})" * bool(ends)
    return {
        "label": label,
        "figures": figures,
        "value": gap.difference,
        "ends": ends,
        "verdict": verdict,
    }


def _ranking(ranked: Sequence[Comparison]) -> Data:
    """The runs in the order of their scores, with a among them."""
    first, a = ranked[0], quoted(ranked[0])[0]
    lines = [
        [quoted(gap)[1], number(gap.b), f"{gap_words.outcome(gap)}. {gap_words.remedy(gap)}"]
        for gap in ranked
    ]
    sign = gap_words.better_sign(first) or 1
    ahead = sum(
        not isinstance(gap.difference, list) and sign * gap.difference < 0 for gap in ranked
    )
    lines.insert(ahead, [a, number(first.a), "the others are set against it."])
    return {
        "rows": [
            ["run", metric_of(first), f"against {a}"],
            *([name, score, told[0].upper() + told[1:].rstrip()] for name, score, told in lines),
        ],
        "note": f"Each run is tested only against {a}. The order among the others may be luck.",
    }


def _figures(comparisons: Sequence[Comparison], is_several: bool) -> list[list[str]]:
    a, b = quoted(comparisons[0])
    header = ["figure", a, "that run" if is_several else b, _GAP, *_INTERVALS, "is it noise?"]
    lines = [
        [
            f"{quoted(gap)[1]}: " * is_several + metric_of(gap) + " (biased)" * (not gap.unbiased),
            *map(number, (gap.a, gap.b, gap.difference)),
            *(span(interval) or "-" for interval in (gap.interval, gap.interval_over_inputs)),
            gap_words.noise(gap),
        ]
        for gap in comparisons
    ]
    return [header, *lines]


def _cuts(firsts: Sequence[Comparison]) -> list[str]:
    shares = {
        name: share
        for gap in firsts
        for name, share in zip(
            quoted(gap), (gap.a_unfinished_mass, gap.b_unfinished_mass), strict=True
        )
    }
    return [
        f"the length limit cut {words.percent(share)} of the outputs of {name}"
        for name, share in shares.items()
        if share
    ]


def _side_by_side(gap: Comparison) -> list[list[str]]:
    """The settings in which the runs differ come first."""
    if not any(gap.settings):
        return []
    ours, theirs = gap.settings
    lines = [[name, ours.get(name, "-"), theirs.get(name, "-")] for name in {**ours, **theirs}]
    differing = [[f"{name} (differs)", a, b] for name, a, b in lines if a != b]
    return [["setting", *quoted(gap)], *differing, *(line for line in lines if line[1] == line[2])]


def _departures(firsts: Sequence[Comparison]) -> list[list[str]]:
    """What each run does otherwise than a, and then all of a's settings."""
    if not any(firsts[0].settings):
        return []
    changes = [[f"{quoted(gap)[1]} differs in", _changed(*gap.settings)] for gap in firsts]
    return [*changes, *map(list, firsts[0].settings[0].items())]


def _changed(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    names = (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
    return "\n".join(f"{name}: {theirs.get(name, '-')}" for name in names) or "no setting"


def _counts(gap: Comparison, is_several: bool) -> list[str]:
    """How many inputs moved each way."""
    luck = "Where nothing changed, up to 1 input in 20 has a clear gap by luck."
    if is_several or not gap.higher:
        return [luck] if gap.clearly_higher else []
    (a, b), (up, down) = quoted(gap), gap.higher
    sentences = [
        f"Of the {counted(gap.inputs, 'input')}, {a} is higher on {up:,} and {b} on {down:,}, "
        f"and they tie on {gap.inputs - (gap.unknown or 0) - up - down:,}."
    ]
    if gap.unknown:
        sentences.append(f"The gap is not known on {gap.unknown:,}.")
    if clear := sum(gap.clearly_higher):
        sentences += [f"The gap is clear on {counted(clear, 'input')}.", luck]
    return sentences


def _of_row(row: ComparedRow, names: tuple[str, str], room: int, is_several: bool = False) -> Row:
    a, b = names[0], "that run" if is_several else names[1]
    source = folders.shown_source(row["source"] or "")
    texts = {"input": source, "run": names[1] * is_several}
    texts["reference"] = " | ".join(row["references"])
    for name, text in zip((a, b), row.get("texts", ()), strict=False):
        texts[f"{name} says"] = rows.said(text)
    figures = {
        a: Cell.of(row["a"], row.get("a_interval")),
        b: Cell.of(row["b"], row.get("b_interval")),
        _GAP: Cell.of(row["difference"], row.get("difference_interval")),
    }
    moved = {1: "▼ clearly down", -1: "▲ clearly up"}.get(
        clear_side(row.get("difference_interval"))
    )
    return Row(texts, figures, {"moved": moved} | _shifts(row, names, room))


def _of_records(of_input: Sequence[Gap], names: tuple[str, str], room: int, is_audio: bool) -> Row:
    first = of_input[0]
    if first.term is None:
        return Row({"input": first.source or ""}, {}, {"skipped": True})
    compared: ComparedRow = {
        "source": folders.shown_source(first.source or "", is_audio),
        "references": first.references,
        "a": first.a,
        "b": first.b,
        "difference": first.difference,
        "difference_interval": first.interval,
        "gained": first.gained,
        "lost": first.lost,
    }
    row = _of_row(compared, names, room)
    row.texts["group"] = first.group or ""
    row.details["more"] = {
        f"gap in the {words.metric_name(gap.metric)}": Cell.of(gap.difference, gap.interval)
        for gap in of_input
    }
    return row


def _rank(record: Gap) -> tuple[bool, float]:
    """The clear gaps come first, and then the large ones."""
    size = abs(record.difference) if isinstance(record.difference, int | float) else 0.0
    return not clear_side(record.interval), -size


def _shifts(row: ComparedRow, names: tuple[str, str], room: int) -> Data:
    """The outputs that gained and lost the most probability, from a to b."""

    def listed(outputs: list[MovedOutput]) -> Data:
        entries = [
            [each["text"], each["a"], each["b"], number(each["grade"]), each.get("cut", False)]
            for each in outputs
        ]
        return rows.fitting(entries, room // 2)

    if not row.get("gained") and not row.get("lost"):
        return {}
    return {"names": names, "gained": listed(row["gained"]), "lost": listed(row["lost"])}
