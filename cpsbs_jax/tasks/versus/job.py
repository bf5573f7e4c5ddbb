"""The job of `versus`.

With no margin, each row's records go to the output as they are made. Under a margin, a row may be
visited again, so the visits go to a file beside it. Once the verdict is clear, they are pooled.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Stream
from cpsbs_jax.estimators.intervals.margin import UNDECIDED, clusters_to_pass
from cpsbs_jax.records import paths, store
from cpsbs_jax.records.kinds import Comparison, Estimate, Gap
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.tasks.differences import comparisons_of_gaps, names_of
from cpsbs_jax.tasks.job import Job
from cpsbs_jax.tasks.pipeline.job import prepared
from cpsbs_jax.tasks.versus import rounds, rows
from cpsbs_jax.tasks.versus.contender import Contender
from cpsbs_jax.tasks.versus.entries import Entry
from cpsbs_jax.tasks.versus.options import VersusOptions
from cpsbs_jax.tasks.versus.rounds import Round
from cpsbs_jax.tasks.versus.visits import Visits

# They change a result only through rounding, so a resumed job may give its variant others.
_FREE = ("batch_size", "memory_gb", "model_shards", "server", "concurrency")


class Versus(Job[Gap]):
    command, kind = "versus", Gap
    options: VersusOptions

    def __init__(self, a: Entry, b: Entry):
        self.output, verdict = a.options.output, a.options.verdict
        self._visits_output = _beside(self.output) if verdict.margin is not None else self.output
        begun = self._visits_output if store.stored_notes(self._visits_output) else self.output
        a, b = (Entry(*prepared(e.model, e.examples, e.options, begun)) for e in (a, b))
        a.options.refuse_needless(b.options)
        self._a = Contender(a, Stream.MAIN)
        _refuse_other_rows(a.examples or [], b.examples or [])
        self._b = Contender(b, Stream.VARIANT, self._a)
        _refuse_other_blanks(self._a.examples, self._b.examples)
        self.options, self.system, self.examples = self._a.options, self._a.system, self._a.examples
        self.records_per_input = len(self._a.metrics.named)
        self._metric = next(iter(self._a.metrics.named))  # the one that decides
        self._margin = a.options.verdict.margin_for(self._metric, self.system.distribution.cut)
        can_grade = self._a.metrics.graders.can_grade
        self._counted = {e.line for e in self.examples if e.ids and can_grade(self._metric, e)}
        if self._margin and not self._counted:
            raise ValueError(
                f"a verdict needs rows that {self._metric} can grade, and there are none"
            )
        self._rounds = self._planned()
        for side, work in itertools.product((self._a, self._b), self._rounds):
            side.sampler(work.budget)  # refuses what cannot fit
        self._visits = Visits(self._a, self._b, self._rounds[0].lines)
        self.warnings = list(dict.fromkeys(self._a.warnings + self._b.warnings + self._foreseen()))

        self._notes = Notes(self.command)
        self._records: list[Gap] = []
        self._work_done, self._is_written = 0, False
        # A finished job says in its notes after which round it stopped.
        stored = store.stored_notes(self.output)
        self._rounds_taken: int = stored.get("rounds", 0) if stored.get("complete") else 0

    def _planned(self) -> list[Round]:
        budget, sides = self.options.spending.budget or 0, (self._a, self._b)
        if not self.options.goes_by_budget:
            budget = math.prod(self._a.split(budget))
        if not self._margin:
            return [Round([example.line for example in self.examples], budget)]
        # An exact figure needs no second visit, and a constraint's bias would not pool away.
        is_one_visit = (
            not self.options.goes_by_budget
            or all(side.system.is_greedy for side in sides)
            or any(side.is_constrained or side.needs_repeats for side in sides)
        )
        budgets = [budget] if is_one_visit else rounds.doubling_to(budget)
        within = self._a.metrics.range_of(self._metric)
        to_pass = clusters_to_pass(self._margin.size, within) if within else math.inf
        lines = [example.line for example in self.examples]
        return rounds.planned(lines, budgets, to_pass, self.options.method.seed)

    def _foreseen(self) -> list[str]:
        """What is known before any decoding."""
        warnings, within = [], self._a.metrics.range_of(self._metric)
        if obstacle := self._visits.obstacle:
            warnings.append(f"outputs are not scored under both, and pair by rows, as {obstacle}")
        elif others := [name for name in rows.DEPEND_ON_SYSTEM if name in self._a.metrics.named]:
            warnings.append(f"{others[0]} pairs by rows, as each system gives an output its own")
        if self._margin and within and not self._margin.on_these_inputs:
            needed = clusters_to_pass(self._margin.size, within, self._rounds[-1].risk)
            if (clusters := self._a.clusters(self._counted)) < needed:
                takes = f"about {needed:,}" if math.isfinite(needed) else "no end of"
                warnings.append(
                    f"no budget can give a pass, unless b is the better one: a margin of "
                    f"{self._margin.size:g} takes {takes} independent rows even if they all agree, "
                    f"and there are {clusters:,}; add rows, widen it, or give --on_these_inputs"
                )
        return warnings

    def describe(self, notes: Notes) -> None:
        theirs = Notes(self.command, self.output.output)
        self._b.describe(theirs)
        notes.reads_model(self._b.system.model)
        self._a.describe(notes)
        notes.files += theirs.files
        names = (notes.settings | theirs.settings).keys() - _FREE
        changed = sorted(n for n in names if notes.settings.get(n) != theirs.settings.get(n))
        notes.settings |= {f"variant_{name}": theirs.settings.get(name) for name in changed}
        notes.settings["variant"] = changed
        if self._margin:
            paths.check_outputs([self._visits_output.output], notes.files)
        self._notes = notes

    @property
    def recorded_lines(self) -> list[int] | None:
        if not self._margin:
            return self._rounds[0].lines
        taken = self._rounds[: self._rounds_taken]
        return sorted({line for work in taken for line in work.lines}) or None

    def take_up(self, record: Gap) -> None:
        self._records.append(record)
        self._visits.note(record)

    def records(self, skip: int = 0) -> Iterator[list[Gap]]:
        if not self._margin:
            for records in self._visits.records(self._rounds[0], skip):
                self._records += records
                yield records
        elif skip < len(self.recorded_lines or self.examples):
            self._visits = Visits(self._a, self._b, self._rounds[0].lines)
            for _ in self._until_decided():
                yield []  # for the progress bar
            yield self._records[skip * self.records_per_input :]
            self._is_written = True

    def _until_decided(self) -> Iterator[None]:
        """Works through the rounds, and leaves the pooled records."""
        per_input, by_row = self.records_per_input, dict[tuple[int, str], list[Gap]]()
        planned = [line for work in self._rounds for line in work.lines]
        with store.opened(self._visits_output, self._notes) as sink:
            kept = list(sink.kept(Gap, planned, per_input))
            for number, work in enumerate(self._rounds, 1):
                self._rounds_taken = number
                made, kept = (
                    kept[: len(work.lines) * per_input],
                    kept[len(work.lines) * per_input :],
                )
                for record in made:
                    self._visits.note(record)
                skip = len(made) // per_input
                self._work_done += skip * work.budget
                for records in self._visits.records(work, skip):
                    sink.add(records, self.model_rows)
                    made += records
                    self._work_done += work.budget
                    yield
                for record in made:
                    by_row.setdefault((record.line, record.metric), []).append(record)
                self._records = sorted(map(rows.pooled, by_row.values()), key=lambda r: r.line)
                if self._is_decided():
                    break
        if self._rounds_taken < len(self._rounds):  # a stop where it pleases favours clear gaps
            self._records = [dataclasses.replace(r, unbiased=False) for r in self._records]

    def _is_decided(self) -> bool:
        first = [record for record in self._records if record.metric == self._metric]
        return any(each.verdict != UNDECIDED for each in self._comparisons(first))

    def _comparisons(self, records: Sequence[Gap]) -> list[Comparison]:
        risk = self._rounds[self._rounds_taken - 1].risk
        unreached = len(self._counted - {record.line for record in records})
        briefs = self._a.brief, self._b.brief
        names = names_of((), briefs)
        return comparisons_of_gaps(records, names, briefs, self.options.verdict, risk, unreached)

    def findings(self) -> dict[str, object]:
        decoded = sum(record.decoded_tokens or 0 for record in self._records)
        scored = sum(record.scored_tokens or 0 for record in self._records)
        findings = {"model_rows": decoded, "decoded_tokens": decoded, "scored_tokens": scored}
        taken = {"rounds": self._rounds_taken} if self._margin else {}
        comparisons = self._comparisons(self._records)
        if self._has_stopped_scoring:
            comparisons = [dataclasses.replace(each, paired_by="rows") for each in comparisons]
        return {**findings, **taken, "comparisons": comparisons}

    @property
    def _has_stopped_scoring(self) -> bool:
        plain = {record.metric for record in self._records if record.paired_by == "rows"}
        return not self._visits.obstacle and bool(plain.difference(rows.DEPEND_ON_SYSTEM))

    def doubts_about(self, means: Sequence[Estimate]) -> list[str]:
        warnings = []
        if self._has_stopped_scoring:
            warnings.append(
                "the first rows showed that the two systems have few outputs in common, so the "
                "others were not scored under both, and pair by rows"
            )
        if any(record.kl and record.kl["estimate"] is None for record in self._records):
            warnings.append("kl is infinite, and so is null: b cannot give some of a's outputs")
        for name, side in {"a": self._a, "b": self._b}.items():
            if any(getattr(record, f"{name}_unfinished_mass") for record in self._records):
                effect = "they count as --cut says"
                if side.system.distribution.cut is None:
                    effect = "the intervals allow for any grade"
                warnings.append(f"the length limit cut some outputs of {name}, and {effect}")
        return warnings

    @property
    def model_rows(self) -> int:
        return self._a.system.model_rows.total() + self._b.system.model_rows.total()

    @property
    def progress(self) -> str:
        return f"round {self._rounds_taken} of at most {len(self._rounds)}" if self._margin else ""

    def inputs_done(self, recorded: int) -> int:
        if not self._margin:
            return recorded
        most = sum(len(work.lines) * work.budget for work in self._rounds)
        return len(self.examples) * self._work_done // most

    def close(self) -> None:
        for side in (self._a, self._b):
            side.metrics.graders.close()
        if self._is_written and self._visits_output.output:
            visits = Path(self._visits_output.output)
            for file in (visits, paths.partial_path(visits)):
                file.unlink(missing_ok=True)
                paths.notes_path(file).unlink(missing_ok=True)


def _beside(options: OutputOptions) -> OutputOptions:
    """Where the visits are kept until the verdict is clear, if the output is a file."""
    if not options.output or paths.is_stream(options.output):
        return OutputOptions()
    return dataclasses.replace(options, output=f"{paths.resolved(options.output)}.rounds")


def _refuse_other_rows(ours: Sequence[Example], theirs: Sequence[Example]) -> None:
    def graded_by(examples: Sequence[Example]) -> list[object]:
        return [(each.id, each.references, each.choices) for each in examples]

    if graded_by(ours) != graded_by(theirs):
        raise ValueError("the variant changes the rows or their gold answers; both need the same")


def _refuse_other_blanks(ours: Sequence[Example], theirs: Sequence[Example]) -> None:
    for one, other in zip(ours, theirs, strict=True):
        if bool(one.ids) != bool(other.ids):
            raise ValueError(
                f"{one.name} is blank for only one of the two, so the variant changes the rows"
            )
