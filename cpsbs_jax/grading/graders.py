"""A job's metrics on text, with what they share: the reader of answers, and any workers."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.answers import ANSWER_METRICS, AnswerReader
from cpsbs_jax.grading.metrics import REFERENCE_METRICS, Metric, text_metric, tokenizer_for
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.grading.users_metric import UsersMetric

Item = TypeVar("Item")
# So many examples for each worker are begun ahead, so that one slow call leaves none idle.
_AHEAD = 8


class Graders:
    def __init__(
        self,
        metrics: Mapping[str, str | Metric],
        options: GradingOptions,
        examples: Sequence[Example],
    ):
        self._metrics, self.reader = metrics, AnswerReader(options)
        self.tokenize = options.tokenize or tokenizer_for(examples)
        self.functions = {
            name: text_metric(metric, self.tokenize, options, self.reader)
            for name, metric in metrics.items()
        }
        self._users = {n: f for n, f in self.functions.items() if isinstance(f, UsersMetric)}
        workers = options.workers or 1
        if (workers > 1 or options.metric_timeout) and not self._users:
            raise ValueError("workers and metric_timeout go with a metric of your own")
        self._ahead = _AHEAD * workers if workers > 1 else 0

    def can_grade(self, name: str, example: Example) -> bool:
        """Not if the metric needs a reference, and the example's is blank.

        An empty list of gold answers is no blank: it says that the question has no answer.
        """
        metric = self._metrics.get(name)
        if metric not in REFERENCE_METRICS or example.golds:
            return True
        return metric in ANSWER_METRICS and example.references == []

    def ahead(
        self, work: Iterable[tuple[Example, list[str], Item]]
    ) -> Iterator[tuple[Example, Item]]:
        """Passes each example on with its item, once the workers have the texts of later ones."""
        waiting: collections.deque[tuple[Example, Item]] = collections.deque()
        for example, texts, item in work:
            for metric in self._users.values():
                metric.start(texts, example)
            waiting.append((example, item))
            if len(waiting) > self._ahead:
                yield waiting.popleft()
        yield from waiting

    def ungraded(self, name: str, example: Example) -> set[str]:
        """The texts of an example for which the metric gave no value: it timed out or crashed."""
        by_line = self._users[name].ungraded if name in self._users else {}
        return by_line.get(example.line, set())

    def timed_out(self, name: str, example: Example) -> int | None:
        return len(self.ungraded(name, example)) or None

    def close(self) -> None:
        for metric in self._users.values():
            metric.close()
