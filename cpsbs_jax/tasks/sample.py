"""From examples to samples."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from cpsbs_jax.common.checked import option
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.dispatch import sampler_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import DecodeOptions
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.estimators.weighted import weights_are_unusable
from cpsbs_jax.records.kinds import Hypothesis, Sample, as_figure
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.strategies import ScoredBeam
from cpsbs_jax.strategies.length_model import LengthModel
from cpsbs_jax.strategies.named import (
    DEFAULT_METHOD,
    METHODS,
    Method,
    build_strategy,
    default_method,
    method_name,
)
from cpsbs_jax.tasks.job import Job, as_begun
from cpsbs_jax.tasks.spending.budget import MAX_REPEATS
from cpsbs_jax.text.chat import as_messages
from cpsbs_jax.text.lines import read_parallel


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions(DecodeOptions, TableOptions, OutputOptions):
    method: Method = option(DEFAULT_METHOD, str, f"One of {', '.join(METHODS)}, or module:Class.")
    repeats: int = option(1, int, "Independent runs for each input.", 1, MAX_REPEATS)

    lacks: ClassVar[tuple[str, ...]] = ("group_field",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "method" not in self.given and self.method == DEFAULT_METHOD:
            object.__setattr__(self, "method", default_method(self))
        build_strategy(self.method, self)  # a mistake is refused before the model loads


class Sampling(Job[Sample]):
    command, kind = "sample", Sample
    options: SampleOptions
    inputs: Inputs

    def __init__(self, model: Model, examples: Sequence[Example] | None, options: SampleOptions):
        model, examples = as_begun(model, examples, options)
        if "method" not in options.given and options.method == DEFAULT_METHOD:
            options = dataclasses.replace(options, method=model.default_method)
        self.options, self._strategy = options, build_strategy(options.method, options)
        self.inputs = Inputs(model, examples, options)
        if options.coverage_penalty is not None:
            model.check_coverage()
        self._lengths = _length_model(self.inputs.model, options)
        self._sampler = sampler_for(self.inputs, self._strategy, options.repeats)
        self.examples, self.warnings = self.inputs.examples, self.inputs.warnings
        self.records_per_input = options.repeats

    def describe(self, notes: Notes) -> None:
        notes.has_inputs(self.inputs)
        notes.has_options(self.options)
        notes.settings["length_model"] = self._lengths and dataclasses.asdict(self._lengths)

    def records(self, skip: int = 0) -> Iterator[list[Sample]]:
        pieces = self._sampler.pieces(self.options.repeats)
        for window in self._sampler.windows(skip):
            # Records come line by line, so a line in several pieces is run alone.
            alone = ([example] for example in window if example.line > skip)
            for group in [window] if len(pieces) == 1 else alone:
                for runs in pieces:
                    found = self._sampler.draw([self._request(each, runs) for each in group])
                    for example in (each for each in group if each.line > skip):
                        yield self._records(example, runs, found.get(example.line))

    def source(self, example: Example) -> str:
        return self.inputs.model.source_text(example.prompt or "")

    def _request(self, example: Example, runs: range) -> Request:
        ids, table = self.inputs.encoded[example.line - 1], None
        if self._lengths and ids:
            table = self._lengths.log_probs(len(ids), self.options.max_new_tokens)
            table = np.tile(table, (len(runs), 1))
        return Request(example.line, len(runs), table, runs.start)

    def _records(self, example: Example, runs: range, outputs: Outputs | None) -> list[Sample]:
        method = method_name(self.options.method)
        blank = Sample(example.line, 0, self.source(example), method, [], id=example.id)
        if outputs is None:
            return [dataclasses.replace(blank, repeat=repeat) for repeat in runs]
        dropped, weights = outputs.beams.report.get("dropped_mass"), outputs.beams.log_weight
        constraint, records = self.options.constraint_on(example), []
        for i, hypotheses in enumerate(self._hypotheses(outputs)):
            lost = float(outputs.lost_mass[i])
            sums_to_one = weights is not None and not constraint and not lost
            warnings = {
                "unusable_weights": sums_to_one and weights_are_unusable(np.asarray(weights)[[i]]),
                "hidden_tokens": outputs.hides_tokens[i],
                "no_survivor": constraint and not hypotheses,
                "dead_end": lost,
            }
            record = dataclasses.replace(
                blank,
                repeat=runs[i],
                hypotheses=hypotheses,
                dropped_mass=None if dropped is None else float(dropped[i]),
                warnings=[code for code, applies in warnings.items() if applies],
                messages=as_messages(example.prompt) or [],
                constraint=constraint,
                cut=(self.options.cut or "unknown") if outputs.cut[i].any() else None,
                in_thought=example.in_thought or None,
                lost_mass=lost or None,
                thought_end=example.thought_end,
            )
            records.append(record)
        return records

    def _hypotheses(self, outputs: Outputs) -> list[list[Hypothesis]]:
        """Of each run."""
        beams, scored = outputs.beams, isinstance(self._strategy, ScoredBeam)
        is_weighted = beams.log_weight is not None
        potential = beams.report["log_potential"] if self.options.potential else None
        least, by_chance = beams.report.get("least_log_prob"), beams.report.get("by_chance")
        least = beams.log_prob if least is None else least
        runs: list[list[Hypothesis]] = [[] for _ in outputs.valid]
        places = map(tuple, np.argwhere(outputs.valid).tolist())
        for at, tokens, text in zip(places, outputs.tokens, outputs.texts, strict=True):
            hypothesis = Hypothesis(
                text=text,
                tokens=list(tokens),
                log_prob=float(beams.log_prob[at]),
                model_log_prob=as_figure(float(beams.model_log_prob[at])),
                log_weight=None if beams.log_weight is None else float(beams.log_weight[at]),
                finished=bool(beams.finished[at]),
                score=float(beams.score[at]) if scored else None,
                log_potential=None if potential is None else float(potential[at]),
                least_log_prob=float(least[at]) if least[at] < beams.log_prob[at] else None,
                by_chance=None if by_chance is None or not is_weighted else float(by_chance[at]),
            )
            runs[at[0]].append(hypothesis)
        return runs


def _length_model(model: Model, options: SampleOptions) -> LengthModel | None:
    given = options.length_model
    if given is None or isinstance(given, LengthModel):
        return given
    if len(given) != 2:
        raise ValueError("length_model takes two files: SOURCES,TARGETS")
    return model.fit_length_model(*read_parallel(list(given), options.encoding))
