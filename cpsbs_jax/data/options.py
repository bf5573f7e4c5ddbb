"""The options that make examples from a table."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from cpsbs_jax.common.checked import Checked, option


class DataFrame(Protocol):
    def to_dict(self, orient: Any) -> Any: ...


Table = Iterable[Mapping[str, Any]] | DataFrame


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileOptions(Checked):
    encoding: str = option("utf-8", str, "The encoding of the text files.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(FileOptions):
    """What makes an input from a table's row, and what is put before every input."""

    input_field: str | None = option(None, str, "The input is a table, and this field its text.")
    template: str | None = option(None, str, "Or text with {field} for each field to put in.")
    references_field: str | Sequence[str] | None = option(
        None, list, "The fields with gold answers: each a text, a number or a list."
    )
    id_field: str | None = option(None, str, "The field that records carry as id.")
    system: str | None = option(None, str, "A system message.")
    shots: str | os.PathLike[str] | Table | None = option(
        None, str, "A table of examples to put first, with the same fields."
    )

    @property
    def has_fields(self) -> bool:
        names = "input_field", "template", "references_field", "id_field"
        return any(getattr(self, name) is not None for name in names)
