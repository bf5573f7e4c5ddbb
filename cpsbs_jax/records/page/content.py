"""What a page shows, as plain data for its script. Every figure is already in its words."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cpsbs_jax.records import folders, run_in_words, summary, words
from cpsbs_jax.records.by_input import (
    AnyRecord,
    OfInput,
    RunNotes,
    by_input,
    is_skipped,
    is_unfinished,
)
from cpsbs_jax.records.kinds import Comparison, Estimate
from cpsbs_jax.records.notices import warning_text
from cpsbs_jax.records.page.rows import Data, table_of_gaps, table_of_inputs
from cpsbs_jax.records.page.run_warnings import RunWarnings
from cpsbs_jax.records.results import means_shown
from cpsbs_jax.records.terms import range_of
from cpsbs_jax.records.words import ELSEWHERE, HERE, counted, number, span

_BARS = 10


def content(records: Sequence[AnyRecord], notes: RunNotes) -> Data:
    """`notes` are those of the run, if it has any."""
    means = means_shown(records, notes)
    gaps = [
        _without_folders(record)
        for record in records
        if isinstance(record, Comparison) and record.metric != words.SAME_AS_CORRECT
    ]
    data = _of_comparison(gaps) if gaps else _of_run(by_input(records), means, notes)
    data["headline"] = summary.headline(gaps or records, means, notes)
    data["warnings"] = [f"{text[:1].upper()}{text[1:]}." for text in data["warnings"]]
    data["terms"] = _terms(data, gaps or means)
    return data


def _of_run(inputs: list[list[OfInput]], means: Sequence[Estimate], notes: RunNotes) -> Data:
    warnings = RunWarnings(inputs, notes)
    table = table_of_inputs(inputs, notes, warnings.by_line) if inputs else None
    used = [of_input[0] for of_input in inputs if not is_skipped(of_input)]
    sizes = Counter(getattr(record, "group", None) for record in used)
    figures = [_figure(mean, means) for mean in means if mean.group is None]
    groups = [
        [_with_size(mean.group, sizes[mean.group]), *_figure(mean, means)]
        for mean in means
        if mean.group is not None
    ]
    header = ["figure", "value", f"95% interval {HERE}", ELSEWHERE]
    settings = run_in_words.what_was_run(notes)
    picture = _histogram(table, next(iter(means), None)) if table else None
    return {
        "facts": _facts(settings, len(used), len(inputs) - len(used)),
        "purpose": run_in_words.purpose(notes),
        "picture": None if is_unfinished(notes) else picture,
        "figures": [header, *figures] if figures else [],
        "groups": [["group", *header], *groups] if groups else [],
        "unsettled": summary.unsettled(means),
        "settings": list(settings.items()),
        "warnings": warnings.messages,
        "tableTitle": "Each input",
        "table": table,
    }


def _facts(settings: Mapping[str, str], used: int, skipped: int) -> list[tuple[str, str]]:
    """What a reader needs before any figure: which model, on how many of which inputs."""
    count = f"{used:,}" + f", and {skipped:,} skipped" * bool(skipped)
    facts = {
        "Model": settings.get("served as") or settings.get("model"),
        "Saved samples": None if "model" in settings else settings.get("saved samples"),
        "Data set": settings.get("data set"),
        "Inputs": count if used or skipped else None,
    }
    return [(name, value) for name, value in facts.items() if value]


def _with_size(group: str, size: int) -> str:
    """Corpus means that come without their inputs have no size."""
    return f"{group} ({counted(size, 'input')})" if size else group


def _figure(mean: Estimate, means: Sequence[Estimate]) -> list[str]:
    rivals = {(other.method, other.estimator) for other in means if other.metric == mean.metric}
    remarks = [f"{mean.method}, {mean.estimator}"] * (len(rivals) > 1)
    remarks += ["biased"] * (not mean.unbiased)
    name = words.metric_name(mean.metric, mean.method == "mbr")
    return [
        name + "".join(f" ({remark})" for remark in remarks),
        number(mean.estimate),
        span(mean.interval) or "-",
        span(mean.interval_over_inputs) or "-",
    ]


def _histogram(table: Data, mean: Estimate | None) -> Data | None:
    """Of the table's first figure."""
    values = [row["figures"][0].value for row in table["rows"] if row["figures"]]
    known = [value for value in values if value is not None]
    if not known:
        return None
    name = table["figures"][0]
    is_mean = mean is not None and name.startswith(words.metric_name(mean.metric))
    within = (
        range_of(mean.metric, mean) if mean and is_mean else (0, 1) if name == "unseen" else None
    )
    within = within if within and all(map(words.is_known, within)) else None
    counts, edges = np.histogram(np.clip(known, *within) if within else known, _BARS, within)
    return {
        "caption": f"The number of inputs, by their {name}{' probability' * (name == 'unseen')}",
        "counts": counts.tolist(),
        "edges": [f"{edge:.3g}" for edge in edges],
    }


def _without_folders(gap: Comparison) -> Comparison:
    """A run may be named by its model's path, and an older comparison has paths as settings."""
    names = [folders.without_folders(name) for name in gap.names]
    settings = list(map(run_in_words.stored_without_folders, gap.settings))
    return dataclasses.replace(gap, names=names if len(set(names)) > 1 else [], settings=settings)


def _of_comparison(records: Sequence[Comparison]) -> Data:
    first = records[0]
    a, b = first.names or ["a", "b"]
    header = ["figure", a, b, f"{a} − {b}", f"95% interval {HERE}", ELSEWHERE, "is it noise?"]
    figures = [
        [
            words.metric_name(gap.metric, gap.of_choices or False)
            + " (biased)" * (not gap.unbiased),
            *map(number, (gap.a, gap.b, gap.difference)),
            *(span(interval) or "-" for interval in (gap.interval, gap.interval_over_inputs)),
            summary.noise(gap),
        ]
        for gap in records
    ]
    codes = dict.fromkeys(code for gap in records for code in gap.warnings)
    warnings = list(map(warning_text, codes))
    for name, cut in ((a, first.a_unfinished_mass), (b, first.b_unfinished_mass)):
        warnings += [f"the length limit cut {cut:.0%} of the outputs of {name}"] if cut else []
    name, shown = words.metric_name(first.metric, first.of_choices or False), len(first.rows)
    inputs, higher = words.counted(first.inputs, "input"), ""
    if first.higher:
        higher = f" {a} is higher on {first.higher[0]:,} of them, and {b} on {first.higher[1]:,}."
    return {
        "purpose": f"This compares two runs on the same {inputs}.{higher}",
        "picture": _gap(first, name, a, b),
        "figures": [header, *figures],
        "settings": _side_by_side(first.settings, a, b),
        "warnings": warnings,
        "table": table_of_gaps(first),
        "tableTitle": f"The {words.counted(shown, 'input')} on which the {name} differs most",
    }


def _gap(gap: Comparison, name: str, a: str, b: str) -> Data | None:
    if isinstance(gap.difference, list):
        return None
    intervals = {HERE: gap.interval, ELSEWHERE: gap.interval_over_inputs}
    return {
        "caption": f"The {name} of {a} minus that of {b}, with 95% intervals. "
        "If one crosses 0, the gap may be noise.",
        "value": gap.difference,
        "intervals": [
            [f"{where}: {span(ends)}", *ends] for where, ends in intervals.items() if ends
        ],
        "sides": [f"← {b} is higher", "0", f"{a} is higher →"],
    }


def _side_by_side(settings: Sequence[Mapping[str, str]], a: str, b: str) -> list[list[str]]:
    """Those in which the runs differ come first."""
    if not any(settings):
        return []
    ours, theirs = settings
    rows = [[name, ours.get(name, "-"), theirs.get(name, "-")] for name in {**ours, **theirs}]
    differing = [[f"{name} (differs)", *values] for name, *values in rows if values[0] != values[1]]
    return [["setting", a, b], *differing, *(row for row in rows if row[1] == row[2])]


def _terms(data: Data, figures: Sequence[Estimate | Comparison]) -> dict[str, str]:
    """The meaning of each term that this page uses."""
    terms = {}
    for figure in figures:
        of_choices = figure.of_choices if isinstance(figure, Comparison) else figure.method == "mbr"
        name, meaning = words.explained(figure.metric, of_choices or False)
        terms[name] = meaning
    table = data["table"] or {"texts": [], "figures": [], "rows": []}
    cells = (cell for row in data["figures"] for cell in row)
    used = " ".join([*table["texts"], *table["figures"], *cells])
    used += " 95% interval" * any("answers" in row for row in table["rows"])
    used += " weight" * any("samples" in row for row in table["rows"])
    used += " at least, at most" * ("at least" in used or "at most" in used)
    return terms | {term.strip(): meaning for term, meaning in words.TERMS.items() if term in used}
