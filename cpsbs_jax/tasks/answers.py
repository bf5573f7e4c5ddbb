"""From sources, or from saved samples, to the distribution over each one's answers."""

from collections.abc import Iterator

from cpsbs_jax.backends.model import Model
from cpsbs_jax.backends.runner import Request
from cpsbs_jax.options import MAX_BUDGET, AnswersOptions
from cpsbs_jax.records.kinds import Answers
from cpsbs_jax.strategies.named import build_strategies
from cpsbs_jax.tasks.answer_records import Tally
from cpsbs_jax.tasks.data import Data
from cpsbs_jax.tasks.inputs import choice_warnings, references_by_line, source_warnings
from cpsbs_jax.tasks.outputs import Outputs, SavedOutputs
from cpsbs_jax.tasks.saved import Saved

METHOD = "pivotal"
DEFAULT_METRIC = "exact_match"


class Answering:
    """A job whose arguments have all been checked, and which has decoded nothing yet."""

    records_per_input = 1

    def __init__(self, model: Model, data: Data, tally: Tally, options: AnswersOptions):
        if options.k * options.repeats > 2 * MAX_BUDGET:
            raise ValueError(f"k × repeats is past the limit of {2 * MAX_BUDGET:,}")
        (self._strategy,) = build_strategies([METHOD], vars(options)).values()
        self.inputs = model.encode_sources(data.sources, options.max_new_tokens)
        self._references = references_by_line(data.references, len(self.inputs))
        self._judges = data.references is not None
        self._questions = list(map(model.source_text, data.questions))
        self._runner = model.runner(self.inputs, options)
        self._batch = self._runner.batch(options.k, options.repeats)
        self._tally, self._options = tally, options
        self.warnings = source_warnings(model, data.sources, self.inputs)
        self.warnings += choice_warnings(model, data.sources, options)

    def __call__(self, skip: int = 0) -> Iterator[list[Answers]]:
        runner, options = self._runner, self._options
        for window in runner.windows(options.k, options.repeats, skip):
            requests = [Request(line, options.repeats) for line in window]
            found = runner.run(self._strategy, requests, self._batch)
            for line in range(max(window.start, skip + 1), window.stop):
                question = self._questions[line - 1]
                if line not in found:
                    yield [Answers(line, question, [])]
                    continue
                references = self._references[line - 1] if self._judges else None
                outputs = Outputs(runner.model, options.stops, found[line])
                yield [self._tally.record(line, question, references, outputs, METHOD)]


class AnsweringSaved:
    """The same from the records of `sample`. It `judges` if there are references."""

    records_per_input = 1

    def __init__(self, saved: Saved, tally: Tally, judges: bool):
        self._saved, self._tally, self._judges = saved, tally, judges
        self.warnings: list[str] = []

    def __call__(self, skip: int = 0) -> Iterator[list[Answers]]:
        for samples in self._saved.lines[skip:]:
            line, source, method = samples[0].line, samples[0].source, samples[0].method
            if Saved.is_blank(samples):
                yield [Answers(line, source, [])]
                continue
            references = self._saved.references[line] if self._judges else None
            yield [self._tally.record(line, source, references, SavedOutputs(samples), method)]
