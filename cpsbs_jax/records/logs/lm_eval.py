"""What `lm_eval --log_samples` writes: a file for each task, with the run's results beside them."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

from cpsbs_jax.data.fields import Cell
from cpsbs_jax.records import plain_samples
from cpsbs_jax.records.kinds import Estimate, Sample
from cpsbs_jax.records.logs import scores
from cpsbs_jax.records.logs.log import Log, Row
from cpsbs_jax.text.lines import each_line, read_text

_DATE = r"(?P<date>\d{4}-\d\d-\d\dT[\d.-]*\d)"
SAMPLES_NAME = re.compile(rf"samples_(?P<task>.+)_{_DATE}\.jsonl(\.gz)?")
RESULTS_NAME = re.compile(rf".+_{_DATE}\.json")
# Each row has a number for it, but the task's figure is not their mean.
_NO_MEAN = "perplexity"
# An older log does not list its metrics, and this is its one other number.
_NO_METRIC = "doc_id"

_Results = TypedDict(
    "_Results",
    {
        "results": dict[str, dict[str, object]],  # by task or group, and then by metric
        "groups": dict[str, object],
        "n-samples": dict[str, dict[str, int]],
        "model_name": str,
    },
    total=False,
)


@dataclasses.dataclass
class _Document:
    row: Row
    texts: list[str] | None  # None if the model scored given texts, and wrote none
    is_certain: bool  # whether another run would have given the same
    scores: dict[str, object] = dataclasses.field(default_factory=dict)  # by "metric,filter"
    filters: set[str] = dataclasses.field(default_factory=set)


class _Task(NamedTuple):
    name: str | None
    documents: list[_Document]


class LmEvalLog(Log):
    tool = "lm-eval"

    def __init__(self, path: Path, encoding: str):
        """`path` is a task's samples, or for all of a run's tasks its folder or its results."""
        self.path, self.warnings = path, []
        is_whole_run = path.is_dir() or bool(RESULTS_NAME.fullmatch(path.name))
        files = _files_of_run(path) if is_whole_run else [path]
        beside = _results_beside(files[0])
        self._results = _read_results(beside) if beside else _Results()
        self._tasks = [self._read(file, encoding, in_group=len(files) > 1) for file in files]
        names = [task.name for task in self._tasks if task.name]
        for name in self._results.get("n-samples", {}) if is_whole_run else ():
            if name not in names:
                raise ValueError(f"{path} is cut off: it lacks the samples of the task {name}")
        self.task, self.model = ", ".join(names) or None, self._results.get("model_name")
        self.files = [*files, beside] if beside else files
        self._documents = [document for task in self._tasks for document in task.documents]
        self.rows = [document.row for document in self._documents]

    def _read(self, file: Path, encoding: str, in_group: bool) -> _Task:
        match = SAMPLES_NAME.fullmatch(file.name)
        name = match["task"] if match else None
        documents = _documents_of(file, encoding, name if in_group else None)
        # The lines come filter by filter, so a cut can leave every row there and some scores not.
        filters = {each for document in documents for each in document.filters}
        filters |= {metric.partition(",")[2] for metric in self._reported(name) if "," in metric}
        whole = sum(document.filters == filters for document in documents)
        counts = self._results.get("n-samples", {}).get(name or "", {})
        expected = max(counts.get("effective", 0), len(documents))
        if not documents:
            raise ValueError(f"{file} is cut off: it is empty")
        if whole < expected:
            raise ValueError(f"{file} is cut off: {whole} of its {expected} rows are whole")
        return _Task(name, documents)

    def _reported(self, name: str | None) -> dict[str, object]:
        return self._results.get("results", {}).get(name or "", {})

    def estimates(self) -> Iterator[Estimate]:
        first_line, by_metric = 1, dict[str, list[float]]()
        columns = [self._means_of_rows(task) for task in self._tasks]
        for metric, values in (item for column in columns for item in column.items()):
            by_metric.setdefault(metric, []).extend(values)
        if not by_metric:
            raise ValueError("; ".join([f"{self.path} has no scores to compare", *self.warnings]))
        self._note_other_means(by_metric)
        ranges = {metric: scores.range_of_scores(values) for metric, values in by_metric.items()}
        for task, column in zip(self._tasks, columns, strict=True):
            for metric, values in column.items():
                pairs = enumerate(zip(task.documents, values, strict=True), first_line)
                for line, (document, value) in pairs:
                    figures = scores.of_one_output(value, ranges[metric], document.is_certain)
                    yield document.row.record(line, metric, figures)
            first_line += len(task.documents)

    def _means_of_rows(self, task: _Task) -> dict[str, list[float]]:
        """Each row's score, for the metrics whose figure is the mean of those."""
        columns = {}
        for metric in dict.fromkeys(name for each in task.documents for name in each.scores):
            given = {document.row.id: document.scores.get(metric) for document in task.documents}
            numbers = {
                doc_id: float(value)
                for doc_id, value in given.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            values, reported = list(numbers.values()), self._reported(task.name).get(metric)
            is_mean = metric.split(",")[0] != _NO_MEAN
            if is_mean and values and isinstance(reported, float):
                is_mean = scores.is_their_mean(values, reported)
            if values and len(values) < len(given):
                lacking = next(doc_id for doc_id in given if doc_id not in numbers)
                self.warnings.append(f"{metric} has no number at id {lacking}, so it is left out")
            elif values and is_mean:
                columns[metric] = values
            else:
                self.warnings.append(f"{metric} is not a mean of rows' numbers, so it is left out")
        return columns

    def _note_other_means(self, by_metric: dict[str, list[float]]) -> None:
        """A group may count each of its tasks alike, whatever their sizes."""
        groups = self._results.get("groups", {}) if len(self._tasks) > 1 else {}
        for metric, values in by_metric.items():
            figures = (self._reported(group).get(metric) for group in groups)
            reported = [figure for figure in figures if isinstance(figure, float)]
            if reported and not any(scores.is_their_mean(values, each) for each in reported):
                note = f"every row counts alike here, unlike in lm-eval's {metric} for its groups"
                self.warnings.append(note)

    def samples(self) -> Iterator[Sample]:
        for line, document in enumerate(self._documents, 1):
            if document.texts is None:
                raise ValueError(f"{self.path} has no texts to grade: its task scores given ones")
            row = document.row
            yield plain_samples.of_texts(
                line, document.texts, row.id, row.source, document.is_certain
            )


def _files_of_run(path: Path) -> list[Path]:
    results = RESULTS_NAME.fullmatch(path.name) if path.is_file() else None
    files = path.parent.glob(f"*_{results['date']}.*") if results else path.rglob("samples_*")
    runs: dict[tuple[Path, str], list[Path]] = {}
    for file in sorted(files):
        if match := SAMPLES_NAME.fullmatch(file.name):
            runs.setdefault((file.parent, match["date"]), []).append(file)
    if not runs:
        raise ValueError(f"{path} has no samples of `lm_eval --log_samples`; name a log's file")
    if len(runs) > 1:
        raise ValueError(f"{path} holds {len(runs)} runs of lm-eval; name one's results_*.json")
    return next(iter(runs.values()))


def _results_beside(samples: Path) -> Path | None:
    match = SAMPLES_NAME.fullmatch(samples.name)
    return next(samples.parent.glob(f"*_{match['date']}.json"), None) if match else None


def _read_results(file: Path) -> _Results:
    try:
        return _Results(**json.loads(read_text(str(file), "utf-8")))
    except (json.JSONDecodeError, TypeError, RecursionError):
        raise ValueError(f"{file} is cut off, or is not the results of lm-eval") from None


def _documents_of(file: Path, encoding: str, group: str | None) -> list[_Document]:
    """In the order of their ids. The file has a line for each document and filter."""
    documents: dict[int, _Document] = {}
    for number, line in enumerate(each_line(str(file), encoding), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            doc_id, used = int(fields["doc_id"]), fields.get("filter", "none")
            if doc_id not in documents:
                documents[doc_id] = _document(fields, group)
            numbers = (name for name, value in fields.items() if isinstance(value, int | float))
            metrics = fields.get("metrics") or [name for name in numbers if name != _NO_METRIC]
            documents[doc_id].scores |= {f"{name},{used}": fields[name] for name in metrics}
        except json.JSONDecodeError:
            raise ValueError(f"{file} is cut off or damaged at line {number}") from None
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
            raise ValueError(f"{file}, line {number}, is no logged sample of lm-eval") from None
        if used in documents[doc_id].filters:
            raise ValueError(f"{file} has the doc_id {doc_id} twice; give one run at a time")
        documents[doc_id].filters.add(used)
    return [documents[doc_id] for doc_id in sorted(documents)]


def _document(fields: dict, group: str | None) -> _Document:
    request = fields["arguments"]["gen_args_0"]
    settings, doc_id = request.get("arg_1"), int(fields["doc_id"])
    # The second argument is a text to score, or else the settings for writing one.
    generates = isinstance(settings, dict)
    is_sampled = generates and (settings.get("do_sample") or float(settings.get("temperature", 0)))
    row = Row(
        id=f"{group}/{doc_id}" if group else doc_id,
        source=str(request["arg_0"]),
        references=_references(str(fields["target"])) if generates else [],
        fields=dict(fields["doc"]),
        identity=f"{fields['doc_hash']} {fields['target_hash']}",
        group=group,
        prompt_sha256=None if generates else str(fields["doc_hash"]),  # which covers the options
    )
    texts = list(map(str, fields["resps"][0])) if generates else None
    return _Document(row, texts, is_certain=not is_sampled)


def _references(target: str) -> list[str]:
    """A list of gold answers is logged as Python prints it."""
    answers = Cell(target).as_list() if target.startswith(("['", '["')) else None
    return list(map(str, answers or [target]))
