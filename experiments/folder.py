"""A run's folder: run.json, records.jsonl, summary.csv and figure.png."""

import csv
import io
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from cpsbs_jax.common import storage
from cpsbs_jax.records import migrations
from cpsbs_jax.records.jsonl import to_json
from cpsbs_jax.records.notes import Notes, versions
from cpsbs_jax.records.resuming import place_for_old, require_same_work

FORMAT = 1
# They say where to look for data. What was found is in the notes' `data`, and in its digest.
DATA_FLAGS = "test_set", "language_pair"
Row = dict[str, Any]


class Folder:
    def __init__(self, path: str):
        self.path = Path(path).expanduser()

    @property
    def settings(self) -> dict[str, Any]:
        return storage.read_notes(self.path / "run.json", FORMAT)["settings"]

    def begin(
        self, notes: Notes, data: Row | None, unused: Collection[str], cells: int
    ) -> list[Row]:
        """The records so far, of so many `cells`. Refuses another run's folder, or other files."""
        settings = {name: value for name, value in notes.settings.items() if name not in DATA_FLAGS}
        records = self.path / "records.jsonl"
        if (self.path / "run.json").exists():
            stored = storage.read_notes(self.path / "run.json", FORMAT)
            require_same_work(stored, notes, self.path, free=[*DATA_FLAGS, *unused])
            records.touch()
            done = len(list(storage.whole_lines(records)))
            if done < cells and migrations.is_measured_again(stored):
                if done:
                    records.rename(place_for_old(records))
                self._write_notes(settings, data)
        elif any(self.path.glob("[!.]*")):
            raise ValueError(f"{self.path} holds other files; give a new folder")
        else:
            self.path.mkdir(parents=True, exist_ok=True)
            self._write_notes(settings, data)
        records.touch()
        lines = list(storage.whole_lines(records))
        os.truncate(records, sum(map(len, lines)))
        return [json.loads(line) for line in lines]

    def _write_notes(self, settings: dict[str, Any], data: Row | None) -> None:
        notes = {
            "format": FORMAT,
            "edition": migrations.EDITION,
            "settings": settings,
            "data": data,
        }
        notes |= {"versions": versions(), "device": jax.devices()[0].device_kind}
        storage.write_whole(self.path / "run.json", to_json(notes, indent=2) + "\n")

    def add(self, record: Row) -> Row:
        """Stores a record, and returns it as a resumed run would read it."""
        line = to_json(record) + "\n"
        with (self.path / "records.jsonl").open("a", encoding="utf-8") as file:
            file.write(line)
        return json.loads(line)

    def write_summary(self, rows: list[Row]) -> None:
        text = io.StringIO()
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(text, names, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({n: f"{v:.5g}" if isinstance(v, float) else v for n, v in row.items()})
        storage.write_whole(self.path / "summary.csv", text.getvalue())

    def read_summary(self) -> list[Row]:
        with (self.path / "summary.csv").open(encoding="utf-8", newline="") as file:
            return [{n: _number(v) for n, v in row.items()} for row in csv.DictReader(file)]


def _number(text: str) -> float | str:
    try:
        return float(text or "nan")
    except ValueError:
        return text
