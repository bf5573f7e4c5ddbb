"""From examples, or from saved samples, to the distribution over each one's answers."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request, Sampler
from cpsbs_jax.records.kinds import Answers
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.strategies.named import build_strategy
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.answers.tally import Tally
from cpsbs_jax.tasks.job import Job, as_begun
from cpsbs_jax.tasks.spending.budget import MAX_BUDGET, BudgetOptions, spent
from cpsbs_jax.tasks.spending.spender import Portion, Spender
from cpsbs_jax.tasks.spending.thrift import Thrift
from cpsbs_jax.types import ErrorBars


class Answering(Job[Answers]):
    command, kind = "answers", Answers
    options: AnswersOptions

    def __init__(
        self, model: Model | None, examples: Sequence[Example] | None, options: AnswersOptions
    ):
        self._origin: Inputs | Saved
        if options.samples is not None:
            options.refuse_with_samples(BudgetOptions.names_for_sampling())
            self.options = options
            self._origin = self.saved = Saved(options.samples, options.encoding)
            self._origin.check_for_grading(model)
            self._origin.pair_with(examples)
        else:
            self._origin = self.inputs = self._prepare(*as_begun(model, examples, options), options)
        self.examples, self.warnings = self._origin.examples, self._origin.warnings
        self._tally = Tally(options, self.examples)
        if self.inputs and options.corpus_error is not None:
            if not any(map(self._tally.judges, self.examples)) and self.examples:
                raise ValueError("corpus_error needs gold answers, or a metric of your own")
            self.spender = Spender(self.inputs, self.options, self._tally.judges, self._records_of)

    def _prepare(self, model: Model, examples: Sequence[Example], asked: AnswersOptions) -> Inputs:
        options = self.options = spent(asked, examples)
        if options.k * options.repeats > 2 * MAX_BUDGET:
            raise ValueError(f"k × repeats is past the limit of {2 * MAX_BUDGET:,}")
        # The likeliest token is the same at any temperature above 0.
        drawing = options if options.temperature else dataclasses.replace(options, temperature=1)
        inputs = Inputs(model, examples, drawing)
        self._thrift = thrift = Thrift(inputs, options, [options.metric])
        method = model.default_method if options.temperature else "greedy"

        @functools.cache
        def sampler(k: int, runs: int) -> Sampler:
            strategy = build_strategy(method, dataclasses.replace(options, k=k))
            return sampler_for(inputs, thrift.around(strategy), runs)

        self._sampler_of, self._sampler = sampler, sampler(options.k, options.repeats)
        return inputs

    def describe(self, notes: Notes) -> None:
        notes.has_graded(self._origin, self.options, BudgetOptions.names_for_sampling())

    def records(self, skip: int = 0) -> Iterator[list[Answers]]:
        if self.spender:
            return self.spender.records(skip)
        origin = self._origin
        found = (
            origin.outputs(skip, self.options.cut)
            if isinstance(origin, Saved)
            else self._drawn(skip)
        )
        return self._tallied(found)

    def close(self) -> None:
        self._tally.graders.close()

    def _tallied(self, found: Iterator[tuple[Example, Outputs | None]]) -> Iterator[list[Answers]]:
        work = ((example, own.texts if own else [], own) for example, own in found)
        return ([self._tally.record(*each)] for each in self._tally.graders.ahead(work))

    def _records_of(
        self, width: int, portions: Mapping[int, Portion], stream: int
    ) -> dict[int, list[Answers]]:
        requests = [self._request(line, portion) for line, portion in portions.items()]
        drawn = self._sampler_of(width, 1).draw(requests, stream)
        found = ((self.examples[line - 1], drawn.get(line)) for line in portions)
        return dict(zip(portions, self._tallied(found), strict=True))

    def _request(self, line: int, portion: Portion) -> Request:
        return Request(line, portion.runs, self._thrift.given(line, *portion))

    def _drawn(self, skip: int) -> Iterator[tuple[Example, Outputs | None]]:
        for window in self._sampler.windows(skip):
            portion = Portion(self.options.repeats)
            found = self._sampler.draw([self._request(each.line, portion) for each in window])
            if self.options.temperature == 0:
                found = {line: _as_certain(outputs) for line, outputs in found.items()}
            yield from ((each, found.get(each.line)) for each in window if each.line > skip)


def _as_certain(outputs: Outputs) -> Outputs:
    """The output of greedy search, which at temperature 0 has all of the probability."""
    certain = np.where(outputs.valid, 0.0, -np.inf)
    outputs.beams = outputs.beams._replace(log_prob=certain, log_weight=certain, report={})  # type: ignore[arg-type]
    outputs.error_bars = ErrorBars.FROM_DISTINCT_DRAWS
    return outputs
