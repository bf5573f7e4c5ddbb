"""A task's filters and its `process_results`, which together are metrics of a text and a row."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cpsbs_jax.common.checked import listed
from cpsbs_jax.common.printing import prints_to_stderr
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.model import Model
from cpsbs_jax.grading.of_options import OptionMetric, ScoredOption
from cpsbs_jax.integrations.lm_eval.tasks import Document, Tasks, failing_as
from cpsbs_jax.text import thoughts

if TYPE_CHECKING:
    from lm_eval.api.filter import FilterEnsemble

# What a model gives for one request: a text, or a log-probability and whether it is greedy's.
Response = str | tuple[float, bool]
_FROM_0_TO_1 = {"acc", "acc_norm", "acc_bytes", "acc_mutual_info", "exact_match", "pass@1"}
# A row's texts are graded once for all its metrics, if it has no more than so many.
_REMEMBERED = 16_384


class Name(NamedTuple):
    metric: str
    filter: str

    def __str__(self) -> str:
        return f"{self.metric},{self.filter}"

    @property
    def is_a_chance(self) -> bool:
        return self.metric in _FROM_0_TO_1


class Grader:
    def __init__(self, tasks: Tasks, model: Model, stops: Sequence[str], thought_end: str | None):
        self._tasks, self._stops, self._thought_end = tasks, list(stops), thought_end
        self._documents = {each.key: each for rows in tasks.documents.values() for each in rows}
        self._marks = list(filter(thoughts.is_mark, model.tokenizer.pieces.controls))
        self._drops_space = model.continues_prompt and model.tokenizer.drops_first_space
        self._results = functools.lru_cache(_REMEMBERED)(self._processed)

    def chosen(self, asked: object) -> list[Name]:
        """The metrics that were asked for, or else all. One that does not fit is refused."""
        by_task = {name: self._objections(rows[0]) for name, rows in self._tasks.documents.items()}
        every = list(dict.fromkeys(name for names in by_task.values() for name in names))
        chosen = every if asked is None else _named(asked, every)
        for task, objections in by_task.items():
            for name in chosen:
                if objection := objections.get(name, "that task does not have it"):
                    fit = [str(n) for n in every if all(o.get(n) == "" for o in by_task.values())]
                    advice = f"; --metric can name those that do: {' '.join(fit)}" if fit else ""
                    raise ValueError(f"{name} of {task} does not fit, as {objection}{advice}")
        return chosen

    def _objections(self, document: Document) -> dict[Name, str]:
        """For each metric of the document's task; empty if it fits. A trial shows their names."""
        from lm_eval.api.metrics import mean, nanmean

        task = document.task
        objections: dict[Name, str] = {}
        for ensemble in task._filters:
            if task.config.repeats > 1 and not _reads_one_repeat(ensemble):
                objection = f"its filter combines {task.config.repeats} repeats, as a vote does"
                objections |= {
                    Name(metric, ensemble.name): objection for metric in task.aggregation()
                }
                continue
            values = self._results(document.key, ensemble.name, _trial(document, False))
            if_greedy = self._results(document.key, ensemble.name, _trial(document, True))
            if task.config.process_results:  # it may give some metrics for some rows only
                absent = (
                    Name(each, ensemble.name) for each in task.aggregation() if each not in values
                )
                objections |= dict.fromkeys(absent, "not every row has it")
            for metric, value in values.items():
                is_number = isinstance(value, numbers.Real | np.bool_)
                if not is_number or task.aggregation().get(metric, mean) not in (mean, nanmean):
                    objection = "it is not a mean of rows"
                elif np.isnan(value):
                    objection = "not every row has it"
                elif value != if_greedy[metric]:
                    objection = "it asks whether an option is the greedy output"
                else:
                    objection = ""
                objections[Name(metric, ensemble.name)] = objection
        return objections

    def value(
        self, name: Name, row: Mapping[str, object], responses: tuple[Response, ...]
    ) -> float:
        values = self._results((row["task"], row["doc_id"]), name.filter, responses)
        if name.metric not in values:
            raise ValueError(f"{row['task']} gives no {name} for the doc_id {row['doc_id']}")
        return float(values[name.metric])

    def _processed(
        self, key: tuple[str, int], filter_name: str, responses: tuple[Response, ...]
    ) -> dict[str, float]:
        task, requests = self._documents[key]
        answered = [
            dataclasses.replace(request, resps=[response], filtered_resps={})
            for request, response in zip(requests, responses, strict=True)
        ]
        with prints_to_stderr(), failing_as(f"{key[0]} cannot grade the doc_id {key[1]}"):
            next(each for each in task._filters if each.name == filter_name).apply(answered)
            filtered = [request.filtered_resps[filter_name] for request in answered]
            return task.process_results(requests[0].doc, filtered)

    def as_decoded(self, text: str) -> str:
        """lm-eval decodes an output alone, with no control tokens, and then cuts it."""
        from lm_eval.models.utils import postprocess_generated_text

        text = text.removeprefix(" ") if self._drops_space else text
        for mark in (mark for mark in self._marks if mark not in (self._thought_end or "")):
            text = text.replace(mark, "")
        return postprocess_generated_text(text, self._stops, self._thought_end)


class OfText:
    """One metric of a generation task, in the form of a user's own."""

    def __init__(self, grader: Grader, name: Name):
        self._grader, self._name, self.__name__ = grader, name, str(name)

    def __call__(self, text: str, references: Sequence[str], row: Mapping[str, object]) -> float:
        return self._grader.value(self._name, row, (self._grader.as_decoded(text),))


class OfOptions(OptionMetric):
    """One metric of a multiple-choice task."""

    def __init__(self, grader: Grader, name: Name):
        self._grader, self._name, self.__name__ = grader, name, str(name)

    def __call__(self, scored: Sequence[ScoredOption], example: Example) -> float:
        responses = tuple((option.log_prob, False) for option in scored)
        return self._grader.value(self._name, example.row, responses)


def _trial(document: Document, is_greedy: bool) -> tuple[Response, ...]:
    if document.task.OUTPUT_TYPE == "generate_until":
        return ("",)
    return ((-1.0, is_greedy),) * len(document.requests)


def _reads_one_repeat(ensemble: "FilterEnsemble") -> bool:
    """Whether it takes the first repeat before any step that could look at the others."""
    for step in ensemble.filters:
        kind = type(step())
        if kind.__name__ == "TakeFirstFilter":
            return True
        if kind.__module__ not in ("lm_eval.filters.extraction", "lm_eval.filters.transformation"):
            return False
    return False


def _named(asked: object, every: list[Name]) -> list[Name]:
    """A metric alone stands for all its filters. The command splits METRIC,FILTER at its comma."""
    words, chosen = ",".join(map(str, listed(asked))).split(","), []
    while words:
        word = words.pop(0)
        if words and Name(word, words[0]) in every:
            chosen.append(Name(word, words.pop(0)))
        elif matching := [name for name in every if name.metric == word]:
            chosen += matching
        else:
            raise ValueError(f"the task has no metric {word!r}; it has {' '.join(map(str, every))}")
    return list(dict.fromkeys(chosen))
