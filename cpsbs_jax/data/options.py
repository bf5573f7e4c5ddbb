"""The options that make examples from a table."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from cpsbs_jax.common.checked import Checked, listed, option
from cpsbs_jax.data.choices import READINGS
from cpsbs_jax.data.fields import parts

_MOST_MARK_CHARACTERS = 64


class DataFrame(Protocol):
    def to_dict(self, orient: Any) -> Any: ...


Table = Iterable[Mapping[str, Any]] | DataFrame


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileOptions(Checked):
    title = "The input"
    encoding: str = option("utf-8", str, "The encoding of the text files.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(FileOptions):
    """What makes an input from a table's row, and what is put before every input."""

    limit: int | None = option(None, int, "Use only the first so many inputs.", 1)
    columns: str | Sequence[str] | None = option(
        None, list, "The names of the columns of a CSV or TSV that has no header."
    )
    input_field: str | None = option(None, str, "The input is a table, and this field its text.")
    template: str | None = option(None, str, "Or text with {field} for each field to put in.")
    references_field: str | Sequence[str] | None = option(
        None, list, "The fields with gold answers: each a text, a number or a list."
    )
    id_field: str | None = option(None, str, "The field that records carry as id.")
    choices_field: str | Sequence[str] | None = option(
        None, list, "Each row's own options: one field with a list, or several fields."
    )
    letters: bool = option(False, bool, "The model answers with an option's letter.")
    gold_as: str | None = option(
        None,
        str,
        "How gold answers name an option: text, letter, index (from 0) or number (from 1).",
    )
    regex_field: str | None = option(None, str, "The field with each row's own --regex.")
    json_schema_field: str | None = option(None, str, "The field with each row's own schema.")
    group_field: str | None = option(None, str, "Also give corpus means for each of its values.")
    cluster_field: str | None = option(
        None, str, "Rows with the same value here, such as a passage, count as one observation."
    )
    system: str | None = option(None, str, "A system message.")
    thought_end: str | None = option(
        None, str, "Only what follows this mark is the answer. </think> and its like need no flag."
    )
    shots: str | os.PathLike[str] | Table | None = option(
        None, str, "A table of examples to put first, with the same fields."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thought_end is not None and not 0 < len(self.thought_end) <= _MOST_MARK_CHARACTERS:
            raise ValueError(f"thought_end must have 1 to {_MOST_MARK_CHARACTERS} characters")
        if self.columns and not self.has_fields:
            raise ValueError("columns goes with input_field, template or another field")
        if len(set(self.column_names) - {""}) < len(self.column_names):
            raise ValueError("columns must give each column a name of its own")
        if (self.letters or self.gold_as) and not self.choices_field:
            raise ValueError("letters and gold_as go with choices_field")
        if self.gold_as not in (None, *READINGS):
            raise ValueError(f"gold_as must be one of {', '.join(READINGS)}; got {self.gold_as!r}")
        if sum(map(bool, (self.choices_field, self.regex_field, self.json_schema_field))) > 1:
            raise ValueError("give only one of choices_field, regex_field and json_schema_field")

    @property
    def column_names(self) -> list[str]:
        return [name.strip() for name in listed(self.columns or ())]

    @property
    def input_fields(self) -> list[str]:
        """Those that make the question. With options, {choices} lists them and is no field."""
        if self.template is None:
            return [] if self.input_field is None else [self.input_field]
        named = [field for _, field in parts(self.template) if field is not None]
        return [field for field in named if field != "choices" or not self.choices_field]

    @property
    def named_fields(self) -> list[str]:
        others = (getattr(self, name) for name in self.options() if name.endswith("_field"))
        return [
            *self.input_fields,
            *(field for names in others if names for field in listed(names)),
        ]

    @property
    def has_fields(self) -> bool:
        return bool(self.named_fields)
