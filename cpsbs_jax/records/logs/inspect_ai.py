"""Inspect's logs, through its own reader, and what our solver and scorer keep in them."""

import dataclasses
import functools
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from inspect_ai.log import (
    EvalLog,
    EvalSample,
    EvalSampleSummary,
    read_eval_log,
    read_eval_log_sample_summaries,
)
from inspect_ai.scorer import Score, value_to_float

from cpsbs_jax.common import storage
from cpsbs_jax.records import plain_samples
from cpsbs_jax.records.jsonl import from_line, to_line
from cpsbs_jax.records.kinds import Estimate, Sample
from cpsbs_jax.records.logs import scores
from cpsbs_jax.records.logs.log import Log, Row

# The key of the weighted texts in a sample's store, and of their scores in a score's metadata.
# The estimate's fields stand beside the latter, since a log's summaries keep only short values.
KEY = "cpsbs_jax"
_SHORTENED = "(content truncated)"  # ends a long input in a summary
_MEANS = "accuracy", "mean"  # Inspect's names for the mean of the scores
_Record = TypeVar("_Record", Sample, Estimate)
_Logged = EvalSample | EvalSampleSummary  # one epoch of one row
_Epoch = TypeVar("_Epoch", bound=_Logged)
as_number = value_to_float()


def packed(record: Sample | Estimate) -> dict[str, object]:
    """A record as JSON for a log."""
    return json.loads(to_line(record))


def unpacked(fields: object, kind: type[_Record]) -> _Record:
    return from_line(json.dumps(fields), kind)


def estimate_in(score: Score) -> Estimate | None:
    """What `weighted` kept. None for another scorer's, and for a score that someone has edited."""
    fields = score.metadata or {}
    is_ours = KEY in fields and fields.get("estimate") == score.value
    return unpacked(fields | {KEY: None}, Estimate) if is_ours else None


def weighted_rows(rows: Sequence[Sequence[Score]]) -> list[Estimate]:
    """A record for each row, from the scores that `weighted` gave to its epochs."""
    epochs = [[estimate_in(score) or _as_edited(score) for score in row] for row in rows]
    records = [scores.of_epochs([e for e in row if e.estimate is not None]) for row in epochs]
    # The rows share a range only if every epoch had the same.
    ranges = {tuple(e.metric_range or ()) for row in epochs for e in row if e.estimate is not None}
    within = list(ranges.pop()) or None if len(ranges) == 1 else None
    return [dataclasses.replace(record, metric_range=within) for record in records]


def _as_edited(score: Score) -> Estimate:
    value = as_number(score.value)
    if math.isnan(value):
        return scores.UNSCORED
    return scores.of_one_output(value, scores.range_of_scores([value]), is_certain=True)


class InspectLog(Log):
    tool = "Inspect"

    def __init__(self, path: Path, is_zipped: bool, with_texts: bool):
        self.path, self.files, self.warnings = path, [path], []
        try:
            log, samples = _read(path, is_zipped, with_texts)
        except Exception as error:  # the reader's errors have no common kind
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ValueError(f"{path} is cut off, or is no log of Inspect ({cause})") from None
        self._log, self._epochs = log, log.eval.config.epochs or 1
        self._check_whole(len(samples))
        self._by_row = _by_row(samples, log)
        self.rows = [_row_of(epochs[0]) for epochs in self._by_row]
        ours = (step for step in log.plan.steps if step.solver.endswith("weighted_generate"))
        self.task = log.eval.task
        self.model = next((str(step.params.get("model")) for step in ours), log.eval.model)

    def _check_whole(self, count: int) -> None:
        log = self._log
        if log.status != "success":
            raise ValueError(
                f"{self.path} is cut off: its status is {log.status}; see `inspect eval-retry`"
            )
        if log.invalidated:
            raise ValueError(f"{self.path} has samples that were marked as invalid")
        expected = log.results.total_samples if log.results else 1
        if count < expected:
            raise ValueError(f"{self.path} is cut off: it has {count} of {expected} samples")

    @functools.cached_property
    def _is_greedy(self) -> bool:
        """A solver's own temperature comes before the task's, and that before the model's."""
        log = self._log
        of_steps = {step.params.get("temperature") for step in log.plan.steps} - {None}
        of_task = {log.plan.config.temperature} - {None}
        return (of_steps or of_task or {log.eval.model_generate_config.temperature}) == {0}

    def estimates(self) -> Iterator[Estimate]:
        columns: dict[str, list[Estimate]] = {}
        every = (epoch.scores or {} for row in self._by_row for epoch in row)
        scorers = dict.fromkeys(name for given in every for name in given)
        for scorer in scorers:
            rows = [
                [score for epoch in row if (score := (epoch.scores or {}).get(scorer))]
                for row in self._by_row
            ]
            if ours := next(filter(None, (estimate_in(s) for row in rows for s in row)), None):
                # Under the name of the scorer inside, it can be compared with a plain run of that.
                is_taken = ours.metric in scorers or ours.metric in columns
                columns[scorer if is_taken else ours.metric] = weighted_rows(rows)
            else:
                columns |= self._plain_columns(scorer, rows)
        if not columns:
            raise ValueError("; ".join([f"{self.path} has no scores to compare", *self.warnings]))
        for metric, records in columns.items():
            for line, (row, figures) in enumerate(zip(self.rows, records, strict=True), 1):
                yield row.record(line, metric, figures)

    def _plain_columns(self, scorer: str, rows: list[list[Score]]) -> dict[str, list[Estimate]]:
        """A score that is a dictionary has a metric for each of its keys."""
        values = [[score.value for score in row] for row in rows]
        keys = dict.fromkeys(k for row in values for v in row if isinstance(v, Mapping) for k in v)
        columns = {}
        for key in keys or [scorer]:
            numbers = [_numbers(row, key) for row in values]
            metric = f"{scorer}/{key}" if keys else scorer
            if self._is_mean(scorer, key, numbers):
                columns[metric] = self._plain_rows(numbers)
            else:
                self.warnings.append(
                    f"{metric} is not a mean of rows and epochs, so it is left out"
                )
        return columns

    def _is_mean(self, scorer: str, key: str, rows: list[list[float]]) -> bool:
        """Another reducer of epochs, or a scorer's own scale, gives Inspect another figure."""
        means = [math.fsum(row) / len(row) for row in rows if row]
        results = self._log.results.scores if self._log.results else []
        metrics = (each.metrics for each in results if (each.scorer, each.name) == (scorer, key))
        reported = [each[name].value for each in metrics for name in _MEANS if name in each]
        if means and reported:
            return any(scores.is_their_mean(means, figure) for figure in reported)
        reducers = self._log.eval.config.epochs_reducer or ["mean"]
        return bool(means) and (self._epochs == 1 or "mean" in reducers)

    def _plain_rows(self, rows: list[list[float]]) -> list[Estimate]:
        within = scores.range_of_scores([number for row in rows for number in row])
        is_certain = self._is_greedy and all(len(set(row)) < 2 for row in rows)
        if is_certain or self._epochs == 1:
            return [
                scores.of_one_output(row[0], within, is_certain) if row else scores.UNSCORED
                for row in rows
            ]
        return [scores.of_plain_samples(tuple(sorted(row)), within) for row in rows]

    def samples(self) -> Iterator[Sample]:
        rows = _by_row(self._log.samples or [], self._log)
        is_weighted = any(KEY in epoch.store for row in rows for epoch in row)
        written = [
            [epoch.output.completion for epoch in row if not epoch.output.empty] for row in rows
        ]
        is_certain = self._is_greedy and all(len(set(texts)) < 2 for texts in written)
        for line, (row, epochs) in enumerate(zip(self.rows, rows, strict=True), 1):
            if not is_weighted:
                yield plain_samples.of_texts(
                    line, written[line - 1], row.id, row.source, is_certain
                )
                continue
            runs = [unpacked(epoch.store[KEY], Sample) for epoch in epochs if KEY in epoch.store]
            if not runs:
                raise ValueError(f"{self.path} has no texts for the sample {row.id}, which failed")
            for repeat, run in enumerate(runs):
                yield dataclasses.replace(
                    run, line=line, repeat=repeat, id=row.id, source=row.source
                )


def _read(path: Path, is_zipped: bool, with_texts: bool) -> tuple[EvalLog, Sequence[_Logged]]:
    """The summaries of a zipped log have the scores, and are far quicker to read than the rest."""
    if not is_zipped:
        log = read_eval_log(_without_events(path), format="json")
        return log, log.samples or []
    if not with_texts:
        summaries = read_eval_log_sample_summaries(path, "eval")
        if not any(_question_of(each).endswith(_SHORTENED) for each in summaries):
            return read_eval_log(path, header_only=True, format="eval"), summaries
    log = read_eval_log(path, format="eval")
    return log, log.samples or []


def _without_events(path: Path) -> io.BytesIO:
    """A JSON log less its samples' events, on which the reader would spend most of its time."""
    log = json.loads(path.read_bytes())
    for sample in log.get("samples") or []:
        for unread in ("events", "events_data", "timelines", "transcript"):
            sample.pop(unread, None)
    return io.BytesIO(json.dumps(log).encode())


def _by_row(samples: Sequence[_Epoch], log: EvalLog) -> list[list[_Epoch]]:
    """Each row's epochs. Inspect numbers rows that have no ids, and may then shuffle them."""
    ids = log.eval.dataset.sample_ids or []
    numbers = [each for each in ids if isinstance(each, int)]
    in_order = sorted(numbers) if len(numbers) == len(ids) else ids
    rows: dict[str, list[_Epoch]] = {str(each): [] for each in in_order}
    for sample in sorted(samples, key=lambda sample: sample.epoch):
        rows.setdefault(str(sample.id), []).append(sample)
    return [epochs for epochs in rows.values() if epochs]


def _question_of(sample: _Logged) -> str:
    if isinstance(sample.input, str):
        return sample.input
    return next((each.text for each in reversed(sample.input) if each.role == "user"), "")


def _row_of(sample: _Logged) -> Row:
    question, choices = _question_of(sample), sample.choices or None
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    identity = json.dumps([question, targets, choices])
    row = Row(sample.id, question, list(filter(None, targets)), sample.metadata, identity)
    if isinstance(sample.input, str) and not choices:
        return row
    messages = [] if isinstance(sample.input, str) else [each.text for each in sample.input]
    return row._replace(prompt_sha256=storage.digest([question, messages, choices]))


def _numbers(values: Sequence[object], key: str) -> list[float]:
    """The scores of one row's epochs, without those that a scorer could not give."""
    parts = (value.get(key) if isinstance(value, Mapping) else value for value in values)
    numbers = (as_number(part) for part in parts if isinstance(part, str | int | float))
    return list(filter(math.isfinite, numbers))
