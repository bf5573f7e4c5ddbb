"""Records as flat rows, for a DataFrame or a table."""

import math
from collections.abc import Iterator

from cpsbs_jax.records.jsonl import fields_of
from cpsbs_jax.records.kinds import Answers, Figure, Sample
from cpsbs_jax.records.terms import chances_of

Row = dict[str, Figure]
# Too long for a cell.
_LEFT_OUT: tuple[str, ...] = (
    "samples",
    "values",
    "messages",
    "hypotheses",
    "pass_at",
    "majority_at",
    "correct",
)
_LEFT_OUT += ("term", "gained", "lost", "prompt_sha256")


def rows_of(record: object) -> Iterator[Row]:
    """One row, or for a Sample one for each hypothesis. A pair becomes NAME_low and NAME_high."""
    fields = fields_of(record)
    row: Row = {name: fields[name] for name in ("line", "id") if name in fields}
    if isinstance(record, Answers):
        row |= {"source": record.source, "majority": record.majority}
        row["majority_probability"] = record.answers[0]["probability"] if record.answers else None
        for name, chance in chances_of(record).items():
            row |= {name: chance["estimate"]} | _pair(name, chance["interval"])
    for name, value in fields.items():
        if name.startswith("interval") or name == "bounds":
            row |= _pair(name, value)
        elif name in ("kl", "total_variation"):
            row[name] = value["estimate"]
        elif name not in _LEFT_OUT:
            row[name] = value
    if isinstance(record, Sample) and record.hypotheses:
        for each in record.hypotheses:
            yield row | fields_of(each) | {"log_inclusion": each.log_inclusion}
    else:
        yield row


def _pair(name: str, pair: list | None) -> Row:
    """An end that is not known is infinite, which tells it from there being no interval."""
    low, high = pair or (None, None)
    if pair:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    return {f"{name}_low": low, f"{name}_high": high}
