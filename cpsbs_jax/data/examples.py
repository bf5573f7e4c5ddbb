"""Examples from plain sources, or from a table's rows."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.choices import Choices, Key, gold_labels
from cpsbs_jax.data.example import Example, Form, Source, cluster_name
from cpsbs_jax.data.fields import Fields
from cpsbs_jax.data.options import Table, TableOptions
from cpsbs_jax.data.prompts import introduced
from cpsbs_jax.data.tables import read_table
from cpsbs_jax.text.chat import Message, as_messages, question_place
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
        examples = [Example(n + 1) for n in range(len(references))]
    elif options.has_fields:
        examples = _of_table(sources, options, "row")
    else:
        examples = _of_list(sources)
    examples = [example.with_thought_end(options.thought_end) for example in examples]
    if references is not None:
        examples = _with_references(examples, references)
    if sources is None:
        return examples[: options.limit]
    # The whole table shows how its gold answers are written.
    examples = _with_gold_labels(examples, options, "row")[: options.limit]
    has_messages = [as_messages(each.question, f"line {each.line}") for each in examples]
    shots, chat = _shots(options), chat or any(has_messages)
    if options.system is None and not shots:
        return examples
    system = options.system and check_segment(options.system, "system")

    def with_prompt(example: Example) -> Example:
        # A shot that asks the same question would give the answer away.
        others = [shot for shot in shots if shot.question != example.question]
        return replace(example, prompt=introduced(example.question or "", system, others, chat))

    return list(map(with_prompt, examples))


def _of_list(sources: Sources) -> list[Example]:
    if isinstance(sources, str):
        raise ValueError("expected a list of strings, not one string")
    is_frame = hasattr(sources, "columns") or not isinstance(sources, Iterable)
    if is_frame or any(isinstance(each, Mapping) for each in cast(Iterable[object], sources)):
        raise ValueError("the inputs are a table, so input_field or template is needed")
    return [
        Example(line, source, source, text=source if isinstance(source, str) else "")
        for line, source in enumerate(cast(Sequence[Source], sources), 1)
    ]


def _of_table(table: object, options: TableOptions, what: str) -> list[Example]:
    if isinstance(table, str | Mapping) or not isinstance(table, Iterable):
        raise ValueError(f"a table is a list of dicts or a DataFrame, not a {type(table).__name__}")
    if options.input_field is not None and options.template is not None:
        raise ValueError("a table needs one of input_field and template")
    is_frame = hasattr(table, "to_dict") and hasattr(table, "iloc")
    rows = table.to_dict("records") if is_frame else table  # type: ignore[attr-defined]
    named = (_named(row, options, f"{what} {n}") for n, row in enumerate(rows, 1))
    return [_of_row(n, row, options) for n, row in enumerate(named, 1)]


def _named(row: object, options: TableOptions, where: str) -> Fields:
    """Under `columns`, a row may be a plain list of cells."""
    names = options.column_names
    if names and isinstance(row, Mapping) and list(row) == list(range(len(row))):
        row = list(row.values())  # as pandas reads a file with no header
    if names and isinstance(row, list | tuple):
        if len(row) != len(names):
            raise ValueError(f"{where} has {len(row)} cells, and columns names {len(names)}")
        row = dict(zip(names, row, strict=True))
    if names and isinstance(row, Mapping) and list(row) != names:
        raise ValueError(f"columns is for a table with no header, and {where} names its fields")
    return Fields(row, where)


def _of_row(line: int, row: Fields, options: TableOptions) -> Example:
    names = listed(options.references_field or ())
    references = [answer for name in names for answer in row.items(name)] if names else None
    example = Example(line, references=_checked(line, references), row=row.whole)
    # Beside saved samples a table needs no question.
    has_question = options.input_field is not None or options.template is not None
    is_blank = row.is_blank() or (
        options.template and options.input_fields and row.is_blank(options.input_fields)
    )
    if options.id_field and not row.is_blank():
        example = replace(example, id=row.id(options.id_field))
    if is_blank or (options.input_field and row.input(options.input_field) == ""):
        return replace(example, prompt="", question="") if has_question else example
    choices = _choices(row, options)
    question: str | list[Message] | None = None
    if options.template is not None:
        lists_them = choices and "{choices}" in options.template
        question = row.filled(
            options.template, {"choices": choices.listing} if choices and lists_them else {}
        )
    elif options.input_field is not None:
        question = row.input(options.input_field)
    return replace(
        example,
        prompt=question,
        question=question,
        text=_shown(question),
        choices=choices,
        form=_form(row, options),
        group=options.group_field and ", ".join(row.items(options.group_field)),
        cluster=cluster_of(row, options),
    )


def cluster_of(row: Fields, options: TableOptions) -> str | None:
    """A row with a blank cell is in no cluster. A passage is too long for every record to hold."""
    if not options.cluster_field or row.is_blank([options.cluster_field]):
        return None
    return cluster_name(", ".join(row.items(options.cluster_field)))


def _shown(question: str | list[Message] | None) -> str:
    if isinstance(question, list):
        return question[question_place(question)].get("content", "")
    return question or ""


def _choices(row: Fields, options: TableOptions) -> Choices | None:
    if not options.choices_field:
        return None
    names = listed(options.choices_field)
    if len(names) == 1:
        texts = row.items(names[0])
    else:  # each field is one option, even if it looks like a list
        texts = ["" if row.is_blank([name]) else row.text(name) for name in names]
    choices = Choices.of(
        [check_segment(text, row.where).strip() for text in texts], options.letters
    )
    if sum(map(bool, choices.texts)) < 2:
        raise ValueError(f'{row.where} has fewer than two options; write a list as ["a", "b"]')
    return choices


def _form(row: Fields, options: TableOptions) -> Form | None:
    name = options.regex_field or options.json_schema_field
    if name is None:
        return None
    if row.is_blank([name]):
        raise ValueError(f"{row.where} has nothing in {name!r}, and every row needs its constraint")
    if options.regex_field:
        return Form("regex", row.text(name))
    schema = row.value(name)
    return Form("json_schema", str(schema) if isinstance(schema, str) else json.dumps(schema))


def _with_gold_labels(examples: list[Example], options: TableOptions, what: str) -> list[Example]:
    """Each gold answer becomes the label of the option that it names, and of any equal to it."""
    keys = [
        Key(f"{what} {e.line}", e.choices, gold) for e in examples if e.choices for gold in e.golds
    ]
    labels = iter(gold_labels(keys, options.gold_as))

    def labelled(example: Example) -> Example:
        if not (example.choices and example.golds):
            return example
        named = [example.choices.spellings(next(labels)) for _ in example.golds]
        return replace(example, references=[label for equal in named for label in equal])

    return list(map(labelled, examples))


def _with_references(examples: list[Example], references: References) -> list[Example]:
    count = 1 if isinstance(references, str) else len(references)
    if isinstance(references, str) or count != len(examples):
        raise ValueError(
            f"there are {len(examples)} sources but {count} references; give one entry each"
        )
    pairs = zip(examples, references, strict=True)
    return [replace(each, references=_checked(each.line, listed(golds))) for each, golds in pairs]


def _checked(line: int, references: list[str] | None) -> list[str] | None:
    return references and [check_segment(each, f"reference {line}") for each in references]


def _shots(options: TableOptions) -> list[Example]:
    table = options.shots
    if table is None:
        return []
    if not options.references_field:
        raise ValueError("shots needs references_field, and input_field or template")
    options = replace(
        options, id_field=None, group_field=None, regex_field=None, json_schema_field=None
    )
    if isinstance(table, str | os.PathLike):
        table = read_table(
            os.fspath(table), options.encoding, options.named_fields, options.column_names
        )
    shots = _with_gold_labels(_of_table(table, options, "shots, row"), options, "shots, row")
    shots = [shot for shot in shots if shot.question]
    for shot in (shot for shot in shots if not shot.golds):
        raise ValueError(f"shots, row {shot.line}, has no answer")
    return shots
