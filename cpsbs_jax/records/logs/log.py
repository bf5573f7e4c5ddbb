"""What we take from another tool's log."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cpsbs_jax.data.example import Example, Id
from cpsbs_jax.data.examples import cluster_of
from cpsbs_jax.data.fields import Fields
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.records.kinds import Estimate, Sample


class Row(NamedTuple):
    """One input of a log."""

    id: Id
    source: str
    references: list[str]
    fields: Mapping[str, object]  # lm-eval's document, or Inspect's metadata
    identity: str  # equal where two logs of one tool have the same row
    group: str | None = None
    prompt_sha256: str | None = None  # where `source` is not all that the model was asked

    def record(self, line: int, metric: str, figures: Estimate) -> Estimate:
        return dataclasses.replace(
            figures,
            line=line,
            metric=metric,
            id=self.id,
            source=self.source or None,
            references=self.references,
            group=self.group,
            prompt_sha256=self.prompt_sha256,
        )


class Log(abc.ABC):
    tool: str
    task: str | None  # None if the file's name does not say
    model: str | None
    path: Path
    files: list[Path]  # that were read
    rows: Sequence[Row]  # line n is rows[n − 1]
    warnings: list[str]  # about what `estimates` has left out

    @property
    def notes(self) -> dict[str, dict[str, str | None]]:
        """What was run, in the form of the notes beside our own files."""
        return {"settings": {"model": self.model, "task": self.task, "tool": self.tool}}

    def records(self, cluster_field: str | None = None) -> list[Estimate]:
        """The `estimates`. Rows that agree in their `cluster_field` are one observation."""
        if cluster_field is None:
            return list(self.estimates())
        options = TableOptions(cluster_field=cluster_field)
        rows = (Fields(row.fields, f"{self.path}, id {row.id},") for row in self.rows)
        clusters = [cluster_of(row, options) for row in rows]
        records = ((record, clusters[(record.line or 0) - 1]) for record in self.estimates())
        return [dataclasses.replace(record, cluster=cluster) for record, cluster in records]

    def table(self) -> list[Example]:
        """The rows with their gold answers, to grade the `samples` by."""
        has_golds = any(row.references for row in self.rows)
        return [
            Example(
                line,
                prompt=row.source,
                references=row.references if has_golds else None,
                id=row.id,
                row=row.fields,
                text=row.source,
                group=row.group,
            )
            for line, row in enumerate(self.rows, 1)
        ]

    @abc.abstractmethod
    def estimates(self) -> Iterator[Estimate]:
        """The tool's own scores: for each metric, a record for each row."""

    @abc.abstractmethod
    def samples(self) -> Iterator[Sample]:
        """The model's texts, to grade again."""
