"""A job's inputs, from plain sources or from a table's rows, with any examples put first."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from cpsbs_jax.backends.model import Source, as_ids
from cpsbs_jax.options import TableOptions
from cpsbs_jax.records.kinds import Id
from cpsbs_jax.tasks.inputs import References, references_by_line
from cpsbs_jax.tasks.job import Job
from cpsbs_jax.text import fields
from cpsbs_jax.text.chat import Message, as_messages
from cpsbs_jax.text.fields import Fields
from cpsbs_jax.text.lines import check_segment
from cpsbs_jax.text.tables import read_table

Record = TypeVar("Record")


class Data(NamedTuple):
    sources: Sequence[Source]  # as the model reads them
    questions: Sequence[Source]  # with no system message and no examples
    references: References | None
    ids: list[Id] | None
    chat: bool  # whether they go through the chat template

    @classmethod
    def of(
        cls,
        given: Any,
        references: References | None,
        options: TableOptions,
        chat: bool,
        encoding: str = "utf-8",
    ) -> "Data":
        """`given` is the sources, or with any field option a table's rows."""
        questions, ids = given, None
        if options.has_fields:
            if references is not None and options.references_field:
                raise ValueError("give references or references_field, not both")
            rows = _rows(given, "row")
            questions = _questions(rows, options)
            references = _answers(rows, options) if options.references_field else references
            ids = [row.id(options.id_field) for row in rows] if options.id_field else None
        elif isinstance(given, str):
            raise ValueError("expected a list of strings, not one string")
        elif hasattr(given, "columns") or any(isinstance(each, Mapping) for each in given):
            raise ValueError("the inputs are a table, so input_field or template is needed")
        elif hasattr(given, "iloc"):
            questions = list(given)  # a column, whose own index need not count from 0
        chat = chat or any(as_messages(q, f"line {n}") for n, q in enumerate(questions, 1))
        shots = _shots(options, encoding)
        if options.system is None and not shots:
            return cls(questions, questions, references, ids, chat)
        system = options.system and check_segment(options.system, "system")
        sources = [_introduced(question, system, shots, chat) for question in questions]
        return cls(sources, questions, references, ids, chat)

    def targets(self) -> list[str]:
        """Each input's first reference."""
        return [
            own[0] if own else "" for own in references_by_line(self.references, len(self.sources))
        ]

    def id_by_line(self) -> dict[int, Id]:
        return dict(enumerate(self.ids or (), 1))


class WithIds:
    """A job whose records carry their input's id."""

    def __init__(self, job: Job[Any], ids: Mapping[int, Id | None]):
        self._job, self._ids = job, ids
        self.records_per_input, self.warnings = job.records_per_input, job.warnings

    def __call__(self, skip: int = 0) -> Iterator[Iterable[Any]]:
        for records in self._job(skip):
            yield [dataclasses.replace(r, id=self._ids.get(r.line)) for r in records]


def with_ids(job: Job[Record], ids: Mapping[int, Id | None]) -> Job[Record]:
    return WithIds(job, ids) if any(each is not None for each in ids.values()) else job


def _rows(table: Any, what: str) -> list[Fields]:
    if isinstance(table, str | Mapping) or not isinstance(table, Iterable):
        raise ValueError(f"a table is a list of dicts or a DataFrame, not a {type(table).__name__}")
    rows = (
        table.to_dict("records") if hasattr(table, "to_dict") and hasattr(table, "iloc") else table
    )
    return [Fields(row, f"{what} {number}") for number, row in enumerate(rows, 1)]


def _questions(rows: list[Fields], options: TableOptions) -> list[str | list[Message]]:
    if (options.input_field is None) == (options.template is None):
        raise ValueError("a table needs one of input_field and template")
    if options.template is None:
        return [row.input(str(options.input_field)) for row in rows]
    fields.parts(options.template)  # a mistake is refused for an empty table too
    return [row.filled(options.template) for row in rows]


def _answers(rows: list[Fields], options: TableOptions) -> list[list[str]]:
    names = options.references_field or ()
    names = [names] if isinstance(names, str) else names
    return [[answer for name in names for answer in row.answers(name)] for row in rows]


def _shots(options: TableOptions, encoding: str) -> list[tuple[str | list[Message], str]]:
    """Each example's input, and its first gold answer."""
    if options.shots is None:
        return []
    if not options.references_field:
        raise ValueError("shots needs references_field, and input_field or template")
    table = options.shots
    if isinstance(table, str | os.PathLike):
        table = read_table(os.fspath(table), encoding)
    rows = _rows(table, "shots, row")
    answers = references_by_line(_answers(rows, options), len(rows))
    if [] in answers:
        raise ValueError(f"shots, row {answers.index([]) + 1}, has no answer")
    return [(q, own[0]) for q, own in zip(_questions(rows, options), answers, strict=True)]


def _introduced(
    question: Any, system: str | None, shots: list[tuple[str | list[Message], str]], chat: bool
) -> Source:
    """The question after the system message and the examples. A blank one stays blank."""
    if as_ids(question) is not None or not isinstance(question, str | list | tuple):
        raise ValueError("system and shots go with text or chat messages, not with ids or audio")
    if isinstance(question, str) and not question.strip():
        return question
    if not chat:
        solved = [f"{q}{' ' * (not str(q)[-1:].isspace())}{answer}" for q, answer in shots]
        return "\n\n".join([*filter(None, [system]), *solved, str(question)])

    def turns(asked: Any) -> list[Message]:
        return as_messages(asked) or [{"role": "user", "content": asked}]

    own = turns(question)
    opening = [message for message in own[:1] if message["role"] == "system"]
    if opening and system is not None:
        raise ValueError("an input has a system message of its own, and system gives another")
    messages = [*opening] if system is None else [{"role": "system", "content": system}]
    for asked, answer in shots:
        messages += [message for message in turns(asked) if message["role"] != "system"]
        messages.append({"role": "assistant", "content": answer})
    return messages + own[len(opening) :]
