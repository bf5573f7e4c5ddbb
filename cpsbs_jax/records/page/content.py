"""What a page shows, as plain data for its script. Every figure is already in its words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpsbs_jax.records import summary, words
from cpsbs_jax.records.figures import range_of
from cpsbs_jax.records.kinds import Comparison, Estimate
from cpsbs_jax.records.notices import WARNINGS, Notices
from cpsbs_jax.records.page.rows import Data, table_of
from cpsbs_jax.records.results import corpus_means
from cpsbs_jax.records.words import ELSEWHERE, HERE, number, span

_BARS = 10


def content(records: Sequence[Any], notes: Mapping[str, Any]) -> Data:
    """`notes` are those of the run, if it has any."""
    is_comparison = bool(records) and isinstance(records[0], Comparison)
    are_means = bool(records) and isinstance(records[0], Estimate) and records[0].line is None
    means = records if are_means else corpus_means(records)
    data: Data = {"headline": summary.headline(records, means), "purpose": words.purpose(notes)}
    data["table"] = table_of(records) if records and not are_means else None
    data |= (
        _of_comparison(records) if is_comparison else _of_run(records, means, notes, data["table"])
    )
    if notes.get("complete") is False:
        data["warnings"].insert(0, "the run did not finish, so inputs are missing")
    data["warnings"] = [f"{own[:1].upper()}{own[1:]}." for own in data["warnings"]]
    data["terms"] = _terms(data, records if is_comparison else means)
    return data


def _of_run(
    records: Sequence[Any], means: Sequence[Estimate], notes: Mapping[str, Any], table: Data | None
) -> Data:
    figures = [_figure(mean, means) for mean in means if mean.metric != "pass@1"]
    settings = [[name, value] for name, value in words.what_was_run(notes).items()]
    return {
        "picture": table and _histogram(table, means[0] if means else None),
        "figures": [["figure", "value", f"95% interval {HERE}", ELSEWHERE], *figures]
        if means
        else [],
        "settings": settings,
        "warnings": list(dict.fromkeys([*notes.get("warnings", ()), *Notices(records).messages()])),
        "tableTitle": "Each input",
    }


def _figure(mean: Estimate, means: Sequence[Estimate]) -> list[str]:
    rivals = {(own.method, own.estimator) for own in means if own.metric == mean.metric}
    remarks = [f"{mean.method}, {mean.estimator}"] * (len(rivals) > 1)
    remarks += [f"group {mean.group}"] * (mean.group is not None) + ["biased"] * (not mean.unbiased)
    name = words.metric_name(mean.metric, mean.method == "mbr") + "".join(
        f" ({r})" for r in remarks
    )
    return [
        name,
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
    counts, edges = np.histogram(np.clip(known, *within) if within else known, _BARS, within)
    return {
        "caption": f"The number of inputs, by their {name}{' probability' * (name == 'unseen')}",
        "counts": counts.tolist(),
        "edges": [f"{edge:.3g}" for edge in edges],
    }


def _of_comparison(records: Sequence[Comparison]) -> Data:
    first = records[0]
    a, b = first.names or ["a", "b"]
    header = ["figure", a, b, f"{a} − {b}", f"95% interval {HERE}", ELSEWHERE, "is it noise?"]
    figures = [
        [
            words.metric_name(own.metric, own.of_choices or False)
            + " (biased)" * (not own.unbiased),
            *map(number, (own.a, own.b, own.difference)),
            *(span(interval) or "-" for interval in (own.interval, own.interval_over_inputs)),
            summary.noise(own),
        ]
        for own in records
        if own.metric != "pass@1"
    ]
    codes = dict.fromkeys(code for own in records for code in own.warnings)
    warnings = [WARNINGS.get(code, code.replace("_", " ")) for code in codes]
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
        "tableTitle": f"The {words.counted(shown, 'input')} on which the {name} differs most",
    }


def _gap(found: Comparison, name: str, a: str, b: str) -> Data | None:
    if isinstance(found.difference, list):
        return None
    intervals = {HERE: found.interval, ELSEWHERE: found.interval_over_inputs}
    return {
        "caption": f"The {name} of {a} minus that of {b}, with 95% intervals. "
        "If one crosses 0, the gap may be noise.",
        "value": found.difference,
        "intervals": [[f"{where}: {span(own)}", *own] for where, own in intervals.items() if own],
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
    for own in (own for own in figures if own.metric != "pass@1"):
        of_choices = own.of_choices if isinstance(own, Comparison) else own.method == "mbr"
        name, meaning = words.explained(own.metric, of_choices or False)
        terms[name] = meaning
    table = data["table"] or {"texts": [], "figures": [], "rows": []}
    cells = (cell for row in data["figures"] for cell in row)
    used = " ".join([*table["texts"], *table["figures"], *cells])
    used += " 95% interval" * any("answers" in row for row in table["rows"][:1])
    used += " weight" * any("samples" in row for row in table["rows"][:1])
    return terms | {term.strip(): meaning for term, meaning in words.TERMS.items() if term in used}
