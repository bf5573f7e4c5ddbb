"""What the text-level calls return: a list of records that also shows itself as a table."""

import html
import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from cpsbs_jax.records.flat import Row, rows_of

if TYPE_CHECKING:
    import pandas

Record = TypeVar("Record")

_ROWS_SHOWN, _CHARACTERS_SHOWN = 30, 160
_NOT_SHOWN = ("tokens", "top", "variance", "biased", "effective_sample_size", "unfinished")


class Results(list[Record]):
    """A list of records. Its `notes` say what was run, as those beside a command's output do."""

    notes: Mapping[str, Any] = MappingProxyType({})

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each record, or for samples a row for each hypothesis. It needs pandas."""
        import pandas

        return pandas.DataFrame([row for record in self for row in rows_of(record)])

    def _repr_html_(self) -> str:
        every = itertools.chain.from_iterable(map(rows_of, self))
        rows: list[Row] = list(itertools.islice(every, _ROWS_SHOWN + 1))
        names = dict.fromkeys(
            n for row in rows for n, value in row.items() if value not in (None, [])
        )
        shown = [name for name in names if name not in _NOT_SHOWN]
        head = "".join(f"<th>{html.escape(name)}</th>" for name in shown)
        body = "".join(
            "<tr>" + "".join(f"<td>{_cell(name, row.get(name))}</td>" for name in shown) + "</tr>"
            for row in rows[:_ROWS_SHOWN]
        )
        more = f"<p>The first {_ROWS_SHOWN} rows; see to_pandas().</p>" * (len(rows) > _ROWS_SHOWN)
        # The classes keep a notebook from reading a user's $ signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{head}</tr>{body}</table>{more}'


def _cell(name: str, value: Any) -> str:
    if name == "answers" and value:
        value = [f"{each['answer']} ({each['probability']:.2f})" for each in value[:3]]
    items = value if isinstance(value, list) else [] if value is None else [value]
    text = ", ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
    return html.escape(text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN))
