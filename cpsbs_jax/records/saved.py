"""Saved samples, line by line, with the examples that they are for."""

import dataclasses
import functools
import os
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.data.pairing import first_mismatch
from cpsbs_jax.engines.outputs import Outputs, table_of
from cpsbs_jax.estimators.weighted import weights_are_uneven
from cpsbs_jax.records import paths, plain_samples
from cpsbs_jax.records.jsonl import Stored, digest_line, each_record, notes_of, refuse_unfinished
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.records.logs.reading import read_log
from cpsbs_jax.strategies import Trunks
from cpsbs_jax.strategies.named import METHODS
from cpsbs_jax.strategies.options import SERVER_METHOD
from cpsbs_jax.text.thoughts import opens_thought
from cpsbs_jax.types import Beams, ErrorBars, Strategy


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedOptions(Checked):
    title = "The input"
    samples: Stored[Sample] | None = option(
        None,
        str,
        "In place of a model: a file from `cpsbs sample`, JSON Lines with texts, "
        "or a log of lm-eval or Inspect.",
    )


class Saved:
    """It keeps the samples packed, as a large file's objects would take ten times its size."""

    def __init__(self, stored: Stored[Sample], encoding: str = "utf-8"):
        self.name = os.fspath(stored) if isinstance(stored, str | os.PathLike) else None
        log = read_log(stored, encoding, with_texts=True)
        stored = log.samples() if log else stored
        self._log_table = log.table() if log else None  # its rows, with their gold answers
        # All that is read, so that no output is written over it.
        self.files = paths.with_notes(self.name) if self.name else []
        self.files += map(str, log.files if log else ())
        refuse_unfinished(stored)
        self.notes = log.notes if log else notes_of(stored)
        self.warnings: list[str] = []
        self.table: Sequence[Example] | None = None
        self._packed: list[bytes] = []
        self._places: dict[int, list[int]] = {}  # in `_packed`, by line
        first: dict[int, Example] = {}
        for sample in each_record(stored, encoding, Sample):
            in_thought = bool(sample.in_thought) or opens_thought(sample.source)
            example = Example(
                sample.line,
                question=sample.messages or None,
                id=sample.id,
                text=sample.source,
                in_thought=in_thought,
                thought_end=sample.thought_end,
            )
            if first.setdefault(sample.line, example).text != sample.source:
                raise ValueError(f"the samples of line {sample.line} are for different sources")
            self._places.setdefault(sample.line, []).append(len(self._packed))
            self._packed.append(zlib.compress(pickle.dumps(sample), 1))
        self.examples = [first[line] for line in sorted(first)]

    def of(self, example: Example) -> list[Sample]:
        return list(self._unpacked(self._places.get(example.line, [])))

    def _unpacked(self, places: Iterable[int]) -> Iterator[Sample]:
        return (pickle.loads(zlib.decompress(self._packed[place])) for place in places)

    def digest(self, by_line: bool) -> str:
        in_lines = (place for example in self.examples for place in self._places[example.line])
        samples = self._unpacked(in_lines if by_line else range(len(self._packed)))
        return storage.digest_list(map(digest_line, samples))

    def check_for_grading(self, model: object) -> None:
        if model is not None:
            raise ValueError("model is for sampling, so it does nothing with samples")
        if not self.examples:
            raise ValueError("there are no samples")
        method = self.typical.method
        for example in self.examples:
            _check_one_run(self.of(example), method)

    def pair_with(self, table: Sequence[Example] | None, options: TableOptions) -> None:
        """`table` has an example for each input of the run that sampled, up to any `limit`."""
        if table is None and self._log_table:
            table = self._log_table[: options.limit]
        self.table = table
        if options.limit is not None:
            self._keep_first(options.limit, table or ())
        self.examples = [_with_mark(example, options.thought_end) for example in self.examples]
        if table is None or not self.examples:
            return
        if any(row.form for row in table):
            raise ValueError("a row's constraint is for sampling, so it does nothing with samples")
        if self._is_from_elsewhere:
            self._line_up(table)
        if len(table) < (last := self.examples[-1].line):
            raise ValueError(f"the samples have line {last}, and there are {len(table)} references")
        rows = [table[each.line - 1] for each in self.examples]
        _check_same_inputs(self.examples, rows)
        if self._log_table:  # its ids are often only its rows' numbers, which any table has
            _check_same_texts(self.examples, rows)
        self.examples = list(map(_paired, self.examples, rows))

    @property
    def _is_from_elsewhere(self) -> bool:
        """Whether another tool drew them, so that their lines need not be those of our table."""
        return bool(self._log_table) or self.typical.method == plain_samples.METHOD

    def _keep_first(self, limit: int, table: Sequence[Example]) -> None:
        """Plain samples that have ids may stand in another order than their rows."""
        has_ids = table and all(each.id is not None for each in (*table, *self.examples))
        if has_ids and self.examples and self._is_from_elsewhere:
            ids = {str(row.id) for row in table}
            self.examples = [each for each in self.examples if str(each.id) in ids]
        else:
            self.examples = [each for each in self.examples if each.line <= limit]

    def _line_up(self, table: Sequence[Example]) -> None:
        """Another tool's samples go with the rows by id if both have ids, or else in order."""
        if len(table) != len(self.examples):
            counts = f"{len(self.examples)} lines of samples, and {len(table)} inputs"
            raise ValueError(f"there are {counts}; give each input one line with all its texts")
        if any(each.id is None for each in (*table, *self.examples)):
            return
        line_of = {str(each.id): each.line for each in self.examples}
        if len(line_of) < len(self.examples) or len({str(row.id) for row in table}) < len(table):
            raise ValueError("an id stands twice, so the samples do not pair up with the rows")
        for row in (row for row in table if str(row.id) not in line_of):
            raise ValueError(f"row {row.line} has the id {row.id}, and no samples have it")
        self._places = {row.line: self._places[line_of[str(row.id)]] for row in table}
        by_id = {str(each.id): each for each in self.examples}
        self.examples = [dataclasses.replace(by_id[str(row.id)], line=row.line) for row in table]

    @property
    def lacks_texts(self) -> bool:
        """Whether it has plain samples with no texts."""
        every = self._unpacked(range(len(self._packed)))
        return any(run.method == plain_samples.METHOD and not run.hypotheses for run in every)

    def any_text(self, pattern: str) -> bool:
        every = self._unpacked(range(len(self._packed)))
        return any(re.search(pattern, h.text) for run in every for h in run.hypotheses)

    @property
    def typical(self) -> Sample:
        """One that shows the run's method and constraint."""
        lines = (line for line in map(self.of, self.examples) if not _is_blank(line))
        return next(lines, self.of(self.examples[0]))[0]

    def outputs(self, skip: int, cut: str | None) -> Iterator[tuple[Example, Outputs | None]]:
        """A cut output counts as `cut` says, or else as the run that sampled it said."""
        for example in self.examples[skip:]:
            samples = self.of(example)
            yield example, None if _is_blank(samples) else outputs_of(samples, cut)


def strategy_of(sample: Sample) -> Strategy:
    """One of the kind that drew it, which says what its weights are good for."""
    name = "ancestral" if sample.method == plain_samples.METHOD else sample.method
    return METHODS.get(name, Trunks if name == SERVER_METHOD else Strategy)(1)


def _is_blank(samples: list[Sample]) -> bool:
    if samples[0].method == plain_samples.METHOD:
        return False  # one with no texts is for an input of which nothing is known
    return not any(sample.hypotheses or sample.constraint or sample.lost_mass for sample in samples)


def _check_same_inputs(sampled: list[Example], rows: list[Example]) -> None:
    pairs = list(zip(sampled, rows, strict=True))
    for saved, row in pairs:
        if None not in (saved.id, row.id) and str(saved.id) != str(row.id):
            raise ValueError(f"row {saved.line} has the id {row.id}, and its samples {saved.id}")
    if all(None not in (saved.id, row.id) for saved, row in pairs) or not any(
        e.text for e in sampled
    ):
        return
    if all(row.row and row.prompt is None for row in rows):
        raise ValueError("give input_field or template, so that the rows can be told from others")
    _check_same_texts(sampled, rows)


def _check_same_texts(sampled: list[Example], rows: list[Example]) -> None:
    if not any(row.text for row in rows):
        return
    place = first_mismatch([saved.text for saved in sampled], [row.text for row in rows])
    if place is not None:
        saved, row = sampled[place], rows[place]
        raise ValueError(
            f"row {row.line} asks {row.text[-60:]!r}, and its samples are for "
            f"{saved.text[-60:]!r}; give the inputs that were sampled, in their order"
        )


def _paired(sampled: Example, row: Example) -> Example:
    sampled = _with_mark(sampled, row.thought_end)
    return dataclasses.replace(
        row,
        id=sampled.id if row.id is None else row.id,
        question=row.question or sampled.question,
        text=row.text or sampled.text,
        in_thought=sampled.in_thought,
        thought_end=sampled.thought_end,
    )


def _with_mark(sampled: Example, thought_end: str | None) -> Example:
    """Under the same mark, the run that sampled knew best whether its prompt had closed it."""
    return sampled if thought_end == sampled.thought_end else sampled.with_thought_end(thought_end)


def _check_one_run(samples: list[Sample], method: str) -> None:
    line = samples[0].line
    if any(sample.method != method for sample in samples):
        raise ValueError(f"line {line} has samples of another method than {method}")
    # Two files that were joined may hold the same run twice, which would shrink the error bar.
    keys = [(sample.repeat, repr(sample.hypotheses)) for sample in samples if len(samples) > 1]
    if len(set(keys)) < len(keys):
        raise ValueError(f"line {line} has one run twice; repeats must be independent")


def outputs_of(samples: Sequence[Sample], cut: str | None) -> Outputs:
    """One line's saved runs, as an engine would give them."""
    drawn = [hypothesis for sample in samples for hypothesis in sample.hypotheses]
    if any(h.log_weight is None for h in drawn):
        raise ValueError(f"{samples[0].method} is a search, so its samples give no estimate")
    counts = np.array([len(sample.hypotheses) for sample in samples])
    valid = np.arange(max(counts.max(), 1)) < counts[:, None]
    table = functools.partial(table_of, valid)
    fields: dict = dict.fromkeys(Beams._fields)
    fields |= {
        "length": table([len(h.tokens) for h in drawn], 0),
        "log_prob": table([h.log_prob for h in drawn], -np.inf),
        "log_weight": table([h.log_weight for h in drawn], -np.inf),
        "finished": table([h.finished for h in drawn], False),
        "valid": valid,
        "report": _report_of(samples, drawn, valid),
    }
    log_lost = np.log(np.maximum(fields["report"]["lost_mass"], np.finfo(float).tiny))
    log_weights = np.column_stack([fields["log_weight"], log_lost])
    is_unusable = drawn and not samples[0].constraint and weights_are_uneven(log_weights)
    rules = (run.cut_rule for run in samples if not all(h.finished for h in run.hypotheses))
    outputs = Outputs(
        Beams(**fields),
        tokens=[tuple(h.tokens) for h in drawn],
        texts=[h.text for h in drawn],
        hides_tokens=np.array(["hidden_tokens" in sample.warnings for sample in samples]),
        error_bars=ErrorBars.ONLY_BOUNDS if is_unusable else strategy_of(samples[0]).error_bars,
        cut_rule=cut or next(rules, "text"),
    )
    is_greedy = samples[0].method == plain_samples.METHOD and drawn and drawn[0].log_prob == 0
    return outputs.as_certain() if is_greedy else outputs


def _report_of(
    samples: Sequence[Sample], drawn: list[Hypothesis], valid: np.ndarray
) -> dict[str, np.ndarray]:
    report = {"lost_mass": np.array([sample.lost_mass or 0.0 for sample in samples])}
    if constraint := samples[0].constraint:
        report["log_potential"] = table_of(valid, [h.log_potential or 0 for h in drawn], 0.0)
        unknown = np.inf if "potential" in constraint else 0.0
        report["log_ceiling"] = np.array([sample.log_ceiling or unknown for sample in samples])
    if samples[0].dropped_mass is not None:
        report["dropped_mass"] = np.array([sample.dropped_mass for sample in samples], float)
    if any(h.by_chance is not None for h in drawn):
        report["by_chance"] = table_of(valid, [h.by_chance or 0 for h in drawn], 0.0)
    if any(h.least_log_prob is not None for h in drawn):
        lows = [h.log_prob if h.least_log_prob is None else h.least_log_prob for h in drawn]
        report["least_log_prob"] = table_of(valid, lows, -np.inf)
    return report
