"""Records as a table for people, a few rows at a time."""

import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from cpsbs_jax.cli.terminal import printable
from cpsbs_jax.records import summary
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Rescored, Sample, Score
from cpsbs_jax.records.words import ELSEWHERE, HERE

_LAYOUTS = {
    Sample: ("{:>5} {:>6} {:>9} {:>10}  {}", "line", "repeat", "log_prob", "weight", "text"),
    Score: ("{:>5} {:>6} {:>10} {:>14}", "line", "tokens", "log_prob", "model_log_prob"),
    Estimate: (
        "{:>5} {:<14} {:<10} {:<8} {:>9} {:>9}  {:<20} {}",
        *("line", "method", "estimator", "metric", "estimate", "std_error", "95% interval", ""),
    ),
    Answers: ("{:>5} {:>8}  {:<18} {}", "line", "correct", "95% interval", "answers"),
    Comparison: (
        "{:<16} {:>9} {:>9} {:>10}  {:<20} {:<20} {}",
        *("metric", "a", "b", "a - b", HERE, ELSEWHERE, ""),
    ),
    Decision: ("{:>5} {:>9}  {}", "line", "utility", "text"),
    Rescored: ("{:>5} {:>9}  {}", "line", "score", "text"),
}


_MEANS = "{:<16} {:>9}  {:<20} {:<20} {}"
_MEANS_HEADER = "corpus mean", "estimate", HERE, ELSEWHERE, ""


class Display:
    """Unless it `has_rows`, it shows only the corpus means."""

    def __init__(self, kind: type, has_rows: bool):
        self._layout, *names = _LAYOUTS[kind]
        self._header: list[tuple] = [tuple(names)]
        self._has_rows, self._means_are_rows = has_rows, has_rows and kind is Estimate

    def add(self, records: list[Any]) -> None:
        if self._has_rows:
            _show(self._layout, self._header + [row for r in records for row in _rows(r)])
            self._header = []

    def finish(self, means: list[Estimate], sums_up: bool) -> None:
        self.add([mean for mean in means if mean.group is None] if self._means_are_rows else [])
        # Methods and estimators share a metric's spread over inputs, so the first stands for all.
        first = {(mean.metric, mean.group): mean for mean in reversed(means)}
        shown = (mean for mean in means if first[mean.metric, mean.group] is mean)
        rows = [row for mean in shown for row in _mean_rows(mean)]
        if rows and sums_up and (not self._means_are_rows or means[0].interval_over_inputs):
            gap = [("",) * 5] if self._has_rows else []
            _show(_MEANS, [*gap, _MEANS_HEADER, *rows])
        if means and sums_up:
            show_sentence(summary.of_mean(means[0]))


def show_sentence(sentence: str) -> None:
    _show("{}", [("",), *((line,) for line in textwrap.wrap(printable(sentence), 100))])


def _show(layout: str, rows: list[tuple]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for row in rows:
        text = printable(layout.format(*row)).rstrip()
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _rows(record: Any) -> Iterator[tuple]:
    if isinstance(record, Sample):
        for h in record.hypotheses:
            weight = _figure(None if h.log_weight is None else np.exp(h.log_weight), ".4g")
            text = h.text if h.finished else f"{h.text} [cut]"
            yield record.line, record.repeat, _figure(h.log_prob), weight, text
        if not record.hypotheses:
            yield record.line, record.repeat, "-", "-", ""
    elif isinstance(record, Score):
        yield (
            record.line,
            len(record.tokens),
            _figure(record.log_prob),
            _figure(record.model_log_prob),
        )
    elif isinstance(record, Estimate):
        yield from _estimate_rows(record)
    elif isinstance(record, Answers):
        correct: dict = dict(record.correct or {})
        best = (
            f"{each['answer'] or '(empty)'} ({each['probability']:.2f})"
            for each in record.answers[:3]
        )
        interval = _span(*correct.get("interval") or (None, None))
        yield record.line, _figure(correct.get("estimate")), interval, ", ".join(best)
    elif isinstance(record, Comparison):
        figures = [record.a, record.b, record.difference]
        cut = record.a_unfinished_mass or 0, record.b_unfinished_mass or 0
        figures += [*_ends(record.interval), *_ends(record.interval_over_inputs)]
        for metric, own in _components(record.metric, figures):
            spans = _span(*own[3:5]), _span(*own[5:])
            yield (
                metric,
                *map(_figure, own[:3]),
                *spans,
                _remarks(record, any(cut) and "cut: {:.0%} of a, {:.0%} of b".format(*cut)),
            )
    else:
        name = "score" if isinstance(record, Rescored) else "expected_utility"
        for entry in record.top or [{name: None, "text": ""}]:
            yield record.line, _figure(entry[name]), entry["text"]


def _estimate_rows(record: Estimate) -> Iterator[tuple]:
    notes = ["biased"] * (not record.unbiased) + [w.replace("_", " ") for w in record.warnings]
    figures = [record.estimate, record.std_error, *_ends(record.interval)]
    for metric, (estimate, error, low, high) in _components(record.metric, figures):
        name = record.line or "mean", record.method, record.estimator, metric
        yield *name, _figure(estimate), _figure(error, ".3g"), _span(low, high), ", ".join(notes)


def _mean_rows(mean: Estimate) -> Iterator[tuple]:
    figures = [mean.estimate, *_ends(mean.interval), *_ends(mean.interval_over_inputs)]
    for metric, own in _components(mean.metric, figures):
        yield (
            metric,
            _figure(own[0]),
            _span(*own[1:3]),
            _span(*own[3:]),
            _remarks(mean, mean.group is not None and f"group {mean.group}", mean.signature),
        )


def _remarks(record: Estimate | Comparison, *others: str | bool | None) -> str:
    remarks = [not record.unbiased and "biased", *others]
    return ", ".join(remark for remark in remarks if isinstance(remark, str))


def _components(metric: str, figures: list[Any]) -> Iterator[tuple[str, tuple]]:
    """The name and the figures of each component of a metric."""
    columns = np.broadcast_arrays(*(np.ravel(np.array(figure, object)) for figure in figures))
    for i, own in enumerate(zip(*columns, strict=True)):
        yield f"{metric}[{i}]" if np.ndim(figures[0]) else metric, own


def _ends(interval: list[Any] | None) -> list[Any]:
    return interval or [None, None]


def _span(low: float | None, high: float | None) -> str:
    return "-" if low is None else f"{_figure(low)} to {_figure(high)}"


def _figure(value: float | None, form: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, form or (".2e" if 0 < abs(value) < 0.01 else ".4f"))
