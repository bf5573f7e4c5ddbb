"""Draws both systems on some rows, and pairs their outputs for as long as that pays."""

from collections.abc import Iterator, Sequence

import numpy as np

from cpsbs_jax.records.kinds import Gap
from cpsbs_jax.tasks.versus import pairing, rows
from cpsbs_jax.tasks.versus.contender import Contender, Drawn
from cpsbs_jax.tasks.versus.rounds import Round

# Scoring stops if the first so many rows have more than this mean total variation. It would then
# remove less than a fifth of the variance, and add more than that to the time.
TRIAL_ROWS, _LITTLE_IN_COMMON = 8, 0.85


class Visits:
    def __init__(self, a: Contender, b: Contender, first_lines: Sequence[int]):
        """`first_lines` are those that will be visited first, in their order."""
        self._a, self._b = a, b
        self.obstacle = pairing.obstacle(a, b)
        if all(metric in rows.DEPEND_ON_SYSTEM for metric in a.metrics.named):
            self.obstacle = self.obstacle or "the metric is not one function of an output for both"
        self._trial_lines = [line for line in first_lines if a.examples[line - 1].ids][:TRIAL_ROWS]
        self._variations: dict[int, float] = {}  # of the trial's lines

    @property
    def has_given_up(self) -> bool:
        """Whether the trial found so little in common that the other rows are not scored."""
        variations = list(self._variations.values())
        return bool(variations and np.mean(variations) > _LITTLE_IN_COMMON)

    def note(self, record: Gap) -> None:
        """Learns of a record, in the order in which they are made."""
        if record.total_variation and record.line in self._trial_lines:
            self._variations.setdefault(record.line, record.total_variation["estimate"])

    def records(self, work: Round, skip: int) -> Iterator[list[Gap]]:
        """Each line's records, after those of the round's first `skip` lines."""
        examples = [self._a.examples[line - 1] for line in work.lines]
        done = set(work.lines[:skip])
        for window in self._a.sampler(work.budget).windows(examples, skip):
            lines = [example.line for example in window]
            ours, theirs = (
                side.draw(lines, work.budget, work.visit) for side in (self._a, self._b)
            )
            end_of_trial = max(self._trial_lines, default=0)
            trial = [n for n in lines if n in self._trial_lines and work.visit == 0]
            cut = lines.index(end_of_trial) + 1 if end_of_trial in trial else len(lines)
            for part, is_trial in ((lines[:cut], bool(trial)), (lines[cut:], False)):
                if not done.issuperset(part):
                    drawn = {line: (ours[line], theirs[line]) for line in part}
                    by_line = self._records(drawn, work.budget, is_trial)
                    yield from (by_line[line] for line in part if line not in done)

    def _records(
        self, drawn: dict[int, tuple[Drawn, Drawn]], budget: int, is_trial: bool
    ) -> dict[int, list[Gap]]:
        pairings = {}
        if not self.obstacle and (is_trial or not self.has_given_up):
            filled = {line: both for line, both in drawn.items() if both[0].outputs}
            pairings = pairing.paired(self._a, self._b, filled)
        by_line = {n: rows.records(*both, pairings.get(n), budget) for n, both in drawn.items()}
        for record in (record for records in by_line.values() for record in records):
            self.note(record)
        return by_line
