"""Stored runs to be compared, and the checks that they are on the same inputs and graded alike."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.pairing import first_mismatch
from cpsbs_jax.records import words
from cpsbs_jax.records.by_input import notes_part
from cpsbs_jax.records.jsonl import Stored, each_record, notes_of, refuse_unfinished
from cpsbs_jax.records.kinds import Answers, Decision, Estimate
from cpsbs_jax.records.logs.reading import check_same_rows, read_log
from cpsbs_jax.records.run_in_words import settings_in_force

Graded: TypeAlias = Estimate | Answers | Decision

_NOT_GRADED = ("entropy", "length", "kl", "probability")  # no grader reads a text for these
_BY_OVERLAP = ("bleu", "chrf", "wer", "pooled_wer")  # these have no normal form
_DIGEST_SHOWN = 8


class Run:
    """One of the runs. An input is "line N", or "id X" if `by_id`."""

    def __init__(self, name: str, stored: Stored[Graded], encoding: str, cluster_field: str | None):
        self.log = read_log(stored, encoding)
        stored = self.log.records(cluster_field) if self.log else stored
        refuse_unfinished(stored)
        self.name, self.notes = name, self.log.notes if self.log else notes_of(stored)
        self.records: list[Graded] = list(each_record(stored, encoding))
        if not self.records or not all(isinstance(r, Graded) and r.line for r in self.records):
            raise ValueError(f"{name} must hold the records of `estimate`, `answers` or `mbr`")
        self.by_id = all(record.id is not None for record in self.records)

    def input_of(self, record: Graded) -> str:
        return f"id {record.id}" if self.by_id else f"line {record.line}"

    def inputs(self) -> dict[str, Graded]:
        """The first record of each."""
        first: dict[str, Graded] = {}
        for record in self.records:
            other = first.setdefault(self.input_of(record), record)
            if other.line != record.line:
                lines = f"lines {other.line} and {record.line}"
                raise ValueError(f"{self.name} has id {record.id} on {lines}")
        return first

    def setting(self, name: str) -> object:
        return notes_part(self.notes, "settings").get(name)

    @property
    def judged_by(self) -> object:
        """The metric behind `correct`."""
        named = (r.metric for r in self.records if isinstance(r, Answers) and r.metric)
        return next(named, self.setting("metric") if self.setting("command") == "answers" else None)

    @property
    def is_by_letter(self) -> bool:
        return bool(notes_part(self.notes, "table").get("letters") or self.setting("letters"))


def paired_inputs(a: Run, b: Run) -> list[tuple[Graded, Graded]]:
    """The first record of each input, on both sides."""
    if a.log and b.log:
        check_same_rows(a.log, b.log, (a.name, b.name))
    ours, theirs = a.inputs(), b.inputs()
    # The same option is a letter in one run and a text in another. Logs were checked above.
    has_same_golds = a.is_by_letter == b.is_by_letter and not (a.log and b.log)
    for name in ours | theirs:
        if name not in ours or name not in theirs:
            has, lacks = (a, b) if name in ours else (b, a)
            raise unpaired(a, b, f"{has.name} has {name}, and {lacks.name} lacks it")
        golds = set(ours[name].references), set(theirs[name].references)
        if has_same_golds and all(golds) and golds[0] != golds[1]:
            raise unpaired(a, b, f"their gold answers differ at {name}")
    pairs = [(ours[name], theirs[name]) for name in ours]
    # A log's ids are often only its rows' numbers, which another table has too.
    if not a.by_id or (a.log is None) != (b.log is None):
        _check_same_inputs(a, b, pairs)
    return pairs


def unpaired(a: Run, b: Run, cause: str) -> ValueError:
    return ValueError(f"{a.name} and {b.name} do not pair up: {cause}")


def _check_same_inputs(a: Run, b: Run, pairs: list[tuple[Graded, Graded]]) -> None:
    """Lines that have no ids must be the same rows, or ask the same questions."""

    def both(value: object, other: object) -> bool:
        return value is not None and value == other

    same_rows = both(a.notes.get("rows_sha256"), b.notes.get("rows_sha256"))
    same_golds = a.setting("references_sha256") == b.setting("references_sha256")
    sources = [[record.source or "" for record in side] for side in zip(*pairs, strict=True)]
    advice = "give both runs an --id_field, if they are the same"
    if all(map(any, sources)):
        if not same_rows and (place := first_mismatch(*sources)) is not None:
            raise unpaired(a, b, f"their inputs differ at line {pairs[place][0].line}; {advice}")
    elif "format" in a.notes and "format" in b.notes:  # a file's notes have digests
        has_golds = a.setting("references_sha256") not in (None, storage.digest(None))
        same_inputs = both(a.setting("input_sha256"), b.setting("input_sha256"))
        if not (same_golds and (has_golds or same_inputs or same_rows)):
            raise unpaired(a, b, f"their inputs or references differ; {advice}")


def check_same_graders(a: Run, b: Run, metrics: Collection[str]) -> None:
    """Refuses runs in which one output could get two grades under the `metrics` that they share."""
    if None not in (a.judged_by, b.judged_by) and a.judged_by != b.judged_by:
        raise ValueError(f"{a.name} is judged by {a.judged_by}, and {b.name} by {b.judged_by}")
    if any(run.setting("command") not in ("estimate", "answers") for run in (a, b)):
        return  # records that come without their notes do not say
    graded = [metric for metric in metrics if metric not in _NOT_GRADED]
    ours, theirs = _graders(a, graded), _graders(b, graded)
    differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    if differing:
        first, second = (", ".join(each[name] for name in differing) for each in (ours, theirs))
        raise ValueError(
            f"{a.name} is graded with {first}, and {b.name} with {second}; grade both alike"
        )


def _graders(run: Run, metrics: Collection[str]) -> dict[str, str]:
    """Each setting that decides a grade, in words."""
    if not metrics:
        return {}
    settings = settings_in_force(run.notes)
    names = ["extract"]
    if "normalize" in settings and any(metric not in _BY_OVERLAP for metric in metrics):
        names += ["normalize", "same_answer"]
    names += ["tokenize"] if "bleu" in metrics and "tokenize" in settings else []
    graders = {name: _in_words(name, settings.get(name), settings) for name in names}
    graders["cut"] = "--cut=wrong" if settings.get("cut") == "wrong" else "no --cut=wrong"
    users = [name for name in listed(settings.get("metric")) if not words.is_ours(name)]
    is_compared = run.judged_by in users or any(metric in users for metric in metrics)
    if is_compared and "metric_sha256" in settings:
        graders["metric"] = _in_words("metric", ",".join(sorted(users)), settings)
    return graders


def _in_words(name: str, value: object, settings: Mapping[str, object]) -> str:
    digest = str(settings.get(f"{name}_sha256", ""))[:_DIGEST_SHOWN]
    code = f" (whose code has the digest {digest})" if digest else ""
    return f"no --{name}" if value is None else f"--{name}={value}{code}"
