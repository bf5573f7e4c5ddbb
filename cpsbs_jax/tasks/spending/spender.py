"""Shares out the work between the inputs, so that the corpus mean is known to ±`corpus_error`.

The inputs run in groups, in their order. A group's effort is chosen from the groups before it, and
from pilot runs. The first pilot counts too, with a weight that is fixed before it is drawn. No run
has a say in its own size or weight, so each estimate stays unbiased.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cpsbs_jax.common.hardware import agreed
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Stream
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.records.kinds import Answers, Estimate
from cpsbs_jax.records.terms import terms_of
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.spending.budget import LEAST_CONSTRAINED_RUNS, Portion, Spending
from cpsbs_jax.tasks.spending.forecast import Forecast, Observed, enough_effort, first_round, shares

_PILOT_INPUTS = 16
# From this effort on, a pilot of an eighth of it says enough of each input to pay for itself.
_SHARED_FROM, _PILOT_PART = 48, 8
_LEAST_WIDTH = 16
# A peaked input can use far more effort than it has slots.
_EFFORT_PER_SLOT = 64
_SEQUENCES_AT_ONCE = 4096  # their records are written before any more begin
_FIRST_GROUP, _LARGEST_GROUP = 32, 256

Record = TypeVar("Record", Estimate, Answers)


class Work(NamedTuple, Generic[Record]):
    """What the job does for the spender."""

    # (the width, the portions by line, the stream) -> the runs of each line that is not blank
    draw: Callable[[int, Mapping[int, Portion], Stream], Mapping[int, Graded]]
    records: Callable[[int, Graded | None], list[Record]]  # of a line


class Spender:
    def __init__(
        self,
        system: System,
        examples: Sequence[Example],
        counted: Sequence[Example],
        spending: Spending,
        widest: int,
        within: Range | None,
    ):
        """`counted` are the examples that have a term in the mean, whose metric is `within`."""
        assert spending.corpus_error is not None
        self._system, self._examples, self._goal = system, examples, spending.corpus_error
        self._counted = [example.line for example in counted]
        self._constrained = system.distribution.constrains(examples)
        self._widest, self._budget = widest, widest * spending.repeats
        self._most = self._budget * (1 if self._constrained else _EFFORT_PER_SLOT)
        self._done: dict[int, Observed] = {}
        self.progress = ""
        within = None if self._constrained else within  # a ratio's variance has no bound
        self._enough = enough_effort(within, len(counted), self._goal)
        self._first = first_round(self._enough)
        self._piloted: Mapping[int, Graded] = {}  # the first pilot's runs, where they count

    def note(self, record: Estimate | Answers) -> None:
        """A line's first record is that of the first metric."""
        if record.line not in self._done and (observed := _observed(record, record.effort or 1)):
            self._done[observed.line] = observed

    def records(self, skip: int, work: Work[Record]) -> Iterator[list[Record]]:
        pilot = self._pilot(work) if skip < len(self._examples) else []
        for group in _groups(len(self._examples)):
            if group.stop <= skip:
                continue
            forecast, is_last = (
                self._forecast(pilot, group.start),
                group.stop == len(self._examples),
            )
            effort = agreed(forecast.effort_for(self._goal, self._most, is_last))
            efforts = self._shared([place + 1 for place in group], effort, work)
            efforts |= {n: self._first.rest_of(efforts[n]) for n in efforts if n in self._piloted}
            width = self._width(max(efforts.values()))
            for part in _parts(list(efforts), _SEQUENCES_AT_ONCE / min(effort, self._budget)):
                if part[-1] <= skip:
                    continue
                portions = {line: self._portion(efforts[line], width) for line in part}
                drawn = work.draw(width, portions, Stream.MAIN)
                for line in (line for line in part if line > skip):
                    own = work.records(line, self._with_pilot(line, drawn.get(line)))
                    records = [dataclasses.replace(each, effort=effort) for each in own]
                    self.note(records[0])
                    if line == part[-1]:
                        reach = self._forecast(pilot, line).reach(effort)
                        self.progress = f"heading for ±{reach:.2g} (asked for ±{self._goal:g})"
                    yield records

    def doubts_about(self, means: Sequence[Estimate]) -> list[str]:
        """A warning if the first mean's interval is wider than was asked for."""
        if not means:
            return []
        mean, done = means[0], self._done.values()
        ends = np.array(mean.interval or [np.nan], float)
        reach = np.abs(ends - np.array(mean.estimate, float)).max()
        if reach <= self._goal:
            return []
        got = "has no interval" if np.isnan(reach) else f"reached ±{reach:.3g}"
        advice = "a slightly smaller corpus_error leaves more room for chance"
        if any(observed.doubt for observed in done):
            advice = "cut outputs or lines with no survivor leave a doubt that no budget removes"
        elif any(observed.effort >= self._budget for observed in done):
            advice = f"raise the budget, which gives one input at most {self._budget:,}"
        return [f"corpus_error is ±{self._goal:g}, and {mean.metric} only {got}; {advice}"]

    def _forecast(self, pilot: Sequence[Observed], after: int) -> Forecast:
        done = [observed for line, observed in self._done.items() if line <= after]
        left = sum(line > after for line in self._counted)
        ahead = [observed for observed in pilot if observed.line > after]
        return Forecast(done, ahead, left, self._enough)

    def _with_pilot(self, line: int, graded: Graded | None) -> Graded | None:
        if graded is None or line not in self._piloted:
            return graded
        return graded.with_pilot(self._piloted[line], self._first.stake)

    def _pilot(self, work: Work) -> list[Observed]:
        """Runs on inputs from all over the file. They grow while they stay cheap."""
        count, effort = min(len(self._counted), _PILOT_INPUTS), self._first.effort
        places = ((2 * n + 1) * len(self._counted) // (2 * count) for n in range(count))
        lines = [self._counted[place] for place in places]
        while lines:
            drawn = self._draw_alike(work, lines, effort, Stream.PILOT)
            pilot = self._observe(work, drawn, effort)
            if effort == self._first.effort and self._pilot_counts(drawn):
                self._piloted = drawn
            forecast = Forecast([], pilot, len(self._counted), self._enough)
            needed = min(forecast.effort_for(self._goal, self._most), self._budget)
            effort *= 4
            is_past_the_need = effort > 1.5 * needed
            costs_a_third = effort * count > needed * len(self._counted) / 3
            if is_past_the_need or costs_a_third:
                return pilot
        return []

    def _pilot_counts(self, drawn: Mapping[int, Graded]) -> bool:
        """Not for a method whose runs must be alike, or for options, which are exact."""
        can_join = all(graded.runs.has_own_error_bar for graded in drawn.values())
        return self._first.stake > 0 and can_join and not any(e.choices for e in self._examples)

    def _shared(self, lines: list[int], effort: float, work: Work) -> dict[int, float]:
        """Each line's effort. It is larger where a pilot finds more variance."""
        efforts, counted = dict.fromkeys(lines, effort), sorted({*lines} & {*self._counted})
        if effort < _SHARED_FROM or effort >= self._most or len(counted) < 2:
            return efforts
        before, small = self._system.model_rows.copy(), min(effort, self._budget) / _PILOT_PART
        pilot = self._observe(
            work, self._draw_alike(work, counted, small, Stream.SHARING_PILOT), small
        )
        spent, tried = self._system.model_rows - before, [observed.line for observed in pilot]
        costs = np.array([max(spent[line], 1) for line in tried])
        parts = shares(np.array([observed.variance for observed in pilot]), costs)
        return efforts | dict(zip(tried, effort * parts, strict=True))

    def _draw_alike(
        self, work: Work, lines: list[int], effort: float, stream: Stream
    ) -> Mapping[int, Graded]:
        width = self._width(effort)
        return work.draw(width, dict.fromkeys(lines, self._portion(effort, width)), stream)

    def _observe(self, work: Work, drawn: Mapping[int, Graded], effort: float) -> list[Observed]:
        firsts = (work.records(line, drawn[line])[0] for line in sorted(drawn))
        return [observed for record in firsts if (observed := _observed(record, effort))]

    def _width(self, effort: float) -> int:
        """A power of two, as each width is one more program to compile."""
        slots = effort / LEAST_CONSTRAINED_RUNS if self._constrained else effort
        if any(example.choices for example in self._examples):
            return self._widest
        return min(max(2 ** math.ceil(math.log2(slots)), _LEAST_WIDTH), self._widest)

    def _portion(self, effort: float, width: int) -> Portion:
        wanted, most = math.ceil(effort / width), max(self._budget // width, 1)
        if self._constrained:  # its error comes from several runs, and its beam has no floor
            return Portion(min(max(wanted, LEAST_CONSTRAINED_RUNS), most))
        runs = min(wanted, most)
        return Portion(runs, runs / effort)


def _observed(record: Estimate | Answers, effort: float) -> Observed | None:
    _, term = next(terms_of(record), (None, None))
    return Observed.of(record.line or 0, effort, term) if term else None


def _groups(count: int) -> Iterator[range]:
    """They begin small, while little is known, and end small, to land close to the goal."""
    start, smallest = 0, int(np.clip(count // 6, _FIRST_GROUP // 4, _FIRST_GROUP))
    while start < count:
        by_what_is_known = max(2 * start, _FIRST_GROUP)
        by_what_is_left = max((count - start) // 2, smallest)
        stop = start + min(by_what_is_known, by_what_is_left, _LARGEST_GROUP)
        # A batch takes as many steps as its longest output, so a small rest is not run alone.
        stop = stop if count - stop > smallest // 2 else count
        yield range(start, stop)
        start = stop


def _parts(lines: list[int], size: float) -> Iterator[list[int]]:
    step = max(int(size), 4)
    return (lines[start : start + step] for start in range(0, len(lines), step))
