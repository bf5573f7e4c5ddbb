"""Records as a table for people, a few rows at a time."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from cpsbs_jax.cli.output import Sink
from cpsbs_jax.cli.terminal import printable
from cpsbs_jax.records.kinds import Decision, Estimate, Rescored, Sample, Score

_LAYOUTS = {
    Sample: ("{:>5} {:>6} {:>9} {:>10}  {}", "line", "repeat", "log_prob", "weight", "text"),
    Score: ("{:>5} {:>6} {:>10} {:>14}", "line", "tokens", "log_prob", "model_log_prob"),
    Estimate: (
        "{:>5} {:<14} {:<10} {:<8} {:>9} {:>9}  {:<20} {}",
        *("line", "method", "estimator", "metric", "estimate", "std_error", "95% interval", ""),
    ),
    Decision: ("{:>5} {:>9}  {}", "line", "utility", "text"),
    Rescored: ("{:>5} {:>9}  {}", "line", "score", "text"),
}


class Table(Sink):
    def __init__(self, kind: type):
        self._layout, *names = _LAYOUTS[kind]
        self._pending = [tuple(names)]

    def add(self, records: list[Any]) -> None:
        rows, self._pending = self._pending + [row for r in records for row in _rows(r)], []
        encoding = sys.stdout.encoding or "utf-8"
        for row in rows:
            text = printable(self._layout.format(*row)).rstrip()
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()

    def finish(self, results: dict[str, Any]) -> None:
        self.add(results.get("corpus_means", []))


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
    else:
        name = "score" if isinstance(record, Rescored) else "expected_utility"
        for entry in record.top or [{name: None, "text": ""}]:
            yield record.line, _figure(entry[name]), entry["text"]


def _estimate_rows(record: Estimate) -> Iterator[tuple]:
    """One row for each component of the metric."""
    figures = record.estimate, record.std_error, *(record.interval or (None, None))
    columns = np.broadcast_arrays(*(np.ravel(np.array(figure, object)) for figure in figures))
    notes = ["biased"] * (not record.unbiased) + [w.replace("_", " ") for w in record.warnings]
    for i, (estimate, error, low, high) in enumerate(zip(*columns, strict=True)):
        metric = f"{record.metric}[{i}]" if np.ndim(record.estimate) else record.metric
        interval = "-" if low is None else f"{_figure(low)} to {_figure(high)}"
        name = record.line or "mean", record.method, record.estimator, metric
        yield *name, _figure(estimate), _figure(error, ".3g"), interval, ", ".join(notes)


def _figure(value: float | None, form: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, form or (".2e" if 0 < abs(value) < 0.01 else ".4f"))
