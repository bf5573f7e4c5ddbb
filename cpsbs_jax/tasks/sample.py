"""From examples to samples, for the job of `sample` and for a `Sampler`."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import ABOVE_ZERO, Distribution, Resources
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.samplers import sampler_for
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.weighted import weights_are_unusable
from cpsbs_jax.records.kinds import Hypothesis, Sample, as_figure
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.strategies import ScoredBeam
from cpsbs_jax.strategies.length_model import LengthModel
from cpsbs_jax.strategies.named import ONE_METHOD, build_strategy, chosen_method, method_name
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.tasks.job import Job, model_as_begun, with_defaults_as_begun
from cpsbs_jax.tasks.spending.budget import Spending
from cpsbs_jax.text.chat import as_messages
from cpsbs_jax.text.lines import read_parallel


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrawOptions(Composed):
    """All that decides a draw."""

    table: TableOptions = group(without=["group_field", "cluster_field"])
    distribution: Distribution = group(temperature=ABOVE_ZERO)
    method: MethodOptions = group(method=ONE_METHOD)
    resources: Resources = group()

    def __post_init__(self) -> None:
        # A mistake is refused before the model loads.
        build_strategy(chosen_method(self.method), self.method)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions(DrawOptions):
    spending: Spending = group(only=["repeats"], repeats=1)
    output: OutputOptions = group()


class Drawer:
    """Makes the records of runs on any examples that its system has read."""

    def __init__(
        self, system: System, options: DrawOptions, examples: Sequence[Example], runs: int
    ):
        self._system, self._seeds = system, Seeds(options.method.seed)
        self.method = chosen_method(options.method, system.model.default_method)
        strategy = build_strategy(self.method, options.method)
        if options.method.coverage_penalty is not None:
            system.model.check_coverage()
        self.length_model = _length_model(system.model, options)
        self.sampler = sampler_for(system, strategy, examples, runs)

    def samples(self, examples: Sequence[Example], runs: range) -> list[list[Sample]]:
        """For each example, the runs of these numbers."""
        drawn = self.sampler.draw([self._request(each, runs) for each in examples], self._seeds)
        return [self._records(example, runs, drawn.get(example.line)) for example in examples]

    def _request(self, example: Example, runs: range) -> Request:
        table, limit = None, self._system.distribution.max_new_tokens
        if self.length_model and example.ids:
            table = np.tile(self.length_model.log_probs(len(example.ids), limit), (len(runs), 1))
        return Request(example, len(runs), table, runs.start)

    def _records(self, example: Example, runs: range, outputs: Outputs | None) -> list[Sample]:
        source = self._system.model.source_text(example.prompt or "")
        blank = Sample(example.line, 0, source, method_name(self.method), [], id=example.id)
        if outputs is None:
            return [dataclasses.replace(blank, repeat=repeat) for repeat in runs]

        def reported(name: str, run: int) -> float | None:
            figures = outputs.reported(name)
            return None if figures is None else as_figure(figures[run])

        constraint, records = self._system.distribution.constraint_on(example), []
        weights = outputs.beams.log_weight
        for run, hypotheses in enumerate(self._hypotheses(outputs)):
            lost = reported("lost_mass", run)
            sums_to_one = weights is not None and not constraint and not lost
            warnings = {
                "unusable_weights": sums_to_one
                and weights_are_unusable(np.asarray(weights)[[run]]),
                "hidden_tokens": outputs.hides_tokens[run],
                "no_survivor": constraint and not hypotheses,
                "dead_end": lost,
            }
            record = dataclasses.replace(
                blank,
                repeat=runs[run],
                hypotheses=hypotheses,
                dropped_mass=reported("dropped_mass", run),
                warnings=[code for code, applies in warnings.items() if applies],
                messages=as_messages(example.prompt) or [],
                constraint=constraint,
                cut=(outputs.cut_rule or "unknown") if outputs.cut[run].any() else None,
                in_thought=example.in_thought or None,
                lost_mass=lost or None,
                thought_end=example.thought_end,
                log_ceiling=reported("log_ceiling", run),
            )
            records.append(record)
        return records

    def _hypotheses(self, outputs: Outputs) -> list[list[Hypothesis]]:
        """Of each run."""
        beams, is_scored = outputs.beams, isinstance(self.sampler.strategy, ScoredBeam)
        is_weighted = beams.log_weight is not None
        potential = (
            outputs.reported("log_potential") if self._system.distribution.potential else None
        )
        least, by_chance = outputs.reported("least_log_prob"), outputs.reported("by_chance")
        runs: list[list[Hypothesis]] = [[] for _ in outputs.valid]
        places = map(tuple, np.argwhere(outputs.valid).tolist())
        for at, tokens, text in zip(places, outputs.tokens, outputs.texts, strict=True):
            is_bounded = least is not None and least[at] < beams.log_prob[at]
            hypothesis = Hypothesis(
                text=text,
                tokens=list(tokens),
                log_prob=float(beams.log_prob[at]),
                model_log_prob=as_figure(float(beams.model_log_prob[at])),
                log_weight=None if beams.log_weight is None else float(beams.log_weight[at]),
                finished=bool(beams.finished[at]),
                score=float(beams.score[at]) if is_scored else None,
                log_potential=None if potential is None else float(potential[at]),
                least_log_prob=float(least[at]) if least is not None and is_bounded else None,
                by_chance=None if by_chance is None or not is_weighted else float(by_chance[at]),
            )
            runs[at[0]].append(hypothesis)
        return runs


class Sampling(Job[Sample]):
    command, kind = "sample", Sample
    options: SampleOptions
    system: System

    def __init__(self, model: Model, examples: Sequence[Example] | None, options: SampleOptions):
        self.output, self.records_per_input = options.output, options.spending.repeats
        options = with_defaults_as_begun(options, self.output)
        model = model_as_begun(model, examples, self.output)
        self.system = System(model, options.distribution, options.resources)
        self.examples = self.system.read(examples or [])
        self.warnings = self.system.warnings(self.examples)
        self._drawer = Drawer(self.system, options, self.examples, self.records_per_input)
        self.options = options.settled(method=self._drawer.method)

    def describe(self, notes: Notes) -> None:
        notes.has_inputs(self.system.model, self.examples)
        notes.has_options(self.options)
        lengths = self._drawer.length_model
        notes.settings["length_model"] = lengths and dataclasses.asdict(lengths)

    def records(self, skip: int = 0) -> Iterator[list[Sample]]:
        sampler = self._drawer.sampler
        pieces = sampler.pieces(self.records_per_input)
        for window in sampler.windows(self.examples, skip):
            # Records come line by line, so a line in several pieces is run alone.
            alone = ([example] for example in window if example.line > skip)
            for together in [window] if len(pieces) == 1 else alone:
                for runs in pieces:
                    drawn = self._drawer.samples(together, runs)
                    yield from (samples for samples in drawn if samples[0].line > skip)


def _length_model(model: Model, options: DrawOptions) -> LengthModel | None:
    given = options.method.length_model
    if given is None or isinstance(given, LengthModel):
        return given
    if len(given) != 2:
        raise ValueError("length_model takes two files: SOURCES,TARGETS")
    return model.fit_length_model(*read_parallel(list(given), options.table.encoding))
