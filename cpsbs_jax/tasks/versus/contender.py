"""One of the two systems of `versus`: it draws and grades its outputs, and scores the other's."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.common.checked import listed
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds, Stream
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.samplers import sampler_for
from cpsbs_jax.engines.system import System
from cpsbs_jax.records.clusters import clusters_of
from cpsbs_jax.records.kinds import Estimate
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.strategies.named import build_strategy, method_name
from cpsbs_jax.strategies.options import Method
from cpsbs_jax.tasks.estimate.recorder import EstimateRecorder
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.spending import budget as budgets
from cpsbs_jax.tasks.spending.budget import MAX_BUDGET, Split
from cpsbs_jax.tasks.versus.entries import Entry
from cpsbs_jax.types import ErrorBars


class Output(NamedTuple):
    """Two systems give the same output only if all of this is the same."""

    tokens: tuple[int, ...]
    text: str
    cut: str | None  # if the length limit cut it: what it then counts as


class Drawn(NamedTuple):
    """One system's runs on one input. A blank input has only the estimates, which are empty."""

    estimates: list[Estimate]  # by metric, as `estimate` would give them
    outputs: Outputs | None = None
    graded: Graded | None = None
    decoded_tokens: int = 0

    @property
    def slots(self) -> list[tuple[Output, float]]:
        """The output in each slot that has one, with its log-probability."""
        if (outputs := self.outputs) is None:
            return []
        cuts = (_cut_as(outputs.cut_rule) if cut else None for cut in outputs.cut[outputs.valid])
        each = map(Output, outputs.tokens, outputs.texts, cuts)
        return list(zip(each, outputs.log_mass[outputs.valid].tolist(), strict=True))


def _cut_as(rule: str | None) -> str:
    return rule or "unknown"


class Contender:
    def __init__(self, entry: Entry, stream: Stream, first: "Contender | None" = None):
        """The second of two is given the `first`, whose questions a metric is to see."""
        model, examples, options, self._task = entry
        self.system = System(model, options.distribution, options.resources)
        self.examples = self.system.read(examples or [])
        of_task = self._task.warnings if self._task else []
        self.warnings = of_task + self.system.warnings(self.examples)
        if first:
            pairs = zip(self.examples, first.examples, strict=True)
            self.examples = [dataclasses.replace(ours, text=its.text) for ours, its in pairs]
        self._seeds = Seeds(options.method.seed, stream)
        (given,) = listed(options.method.method)
        self._method: Method = given if "method" in options.given else model.default_method
        self._method = "greedy" if self.system.is_greedy else self._method
        self.options = options.settled(method=[self._method])
        self._recorder = EstimateRecorder(self.options.settled(budget=None), self.examples, None)
        self.metrics = self._recorder.metrics
        self.strategy = build_strategy(self._method, self.options.method)
        self.is_constrained = options.distribution.constrains(self.examples)
        self._samplers: dict[Split, KeyedSampler] = {}

    @property
    def needs_repeats(self) -> bool:
        """Whether only the spread between several runs measures its error."""
        return self.strategy.error_bars is ErrorBars.FROM_REPEATS and not self.system.is_greedy

    def split(self, budget: int) -> Split:
        options = self.options
        if self.system.is_greedy:
            return Split(1, 1)
        if not options.goes_by_budget:
            return Split(self.strategy.k, options.spending.repeats)
        if self.needs_repeats and not self.is_constrained:
            return budgets.split(budget, constrained=True)
        return budgets.split_for(budget, options.distribution, self.examples)

    def sampler(self, budget: int) -> KeyedSampler:
        """It refuses what cannot fit."""
        split = self.split(budget)
        if split not in self._samplers:
            strategy = build_strategy(self._method, self.options.settled(k=split.k).method)
            self._samplers[split] = sampler_for(self.system, strategy, self.examples, split.repeats)
        return self._samplers[split]

    def draw(self, lines: Sequence[int], budget: int, visit: int) -> dict[int, Drawn]:
        """Runs that are independent of those of any other `visit` to these lines."""
        examples, runs = [self.examples[line - 1] for line in lines], self.split(budget).repeats
        before = {line: self.system.model_rows[line] for line in lines}
        requests = [Request(example, runs, None, visit * MAX_BUDGET) for example in examples]
        by_line = self.sampler(budget).draw(requests, self._seeds)
        method, drawn = method_name(self._method), {}
        work = ((e, by_line[e.line].texts if e.ids else [], by_line.get(e.line)) for e in examples)
        for example, outputs in self.metrics.graders.ahead(work):
            graded = Graded.of(example, outputs, self.metrics) if outputs else None
            estimates = self._recorder.records(example, {method: graded})
            decoded = self.system.model_rows[example.line] - before[example.line]
            drawn[example.line] = Drawn(estimates, outputs, graded, decoded)
        return drawn

    def clusters(self, lines: Collection[int]) -> int:
        """How many independent draws from the world these lines are."""
        blank = {method_name(self._method): None}
        records = [self._recorder.records(self.examples[line - 1], blank)[0] for line in lines]
        return len(np.unique(clusters_of(records)))

    def could_give(self, line: int, output: Output) -> bool:
        """Whether it would end at just these tokens, and read them in the same way."""
        system, example = self.system, self.examples[line - 1]
        if not system.could_give(example, output.tokens):
            return False
        cut = _cut_as(system.distribution.cut) if system.would_cut(example, output.tokens) else None
        return cut == output.cut and system.texts(example, [output.tokens]) == [output.text]

    def log_probs(self, asked: Sequence[tuple[int, Output]]) -> np.ndarray:
        """[n], of outputs that it `could_give`, each with its line."""
        examples = [self.examples[line - 1] for line, _ in asked]
        sampler = next(iter(self._samplers.values()))
        return sampler.log_probs(examples, [list(output.tokens) for _, output in asked])

    def describe(self, notes: Notes) -> None:
        if self._task:
            self._task.describe(notes)
        notes.has_inputs(self.system.model, self.examples)
        notes.has_references(self.examples)
        notes.has_options(self.options, unused=self._unused)
        if "metric_sha256" in notes.settings and "rows_sha256" in notes.facts:
            notes.settings["rows_sha256"] = notes.facts["rows_sha256"]  # the metric may read them
        self._recorder.describe(notes)

    @functools.cached_property
    def brief(self) -> dict[str, object]:
        """Notes with the settings that a page shows."""
        notes = Notes("versus")
        notes.has_brief(self.options, self.system.model)
        settings = {n: value for n, value in notes.settings.items() if n not in self._unused}
        return {"settings": settings | {"prefix": self.system.model.prefix}}

    @property
    def _unused(self) -> tuple[str, ...]:
        return ("k", "repeats") if self.options.goes_by_budget else ("budget",)
