"""A metric that a user wrote."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from cpsbs_jax.common.printing import prints_to_stderr
from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.grading.workers import Call, Reply, Workers

Texts = tuple[str, ...]  # of one call
# Other libraries' rewards begin with these. They would take our arguments, and misread them.
_FOREIGN_PARAMETERS = ("prompt", "prompts", "completions")


class UsersMetric:
    """A `BatchMetric`. A text whose call timed out or crashed is in `ungraded`, by its line.

    Such a text has no value, and zeros stand in its place.
    """

    def __init__(self, function: Callable[..., object], name: str, options: GradingOptions):
        self._function, self._name = function, name
        signature = inspect.signature(function)
        self._parameters = list(signature.parameters)
        self._takes_all = self._parameters[:1] == ["texts"]
        self._check(signature)
        self._workers = None
        if options.workers or options.metric_timeout:
            self._workers = Workers(function, options.workers or 1, options.metric_timeout)
        self._started: dict[tuple[int, Texts], Future[Reply]] = {}
        self._shape: tuple[int, ...] = ()  # of a value, once one has been seen
        self.ungraded: dict[int, set[str]] = {}

    def start(self, texts: list[str], example: Example) -> None:
        """Lets any workers begin on texts whose values will be asked for."""
        if self._workers is None:
            return
        rehearsal = self._call((example.target,), example)
        for batch in self._batches(texts):
            if (example.line, batch) not in self._started:
                call = self._call(batch, example)
                self._started[example.line, batch] = self._workers.submit(call, rehearsal)

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def __call__(self, texts: list[str], example: Example) -> Sequence[object]:
        self.start(texts, example)
        values: dict[str, object] = {}
        for batch in self._batches(texts):
            reply = self._reply(batch, example)
            if reply.kind in ("timeout", "crash"):
                self.ungraded.setdefault(example.line, set()).update(batch)
            elif reply.kind == "error":
                raise ValueError(self._failure(reply.value, batch))
            else:
                values.update(zip(batch, self._listed(reply.value, batch), strict=True))
        if values and self._workers:
            self._shape = np.array(next(iter(values.values())), dtype=object).shape
        placeholder = np.zeros(self._shape)
        return [values.get(text, placeholder) for text in texts]

    def _check(self, signature: inspect.Signature) -> None:
        complaint = (
            f"{self._name} takes {signature}, but a metric or a reward must take "
            "(text, references) or (texts, references), and may also take source and row"
        )
        if self._parameters and self._parameters[0] in _FOREIGN_PARAMETERS:
            raise ValueError(complaint)
        arguments, keywords = self._call(("",), Example(line=1))
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            raise ValueError(complaint) from None

    def _batches(self, texts: list[str]) -> list[Texts]:
        distinct = tuple(dict.fromkeys(texts))
        return [distinct] if self._takes_all and distinct else [(text,) for text in distinct]

    def _call(self, texts: Texts, example: Example) -> Call:
        offered = {"source": example.text, "row": example.row}
        keywords = {name: value for name, value in offered.items() if name in self._parameters}
        return Call((list(texts) if self._takes_all else texts[0], example.golds), keywords)

    def _reply(self, texts: Texts, example: Example) -> Reply:
        if self._workers:
            return self._started.pop((example.line, texts)).result()
        arguments, keywords = self._call(texts, example)
        with prints_to_stderr():
            try:
                return Reply("value", self._function(*arguments, **keywords))
            except (Exception, SystemExit) as error:
                raise ValueError(self._failure(repr(error), texts)) from error

    def _failure(self, error: object, texts: Texts) -> str:
        return f"{self._name}(text, references) raised {error} on {texts[0]!r}"

    def _listed(self, returned: object, texts: Texts) -> Sequence[object]:
        if not self._takes_all:
            return [returned]
        values = returned.tolist() if hasattr(returned, "tolist") else returned  # as of an array
        if not isinstance(values, list | tuple) or len(values) != len(texts):
            raise ValueError(
                f"{self._name} takes texts, so it must give a value for each, in a list"
            )
        return values
