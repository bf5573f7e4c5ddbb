"""The job under `estimate` and `answers`: from examples, or from saved samples, to records."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import scipy

from cpsbs_jax.common.checked import listed
from cpsbs_jax.common.composed import refuse_with_samples
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Stream
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.system import System
from cpsbs_jax.integrations.lm_eval.borrowed import Borrowed, borrow
from cpsbs_jax.records.kinds import Estimate, Sample, allowed_by_draws
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import OutputOptions, stored_notes
from cpsbs_jax.strategies.named import build_strategies
from cpsbs_jax.strategies.options import DEFAULT_METHOD
from cpsbs_jax.tasks.job import Job, model_as_begun, with_defaults_as_begun
from cpsbs_jax.tasks.pipeline.drawing import Drawing
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.pipeline.options import EvaluationOptions
from cpsbs_jax.tasks.pipeline.recorder import Record, Recorder
from cpsbs_jax.tasks.spending.budget import Portion, split_for
from cpsbs_jax.tasks.spending.spender import Spender, Work

Options = TypeVar("Options", bound=EvaluationOptions)
# A pilot's interval is itself uncertain, so an input gets up to this many times what it asks for.
_MOST_MARGIN = 2


class Evaluation(Job[Record]):
    options: EvaluationOptions
    _spender: Spender | None = None  # under `corpus_error`
    _task: Borrowed | None = None  # under `lm_eval_task`

    def __init__(
        self,
        model: Model | None,
        examples: Sequence[Example] | None,
        options: Options,
        recorder_for: Callable[[Options, Sequence[Example], Sample | None], Recorder[Record]],
    ):
        self.output = options.output
        options = with_defaults_as_begun(options, self.output)
        if options.saved.samples is not None:
            refuse_with_samples(options, options.names_for_drawing)
            self.saved = Saved(options.saved.samples, options.table.encoding)
            self.saved.check_for_grading(model)
            self.saved.pair_with(examples, options.table)
            self.options, self.examples, self.warnings = options, self.saved.examples, []
            self._recorder: Recorder[Record] = recorder_for(
                options, self.examples, self.saved.typical
            )
        else:
            model, examples, options, self._task = prepared(model, examples, options, self.output)
            self.options = options = _settled(options, model, examples)
            self._recorder = recorder_for(options, examples, None)
            self._prepare(System(model, options.distribution, options.resources), examples)
        self.command, self.kind = self._recorder.command, self._recorder.kind
        self.records_per_input = self._recorder.records_per_input
        self.warnings = [*self._recorder.warnings, *self.warnings]

    def _prepare(self, system: System, examples: Sequence[Example]) -> None:
        options, metrics = self.options, self._recorder.metrics
        self.system, self.examples = system, system.read(examples)
        of_task = self._task.warnings if self._task else []
        self.warnings = of_task + system.warnings(self.examples)
        self._recorder.use(system, self.examples)
        self._drawings: dict[tuple[int, int], dict[str, Drawing]] = {}
        self._drawing(options.method.k, options.spending.repeats)  # refuses what cannot fit
        if options.spending.corpus_error is not None:
            first = next(iter(metrics.named))
            counted = [e for e in self.examples if e.ids and metrics.graders.can_grade(first, e)]
            if not counted and any(example.ids for example in self.examples):
                raise ValueError("corpus_error needs gold answers, or a metric of your own")
            within = metrics.range_of(first)
            self._spender = Spender(
                system, self.examples, counted, options.spending, options.method.k, within
            )

    def _drawing(self, k: int, runs: int) -> dict[str, Drawing]:
        """By method."""
        assert self.system is not None
        if (k, runs) not in self._drawings:
            methods, recorder = self.options.settled(k=k).method, self._recorder
            common = self.system, self.examples, self.options, recorder
            self._drawings[k, runs] = {
                name: Drawing(*common, strategy, recorder.estimators(name), runs)
                for name, strategy in build_strategies(listed(methods.method), methods).items()
            }
        return self._drawings[k, runs]

    def describe(self, notes: Notes) -> None:
        if self._task:
            self._task.describe(notes)
        if self.saved:
            notes.has_saved(self.saved)
            notes.has_examples(self.saved.table or [Example(1)])
        elif self.system:
            notes.has_inputs(self.system.model, self.examples)
        notes.has_references(self.saved.table if self.saved else self.examples)
        notes.has_options(self.options, unused=self.options.names_for_drawing if self.saved else ())
        if "metric_sha256" in notes.settings and "rows_sha256" in notes.facts:
            notes.settings["rows_sha256"] = notes.facts["rows_sha256"]  # the metric may read them
        self._recorder.describe(notes)

    def records(self, skip: int = 0) -> Iterator[list[Record]]:
        if self.saved:
            return self._of_saved(self.saved, skip)
        if self._spender:
            return self._spender.records(skip, Work(self._of_portions, self._records_of))
        return self._drawn(skip)

    def _of_saved(self, saved: Saved, skip: int) -> Iterator[list[Record]]:
        recorder, method = self._recorder, saved.typical.method
        lines = saved.outputs(skip, self.options.distribution.cut)
        work = ((example, outputs.texts if outputs else [], outputs) for example, outputs in lines)
        for example, outputs in recorder.metrics.graders.ahead(work):
            grade = recorder.metrics, recorder.keeps_texts
            graded = Graded.of(example, outputs, *grade) if outputs else None
            yield recorder.records(example, {method: graded})

    def _drawn(self, skip: int) -> Iterator[list[Record]]:
        drawings = self._drawing(self.options.method.k, self.options.spending.repeats)
        widest = max(drawings.values(), key=lambda drawing: drawing.k)
        for window in widest.sampler.windows(self.examples, skip):
            graded = {name: self._graded(name, drawings[name], window) for name in drawings}
            for example in (example for example in window if example.line > skip):
                by_method = {name: lines.get(example.line) for name, lines in graded.items()}
                yield self._recorder.records(example, by_method)

    def _graded(self, method: str, draw: Drawing, window: Sequence[Example]) -> dict[int, Graded]:
        spending = self.options.spending
        portions = {example.line: Portion(spending.repeats) for example in window}
        if spending.target_error is not None:
            # The pilot is set aside: repeats that had chosen their own number would be biased.
            for line, pilot in draw(portions, Stream.PILOT).items():
                records = self._recorder.records(self.examples[line - 1], {method: pilot})
                goal, margin = spending.target_error, _margin(spending.repeats)
                too_wide = max(_half_width(each, goal, margin) for each in records) / goal
                wanted = margin * spending.repeats * too_wide**2
                wanted = min(wanted, spending.max_repeats)
                portions[line] = Portion(max(math.ceil(wanted), spending.repeats))
        return draw(portions, Stream.MAIN)

    def _of_portions(
        self, k: int, portions: Mapping[int, Portion], stream: Stream
    ) -> dict[int, Graded]:
        (draw,) = self._drawing(k, 1).values()
        return draw(portions, stream)

    def _records_of(self, line: int, graded: Graded | None) -> list[Record]:
        (method,) = self._drawing(self.options.method.k, self.options.spending.repeats)
        return self._recorder.records(self.examples[line - 1], {method: graded})

    @property
    def progress(self) -> str:
        return self._spender.progress if self._spender else ""

    def take_up(self, record: Record) -> None:
        if self._spender:
            self._spender.note(record)

    def doubts_about(self, means: Sequence[Estimate]) -> list[str]:
        return self._spender.doubts_about(means) if self._spender else []

    def close(self) -> None:
        self._recorder.metrics.graders.close()


def prepared(
    model: Model | None, examples: Sequence[Example] | None, options: Options, begun: OutputOptions
) -> tuple[Model, Sequence[Example], Options, Borrowed | None]:
    """What a job runs on. A task of lm-eval brings the examples, and settles some options."""
    if not options.has_task:
        return model_as_begun(model, examples, begun), examples or [], options, None
    if examples is not None:
        raise ValueError("lm_eval_task has its own inputs, so give no sources and no references")
    model = model_as_begun(model, [], begun)
    task = borrow(model, options)
    return model.for_examples(task.examples), task.examples, options.settled(**task.settled), task


def _settled(options: Options, model: Model, examples: Sequence[Example]) -> Options:
    """The options with the method, the k and the repeats that will run, and be stored."""
    if options.distribution.is_greedy:
        return options.settled(method=["greedy"], k=1, repeats=1, budget=None)
    if "method" not in options.given and listed(options.method.method) == [DEFAULT_METHOD]:
        options = options.settled(method=[model.default_method])
    if (budget := options.spending.budget) is None:
        return options
    begun = stored_notes(options.output).get("settings", {})
    if begun.get("budget") == budget and not any(example.choices for example in examples):
        return options.settled(k=begun["k"], repeats=begun["repeats"])
    return options.settled(**split_for(budget, options.distribution, examples)._asdict())


def _margin(runs: int) -> float:
    """The upper 90% bound on the variance of so many runs, over the variance that they show."""
    freedom = max(runs - 1, 1)
    return min(freedom / scipy.special.chdtri(freedom, 0.9), _MOST_MARGIN)


def _half_width(record: Record, goal: float, margin: float) -> float:
    """The longest side of an interval; infinite if chance leaves it with none, and 0 if blank."""
    assert isinstance(record, Estimate)
    if record.interval is None:
        return math.inf if record.estimate is not None or record.warnings else 0.0

    def longest(interval: list) -> float:
        # More runs would not close a side that is open.
        sides = np.abs(np.array(interval, float) - np.array(record.estimate, float))
        return float(np.nan_to_num(sides).max())

    # Nor do they lower a ceiling, so it counts only where the first runs are enough.
    is_enough = margin**0.5 * longest(record.interval) <= goal
    return longest(record.interval if is_enough else allowed_by_draws(vars(record)))
