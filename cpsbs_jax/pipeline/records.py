"""The results of the text-level calls, which are also the records that the command writes."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from cpsbs_jax.text.lines import display_name, read_lines

FORMAT = 1

WARNINGS = {
    "one_repeat": "one repeat gives no standard error and no interval; raise repeats",
    "no_spread": "all repeats agree, which is no proof that it is exact, so there is no interval",
    "uneven_weights": "a few weights dominate or are missing, so the error bar is likely too small",
    "target_missed": "the interval is not within target_error; see max_repeats",
    "blank_reference": "the reference is blank, so BLEU and chrF are 0",
    "decomposed_reference": "a reference has decomposed accents, which score lower; convert to NFC",
}


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    text: str
    tokens: list[int]  # generated ids, with the end token
    log_prob: float  # under the distribution that was sampled
    model_log_prob: float  # at temperature 1, untruncated
    log_weight: float | None  # the `ht` weight; None for a search
    finished: bool  # False if the length limit cut it
    score: float | None = None  # what a beam search with a corrected score ranks by


@dataclasses.dataclass(frozen=True)
class Sample:
    line: int
    repeat: int
    source: str
    method: str
    hypotheses: list[Hypothesis]  # most probable first
    dropped_mass: float | None = None  # under keep_mass: an estimate of the probability left out

    @property
    def best(self) -> str:
        """The text with the best score, or else the most probable."""
        ranked = sorted(self.hypotheses, key=lambda h: -(h.score or 0))
        return ranked[0].text if ranked else ""


@dataclasses.dataclass(frozen=True)
class Score:
    line: int
    tokens: list[int]
    log_prob: float | None  # −inf, written as null, if a truncation excludes the target
    model_log_prob: float | None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For a vector metric, each figure is a list, and `interval` a pair of lists."""

    line: int | None  # None for a corpus mean
    method: str
    estimator: str
    metric: str
    unbiased: bool
    estimate: Any = None
    std_error: Any = None
    interval: Any = None  # 95%
    values: list[Any] = dataclasses.field(default_factory=list)  # one for each repeat
    effective_sample_size: float | None = None
    dropped_mass: float | None = None
    unfinished: int = 0  # sequences that the length limit cut
    warnings: list[str] = dataclasses.field(default_factory=list)  # keys of WARNINGS


@dataclasses.dataclass(frozen=True)
class Decision:
    line: int
    text: str
    expected_utility: float | None
    top: list[dict[str, Any]]  # the best few, each with `text` and `expected_utility`
    unfinished: int = 0


@dataclasses.dataclass(frozen=True)
class Rescored:
    line: int
    text: str
    score: float | None
    top: list[dict[str, Any]]  # the best few, each with `text`, `score` and its `parts`


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON in which no character breaks a line or steers a terminal; ±inf becomes null."""

    def strict(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            item = vars(item)
        if isinstance(item, dict):
            return {name: strict(part) for name, part in item.items()}
        if isinstance(item, list | tuple):
            return list(map(strict, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    text = json.dumps(strict(value), ensure_ascii=False, indent=indent)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text)


def to_line(record: Any) -> str:
    return to_json({"format": FORMAT} | vars(record)) + "\n"


def from_line(line: str | bytes, kind: type) -> Any:
    """The record of this `kind`. Fields that a user's script has added are ignored."""

    def build(kind: type, fields: dict[str, Any]) -> Any:
        return kind(
            **{f.name: fields[f.name] for f in dataclasses.fields(kind) if f.name in fields}
        )

    fields = json.loads(line)
    if fields["format"] != FORMAT:
        raise ValueError(f"its format is {fields['format']!r}, and this version reads {FORMAT}")
    if kind is Sample:
        fields["hypotheses"] = [build(Hypothesis, each) for each in fields["hypotheses"]]
    return build(kind, fields)


def read_samples(path: str, encoding: str = "utf-8") -> list[Sample]:
    """The records of a file that `cpsbs sample` wrote."""
    samples = []
    for number, line in enumerate(read_lines(str(path), encoding), 1):
        try:
            if line.strip():
                samples.append(_checked(from_line(line, Sample)))
        except (ValueError, KeyError, TypeError) as error:
            where = f"{display_name(str(path))}, line {number},"
            raise ValueError(f"{where} is no record of `cpsbs sample`: {error}") from None
    return samples


def _checked(sample: Sample) -> Sample:
    texts = [("source", sample.source), *(("text", h.text) for h in sample.hypotheses)]
    numbers = [("line", sample.line), *(("log_prob", h.log_prob) for h in sample.hypotheses)]
    numbers += [("log_weight", h.log_weight) for h in sample.hypotheses if h.log_weight is not None]
    for name, text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{name} is {text!r}, not a string")
    for name, number in numbers:
        if not isinstance(number, int | float) or not math.isfinite(number):
            raise ValueError(f"{name} is {number!r}, not a finite number")
    if sample.line < 1 or sample.line % 1:
        raise ValueError(f"line is {sample.line}, not a whole number from 1")
    return dataclasses.replace(sample, line=int(sample.line))


class Notices:
    """Counts what deserves a warning over a whole run, so that each kind is said once."""

    def __init__(self, records: Iterable[Any] = ()):
        self._unfinished = 0
        self._lines: dict[str, dict[int, None]] = {}
        self._last_run: Any = None
        self._dropped_mass = 0.0
        for record in records:
            self.add(record)

    def add(self, record: Any) -> None:
        run = record.line, getattr(record, "method", None), getattr(record, "repeat", None)
        if run != self._last_run:  # a run's estimators and metrics all count the same sequences
            cut = sum(not h.finished for h in getattr(record, "hypotheses", ()))
            self._unfinished += getattr(record, "unfinished", cut)
        self._last_run = run
        self._dropped_mass = max(self._dropped_mass, getattr(record, "dropped_mass", None) or 0)
        for code in getattr(record, "warnings", ()):
            name = f"{record.method}: {WARNINGS[code]}"
            self._lines.setdefault(name, {})[record.line] = None

    def messages(self) -> list[str]:
        messages = []
        if self._unfinished:
            messages.append(f"{self._unfinished} sequences were cut at the limit of max_new_tokens")
        if self._dropped_mass:
            share = f"up to {self._dropped_mass:.2%} of an input's probability"
            messages.append(f"keep_mass dropped {share}, so the weights are biased")
        for message, lines in self._lines.items():
            more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
            messages.append(f"{message} (line {next(iter(lines))}{more})")
        return messages
