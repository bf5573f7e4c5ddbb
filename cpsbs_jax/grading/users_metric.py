"""A metric that a user wrote."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.grading.workers import Reply, Workers

Texts = tuple[str, ...]  # of one call


class UsersMetric:
    """A `BatchMetric`. A call that runs out of time has the value `worst`."""

    def __init__(
        self, function: Callable[..., Any], name: str, options: GradingOptions, worst: float
    ):
        self._function, self._name, self._worst = function, name, worst
        self._parameters = list(inspect.signature(function).parameters)
        self._takes_all = self._parameters[:1] == ["texts"]
        self._workers = None
        if options.workers > 1 or options.metric_timeout:
            self._workers = Workers(function, options.workers, options.metric_timeout)
        self._started: dict[tuple[int, Texts], Future[Reply]] = {}
        self.timed_out: dict[int, set[str]] = {}  # by line

    def start(self, texts: list[str], example: Example) -> None:
        """Lets any workers begin on texts whose values will be asked for."""
        for own in self._calls(texts):
            if self._workers and (example.line, own) not in self._started:
                arguments = self._arguments(own, example)
                self._started[example.line, own] = self._workers.submit(*arguments)

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def __call__(self, texts: list[str], example: Example) -> Sequence[Any]:
        self.start(texts, example)
        values: dict[str, Any] = {}
        for own in self._calls(texts):
            reply = self._reply(own, example)
            if reply.kind == "timeout":
                self.timed_out.setdefault(example.line, set()).update(own)
            elif reply.kind == "error":
                raise ValueError(self._failure(reply.value, own))
            else:
                values.update(zip(own, self._listed(reply.value, own), strict=True))
        if len(values) == len(set(texts)):
            return [values[text] for text in texts]
        worst = np.full(np.shape(next(iter(values.values()), 0)), self._worst)
        return [values.get(text, worst) for text in texts]

    def _calls(self, texts: list[str]) -> list[Texts]:
        distinct = tuple(dict.fromkeys(texts))
        return [distinct] if self._takes_all and distinct else [(text,) for text in distinct]

    def _arguments(self, texts: Texts, example: Example) -> tuple[tuple, dict[str, Any]]:
        offered = {"source": example.text, "row": example.row}
        keywords = {name: value for name, value in offered.items() if name in self._parameters}
        return (list(texts) if self._takes_all else texts[0], example.golds), keywords

    def _reply(self, texts: Texts, example: Example) -> Reply:
        if self._workers:
            return self._started.pop((example.line, texts)).result()
        arguments, keywords = self._arguments(texts, example)
        try:
            return Reply("value", self._function(*arguments, **keywords))
        except (Exception, SystemExit) as error:
            raise ValueError(self._failure(repr(error), texts)) from error

    def _failure(self, error: object, texts: Texts) -> str:
        return f"{self._name}(text, references) raised {error} on {texts[0]!r}"

    def _listed(self, found: Any, texts: Texts) -> Sequence[Any]:
        if not self._takes_all:
            return [found]
        found = found.tolist() if hasattr(found, "tolist") else found  # an array or a tensor
        if not isinstance(found, list | tuple) or len(found) != len(texts):
            raise ValueError(
                f"{self._name} takes texts, so it must give a value for each, in a list"
            )
        return found
