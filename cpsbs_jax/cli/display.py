"""Records as a table for people, a few rows at a time."""

import sys
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from cpsbs_jax.cli.terminal import printable
from cpsbs_jax.records import gap_words, summary, words
from cpsbs_jax.records.by_input import AnyRecord
from cpsbs_jax.records.kinds import (
    Answers,
    Comparison,
    Decision,
    Estimate,
    Figure,
    Gap,
    Rescored,
    Sample,
    Score,
)
from cpsbs_jax.records.words import ELSEWHERE, HERE

_LAYOUTS = {
    Sample: ("{} {:>6} {:>9} {:>10}  {}", "line", "repeat", "log_prob", "weight", "text"),
    Score: ("{} {:>6} {:>10} {:>14}", "line", "tokens", "log_prob", "model_log_prob"),
    Estimate: (
        "{} {:<14} {:<10} {:<8} {:>9} {:>9}  {:<20} {}",
        *("line", "method", "estimator", "metric", "estimate", "std_error", "95% interval", ""),
    ),
    Answers: ("{} {:>8}  {:<18} {}", "line", "correct", "95% interval", "answers"),
    Comparison: (
        "{:<16} {:>9} {:>9} {:>10}  {:<20} {:<20} {}",
        *("metric", "a", "b", "a - b", HERE, ELSEWHERE, ""),
    ),
    Gap: (
        "{} {:<16} {:>9} {:>9} {:>10}  {:<20} {}",
        *("line", "metric", "a", "b", "a - b", "95% interval", ""),
    ),
    Decision: ("{} {:>9}  {}", "line", "utility", "text"),
    Rescored: ("{} {:>9}  {}", "line", "score", "text"),
}


_MEANS = "{:<16} {:>9}  {:<20} {:<20} {}"
_MEANS_HEADER = "corpus mean", "estimate", HERE, ELSEWHERE, ""
_LEAST_LABEL_WIDTH = 5


class Display:
    """Unless it `has_rows`, it shows only the corpus means."""

    def __init__(self, kind: type, has_rows: bool):
        self._layout, *names = _LAYOUTS[kind]
        self._header: list[tuple] = [tuple(names)]
        self._has_rows, self._means_are_rows = has_rows, has_rows and kind is Estimate
        self._label_width = 0 if kind is Comparison else _LEAST_LABEL_WIDTH

    def add(self, records: Sequence[AnyRecord]) -> None:
        if not self._has_rows:
            return
        if self._header and records and getattr(records[0], "id", None) is not None:
            self._header = [("id", *self._header[0][1:])]
        rows = self._header + [row for record in records for row in _rows(record)]
        self._header = []
        if self._label_width:
            self._label_width = max([self._label_width, *(len(str(row[0])) for row in rows)])
        _show(self._layout, [(str(label).rjust(self._label_width), *rest) for label, *rest in rows])

    def finish(self, means: list[Estimate], sums_up: bool) -> None:
        means = [mean for mean in means if mean.metric != words.SAME_AS_CORRECT]
        self.add([mean for mean in means if mean.group is None] if self._means_are_rows else [])
        # Methods and estimators share a metric's spread over inputs, so the first stands for all.
        first = {(mean.metric, mean.group): mean for mean in reversed(means)}
        shown = (mean for mean in means if first[mean.metric, mean.group] is mean)
        rows = [row for mean in shown for row in _mean_rows(mean)]
        if rows and sums_up and (not self._means_are_rows or means[0].interval_over_inputs):
            gap = [("",) * 5] if self._has_rows else []
            _show(_MEANS, [*gap, _MEANS_HEADER, *rows])
        if means and sums_up:
            for sentence in [*summary.unsettled(means), summary.of_mean(means[0])]:
                show_sentence(sentence)


def show_comparisons(comparisons: Sequence[Comparison], has_table: bool = True) -> None:
    """The table of gaps, and the result in words."""
    if not comparisons:
        return
    firsts = gap_words.deciding(comparisons)
    for first in firsts:
        if len(firsts) > 1:
            gap = [("",)] if first is not firsts[0] else []
            _show("{}", [*gap, ("{1} against {0}".format(*gap_words.quoted(first)),)])
        of_run = [each for each in gap_words.shown(comparisons) if each.names == first.names]
        if has_table or len(firsts) > 1:
            Display(Comparison, has_rows=True).add(of_run if has_table else [first])
        if len(firsts) > 1 and (remedy := gap_words.remedy(first)):
            _show("{}", [(remedy,)])
    for sentence in [*gap_words.how_measured(comparisons), gap_words.headline(comparisons)]:
        show_sentence(sentence)


def show_sentence(sentence: str) -> None:
    _show("{}", [("",), *((line,) for line in textwrap.wrap(printable(sentence), 100))])


def _show(layout: str, rows: list[tuple]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for row in rows:
        text = printable(layout.format(*row)).rstrip()
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _rows(record: AnyRecord) -> Iterator[tuple]:
    if isinstance(record, Comparison):
        yield from _comparison_rows(record)
        return
    # Warnings name an input by its id, so the table does too.
    label = (record.line or "mean") if record.id is None else record.id
    if isinstance(record, Sample):
        for h in record.hypotheses:
            weight = _figure(None if h.log_weight is None else np.exp(h.log_weight), ".4g")
            text = h.text if h.finished else f"{h.text} [cut]"
            yield label, record.repeat, _figure(h.log_prob), weight, text
        if not record.hypotheses:
            yield label, record.repeat, "-", "-", ""
    elif isinstance(record, Score):
        yield label, len(record.tokens), _figure(record.log_prob), _figure(record.model_log_prob)
    elif isinstance(record, Estimate):
        yield from ((label, *row) for row in _estimate_rows(record))
    elif isinstance(record, Gap):
        yield from ((label, *row) for row in _gap_rows(record))
    elif isinstance(record, Answers):
        correct: dict = dict(record.correct or {})
        best = (
            f"{each['answer'] or '(empty)'} ({each['probability']:.2f})"
            for each in record.answers[:3]
        )
        interval = _span(correct.get("interval"))
        yield label, _figure(correct.get("estimate")), interval, ", ".join(best)
    else:
        name = "score" if isinstance(record, Rescored) else "expected_utility"
        for entry in record.top or [{name: None, "text": ""}]:
            yield label, _figure(entry[name]), entry["text"]


def _comparison_rows(gap: Comparison) -> Iterator[tuple]:
    cut = gap.a_unfinished_mass or 0, gap.b_unfinished_mass or 0
    remarks = _remarks(gap, gap.verdict, any(cut) and "cut: {:.0%} of a, {:.0%} of b".format(*cut))
    for metric, part in _components(gap.metric, gap.difference):
        figures = (_figure(_part(figure, part)) for figure in (gap.a, gap.b, gap.difference))
        spans = _span(gap.interval, part), _span(gap.interval_over_inputs, part)
        yield metric, *figures, *spans, remarks


def _gap_rows(gap: Gap) -> Iterator[tuple]:
    remarks = _remarks(gap, *(code.replace("_", " ") for code in gap.warnings))
    for metric, part in _components(gap.metric, gap.difference):
        figures = (_figure(_part(figure, part)) for figure in (gap.a, gap.b, gap.difference))
        yield metric, *figures, _span(gap.interval, part), remarks


def _estimate_rows(record: Estimate) -> Iterator[tuple]:
    notes = ["biased"] * (not record.unbiased) + [w.replace("_", " ") for w in record.warnings]
    for metric, part in _components(record.metric, record.estimate):
        estimate, error = _part(record.estimate, part), _part(record.std_error, part)
        figures = _figure(estimate), _figure(error, ".3g"), _span(record.interval, part)
        yield record.method, record.estimator, metric, *figures, ", ".join(notes)


def _mean_rows(mean: Estimate) -> Iterator[tuple]:
    remarks = _remarks(mean, mean.group is not None and f"group {mean.group}", mean.signature)
    for metric, part in _components(mean.metric, mean.estimate):
        spans = _span(mean.interval, part), _span(mean.interval_over_inputs, part)
        yield metric, _figure(_part(mean.estimate, part)), *spans, remarks


def _remarks(record: Estimate | Comparison | Gap, *others: str | bool | None) -> str:
    remarks = [not record.unbiased and "biased", *others]
    return ", ".join(remark for remark in remarks if isinstance(remark, str))


def _components(metric: str, figure: Figure) -> list[tuple[str, int]]:
    """The name and the place of each component of a metric."""
    if not np.ndim(figure):
        return [(metric, 0)]
    return [(f"{metric}[{part}]", part) for part in range(np.size(figure))]


def _part(figure: Figure, part: int) -> float | None:
    return np.ravel(figure)[part] if np.ndim(figure) else figure


def _span(interval: list[Figure] | None, part: int = 0) -> str:
    return words.span([_part(end, part) for end in interval or ()], _figure) or "-"


def _figure(value: float | None, form: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, form or (".2e" if 0 < abs(value) < 0.01 else ".4f"))
