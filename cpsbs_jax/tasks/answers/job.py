"""From examples, or from saved samples, to the distribution over each one's answers."""

from collections.abc import Iterator, Sequence

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.records.kinds import Answers
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.strategies.named import DEFAULT_METHOD, build_strategy
from cpsbs_jax.tasks.answers.options import AnswersOptions
from cpsbs_jax.tasks.answers.tally import Tally
from cpsbs_jax.tasks.budget import MAX_BUDGET, BudgetOptions, spent
from cpsbs_jax.tasks.job import Job, as_begun


class Answering(Job[Answers]):
    command, kind = "answers", Answers
    options: AnswersOptions

    def __init__(
        self, model: Model | None, examples: Sequence[Example] | None, options: AnswersOptions
    ):
        self._tally = Tally(options)
        self._origin: Inputs | Saved
        if options.samples is not None:
            options.refuse_with_samples(BudgetOptions.names_for_sampling())
            self.options, self._origin = options, Saved(options.samples, options.encoding)
            self._origin.pair_with(examples, model)
        else:
            model, examples = as_begun(model, examples, options)
            self.options = options = spent(options, options.constrains(examples))
            if options.k * options.repeats > 2 * MAX_BUDGET:
                raise ValueError(f"k × repeats is past the limit of {2 * MAX_BUDGET:,}")
            self._origin = Inputs(model, examples, options)
            strategy = build_strategy(DEFAULT_METHOD, options)
            self._sampler = sampler_for(self._origin, strategy, options.repeats)
        self.examples, self.warnings = self._origin.examples, self._origin.warnings

    def describe(self, notes: Notes) -> None:
        notes.has_graded(self._origin, self.options, BudgetOptions.names_for_sampling())

    def records(self, skip: int = 0) -> Iterator[list[Answers]]:
        found = self._origin.outputs(skip) if isinstance(self._origin, Saved) else self._drawn(skip)
        return ([self._tally.record(example, outputs)] for example, outputs in found)

    def _drawn(self, skip: int) -> Iterator[tuple[Example, Outputs | None]]:
        for window in self._sampler.windows(skip):
            found = self._sampler.draw([Request(e.line, self.options.repeats) for e in window])
            yield from ((each, found.get(each.line)) for each in window if each.line > skip)
