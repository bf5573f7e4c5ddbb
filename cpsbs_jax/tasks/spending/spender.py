"""Shares out the work between the inputs, so that the corpus mean is known to ±`corpus_error`.

The inputs run in groups, in their order. A group's effort is chosen from the groups before it, and
from pilot runs that are set aside. No estimate has a say in its own size, so each stays unbiased.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cpsbs_jax.common.hardware import agreed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.records.figures import terms_of
from cpsbs_jax.records.kinds import Answers, Estimate
from cpsbs_jax.tasks.spending.budget import LEAST_CONSTRAINED_RUNS, BudgetOptions
from cpsbs_jax.tasks.spending.forecast import Forecast, Observed, shares

# Random streams.
MAIN, PILOT = 0, 8
_PILOT_INPUTS, _PILOT_EFFORT = 16, 8.0
# From this effort on, a pilot of an eighth of it says enough of each input to pay for itself.
_SHARED_FROM, _PILOT_PART = 48, 8
_LEAST_WIDTH, _SECOND_RUN_FROM = 16, 32
# A peaked input can use far more effort than it has slots.
_EFFORT_PER_SLOT = 64
_SEQUENCES_AT_ONCE = 4096  # their records are written before any more begin

Record = TypeVar("Record", Estimate, Answers)


class Portion(NamedTuple):
    """What one input gets."""

    runs: int
    floor: float = 0.0  # see `Thrifty`


# (the width, the portions by line, the stream) -> each line's records
Measure = Callable[[int, Mapping[int, Portion], int], Mapping[int, list[Record]]]


class Spender(Generic[Record]):
    def __init__(
        self,
        inputs: Inputs,
        options: BudgetOptions,
        counts: Callable[[Example], bool],
        measure: Measure[Record],
        least_runs: int = 1,
    ):
        """`counts` says whether an input that is not blank has a term in the mean."""
        assert options.corpus_error is not None
        self._inputs, self._options, self._goal = inputs, options, options.corpus_error
        self._measure: Measure[Record] = measure
        self._least_runs, self._constrained = least_runs, options.constrains(inputs.examples)
        pairs = zip(inputs.examples, inputs.encoded, strict=True)
        self._counted = [example.line for example, ids in pairs if ids and counts(example)]
        self._budget = options.k * options.repeats
        self._most = self._budget * (1 if self._constrained else _EFFORT_PER_SLOT)
        self._done: dict[int, Observed] = {}
        self.progress = ""

    def note(self, record: Record) -> None:
        """A line's first record is that of the first metric."""
        if record.line not in self._done and (own := _observed(record, record.effort or 1)):
            self._done[own.line] = own

    def records(self, skip: int) -> Iterator[list[Record]]:
        examples = self._inputs.examples
        pilot = self._pilot() if skip < len(examples) else []
        for group in _groups(len(examples)):
            if group.stop <= skip:
                continue
            effort = agreed(self._forecast(pilot, group.start).effort_for(self._goal, self._most))
            efforts = self._shared([line + 1 for line in group], effort)
            width = self._width(max(efforts.values()))
            for part in _parts(list(efforts), _SEQUENCES_AT_ONCE / min(effort, self._budget)):
                if part[-1] > skip:
                    found = self._run({line: efforts[line] for line in part}, MAIN, width)
                    for line in (line for line in part if line > skip):
                        records = [dataclasses.replace(own, effort=effort) for own in found[line]]
                        self.note(records[0])
                        if line == part[-1]:
                            self._show(self._forecast(pilot, line).reach(effort))
                        yield records

    def verdict(self, means: Sequence[Estimate]) -> list[str]:
        """A warning if the first mean's interval is wider than was asked for."""
        if not means:
            return []
        mean = means[0]
        ends = np.array(mean.interval or [np.nan], float)
        reach = np.abs(ends - np.array(mean.estimate, float)).max()
        if reach <= self._goal:
            return []
        got = "has no interval" if np.isnan(reach) else f"reached ±{reach:.3g}"
        advice = "a slightly smaller corpus_error leaves more room for chance"
        if any(own.doubt for own in self._done.values()):
            advice = "cut outputs or lines with no survivor leave a doubt that no budget removes"
        elif max((own.effort for own in self._done.values()), default=0) >= self._budget:
            advice = f"raise the budget, which gives one input at most {self._budget:,}"
        return [f"corpus_error is ±{self._goal:g}, and {mean.metric} only {got}; {advice}"]

    def _show(self, reach: float) -> None:
        self.progress = f"heading for ±{reach:.2g} (asked for ±{self._goal:g})"

    def _forecast(self, pilot: Sequence[Observed], after: int) -> Forecast:
        done = [own for line, own in self._done.items() if line <= after]
        left = sum(line > after for line in self._counted)
        return Forecast(done, [own for own in pilot if own.line > after], left)

    def _pilot(self) -> list[Observed]:
        """Runs on inputs from all over the file. They grow while they stay cheap."""
        count, effort = min(len(self._counted), _PILOT_INPUTS), _PILOT_EFFORT
        places = ((2 * n + 1) * len(self._counted) // (2 * count) for n in range(count))
        lines = [self._counted[place] for place in places]
        while lines:
            pilot = self._tried(lines, effort)
            forecast = Forecast([], pilot, len(self._counted))
            needed = min(forecast.effort_for(self._goal, self._most), self._budget)
            effort *= 4
            if effort > 1.5 * needed or effort * count > needed * len(self._counted) / 3:
                return pilot
        return []

    def _shared(self, lines: list[int], effort: float) -> dict[int, float]:
        """Each line's own effort. It is larger where a pilot finds more variance."""
        efforts, counted = dict.fromkeys(lines, effort), sorted({*lines} & {*self._counted})
        if effort < _SHARED_FROM or effort >= self._most or len(counted) < 2:
            return efforts
        before = self._inputs.model_rows.copy()
        pilot = self._tried(counted, min(effort, self._budget) / _PILOT_PART, PILOT + 1)
        costs = np.array([self._inputs.model_rows[own.line] - before[own.line] for own in pilot])
        found = shares(np.array([own.variance for own in pilot]), np.maximum(costs, 1))
        return efforts | {own.line: effort * share for own, share in zip(pilot, found, strict=True)}

    def _tried(self, lines: list[int], effort: float, stream: int = PILOT) -> list[Observed]:
        found = self._run(dict.fromkeys(lines, effort), stream, self._width(effort))
        return [own for line in lines if (own := _observed(found[line][0], effort))]

    def _run(
        self, efforts: Mapping[int, float], stream: int, width: int
    ) -> Mapping[int, list[Record]]:
        portions = {line: self._portion(effort, width) for line, effort in efforts.items()}
        return self._measure(width, portions, stream)

    def _width(self, effort: float) -> int:
        """A power of two, as each width is one more program to compile."""
        slots = effort / LEAST_CONSTRAINED_RUNS if self._constrained else effort
        if any(example.choices for example in self._inputs.examples):
            return self._options.k
        return min(max(2 ** math.ceil(math.log2(slots)), _LEAST_WIDTH), self._options.k)

    def _portion(self, effort: float, width: int) -> Portion:
        most = max(self._budget // width, 1)
        if self._constrained:  # its error comes from several runs, and its beam has no floor
            return Portion(min(max(math.ceil(effort / width), LEAST_CONSTRAINED_RUNS), most))
        least = self._least_runs if effort >= _SECOND_RUN_FROM else 1
        runs = min(max(math.ceil(effort / width), least), most)
        return Portion(runs, runs / effort)


def _observed(record: Estimate | Answers, effort: float) -> Observed | None:
    _, term = next(terms_of(record), (None, None))
    return Observed.of(record.line or 0, effort, term) if term else None


def _groups(count: int) -> Iterator[range]:
    """They begin small, while little is known, and end small, to land close to the goal."""
    start, least = 0, min(max(count // 6, 8), 32)
    while start < count:
        size = min(max(2 * start, 32), 256, max((count - start) // 2, least))
        # A batch takes as many steps as its longest output, so a small rest is not run alone.
        stop = start + size if count - start - size > least // 2 else count
        yield range(start, stop)
        start = stop


def _parts(lines: list[int], size: float) -> Iterator[list[int]]:
    step = max(int(size), 4)
    return (lines[start : start + step] for start in range(0, len(lines), step))
