"""Measurements on disk, so that a long benchmark goes on where it was cut off."""

import csv
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measuring import Row
from cpsbs_jax.common import storage

RESULTS = Path(__file__).with_name("results")


class Store:
    """One file for each measurement. Remove the folder to measure afresh."""

    def __init__(self, folder: str, benchmark: str):
        self._folder = Path(folder, benchmark)
        self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, name: str) -> Any:
        """None if it has not been measured."""
        file = self._folder / f"{name}.json"
        return json.loads(file.read_bytes()) if file.exists() else None

    def measure(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.get(name) is None:
            storage.write_whole(self._folder / f"{name}.json", json.dumps(function(*arguments)))
        return self.get(name)


def publish(benchmark: str, rows: list[Row]) -> None:
    """Writes the table that the docs quote."""
    RESULTS.mkdir(exist_ok=True)
    names = list(dict.fromkeys(name for row in rows for name in row))
    with (RESULTS / f"{benchmark}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, names, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({n: f"{v:.4g}" if isinstance(v, float) else v for n, v in row.items()})
