"""Examples from plain sources, or from a table's rows."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data import fields
from cpsbs_jax.data.example import Example, Source
from cpsbs_jax.data.fields import Fields
from cpsbs_jax.data.options import Table, TableOptions
from cpsbs_jax.data.prompts import introduced
from cpsbs_jax.data.tables import read_table
from cpsbs_jax.text.chat import as_messages
from cpsbs_jax.text.lines import check_segment

Sources = Sequence[Source] | Table
References = Sequence[str | Sequence[str]]


def examples_of(
    sources: Sources | None,
    references: References | None = None,
    options: TableOptions | None = None,
    chat: bool = False,
) -> list[Example] | None:
    """An example for each source, or for each entry of `references` if those stand alone."""
    options = options or TableOptions()
    if references is not None and options.references_field:
        raise ValueError("give references or references_field, not both")
    if sources is None:
        if references is None:
            return None
        return _with_references([Example(n + 1) for n in range(len(references))], references)
    examples = _of_table(sources, options, "row") if options.has_fields else _of_list(sources)
    if references is not None:
        examples = _with_references(examples, references)
    has_messages = [as_messages(each.question, f"line {each.line}") for each in examples]
    shots, chat = _shots(options), chat or any(has_messages)
    if options.system is None and not shots:
        return examples
    system = options.system and check_segment(options.system, "system")
    return [
        replace(each, prompt=introduced(each.question or "", system, shots, chat))
        for each in examples
    ]


def _of_list(sources: Any) -> list[Example]:
    if isinstance(sources, str):
        raise ValueError("expected a list of strings, not one string")
    if hasattr(sources, "columns") or any(isinstance(each, Mapping) for each in sources):
        raise ValueError("the inputs are a table, so input_field or template is needed")
    return [Example(line, source, source) for line, source in enumerate(sources, 1)]


def _of_table(table: Any, options: TableOptions, what: str) -> list[Example]:
    if isinstance(table, str | Mapping) or not isinstance(table, Iterable):
        raise ValueError(f"a table is a list of dicts or a DataFrame, not a {type(table).__name__}")
    if (options.input_field is None) == (options.template is None):
        raise ValueError("a table needs one of input_field and template")
    if options.template is not None:
        fields.parts(options.template)  # a mistake is refused for an empty table too
    is_frame = hasattr(table, "to_dict") and hasattr(table, "iloc")
    rows = table.to_dict("records") if is_frame else table  # type: ignore[attr-defined]
    return [_of_row(n, Fields(row, f"{what} {n}"), options) for n, row in enumerate(rows, 1)]


def _of_row(line: int, row: Fields, options: TableOptions) -> Example:
    template, answer_fields = options.template, options.references_field
    question = row.input(str(options.input_field)) if template is None else row.filled(template)
    references = None
    if answer_fields:
        references = [answer for name in listed(answer_fields) for answer in row.answers(name)]
    own_id = row.id(options.id_field) if options.id_field else None
    return Example(line, question, question, _checked(line, references), own_id, row.whole)


def _with_references(examples: list[Example], references: References) -> list[Example]:
    count = 1 if isinstance(references, str) else len(references)
    if isinstance(references, str) or count != len(examples):
        raise ValueError(
            f"there are {len(examples)} sources but {count} references; give one entry each"
        )
    pairs = zip(examples, references, strict=True)
    return [replace(each, references=_checked(each.line, listed(own))) for each, own in pairs]


def _checked(line: int, references: list[str] | None) -> list[str] | None:
    return references and [check_segment(each, f"reference {line}") for each in references]


def _shots(options: TableOptions) -> list[Example]:
    table = options.shots
    if table is None:
        return []
    if not options.references_field:
        raise ValueError("shots needs references_field, and input_field or template")
    if isinstance(table, str | os.PathLike):
        table = read_table(os.fspath(table), options.encoding)
    shots = _of_table(table, replace(options, id_field=None), "shots, row")
    for shot in (shot for shot in shots if not shot.golds):
        raise ValueError(f"shots, row {shot.line}, has no answer")
    return shots
