"""What a page shows, as plain data for its script. Every figure is already in its words."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cpsbs_jax.records import gap_words, run_in_words, summary, words
from cpsbs_jax.records.by_input import (
    AnyRecord,
    OfInput,
    RunNotes,
    by_input,
    comparisons_in,
    is_skipped,
    is_unfinished,
)
from cpsbs_jax.records.kinds import Comparison, Estimate, Gap
from cpsbs_jax.records.page import comparison
from cpsbs_jax.records.page.rows import Data, table_of_inputs
from cpsbs_jax.records.page.run_warnings import RunWarnings
from cpsbs_jax.records.results import means_shown
from cpsbs_jax.records.terms import range_of
from cpsbs_jax.records.words import ELSEWHERE, HERE, counted, number, span

_BARS = 10


def content(records: Sequence[AnyRecord], notes: RunNotes) -> Data:
    """`notes` are those of the run, if it has any."""
    means = means_shown(records, notes)
    gaps = list(map(comparison.without_folders, gap_words.shown(comparisons_in(records, notes))))
    if of_versus := [record for record in records if isinstance(record, Gap)]:
        data = comparison.of_versus(of_versus, gaps, notes)
    else:
        data = comparison.of_comparisons(gaps) if gaps else _of_run(by_input(records), means, notes)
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
    used += " margin" * bool(data.get("verdict"))
    used += " ".join(data.get("remarks", ()))
    used += " weight" * any("samples" in row for row in table["rows"])
    used += " at least, at most" * ("at least" in used or "at most" in used)
    return terms | {term.strip(): meaning for term, meaning in words.TERMS.items() if term in used}
