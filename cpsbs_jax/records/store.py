"""A JSON Lines output that grows input by input, with the notes on its job beside it."""

import collections
import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import migrations, paths
from cpsbs_jax.records.jsonl import NOTES_FORMAT, Record, from_line, notes_of, to_json, to_line
from cpsbs_jax.records.notes import Notes, versions
from cpsbs_jax.records.resuming import place_for_old, require_same_work


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions(Checked):
    title = "The output"
    output: paths.Name | None = option(
        None, str, "A JSON Lines file, or -; without it, a table is shown."
    )
    overwrite: bool = option(False, bool, "Replace an output that holds something else.")


def stored_notes(options: OutputOptions) -> dict[str, Any]:
    """The notes of the job that one with these options would go on with; empty if none."""
    if not options.output or paths.is_stream(options.output):
        return {}
    path = _in_progress(paths.resolved(options.output))
    if not paths.has_content(path):
        return {}
    if not options.overwrite:
        return migrations.upgraded(notes_of(path))
    # Even under `overwrite`, a job that was killed goes on.
    with contextlib.suppress(ValueError):
        stored = notes_of(path)
        if stored.get("edition") == migrations.EDITION and not stored.get("complete"):
            return stored
    return {}


def _in_progress(final: Path) -> Path:
    partial = paths.partial_path(final)
    return partial if paths.has_content(partial) else final


def dated(model: Model, stored: dict[str, Any]) -> Model:
    """The model with the date that a stored job's chat template printed, unless it has one."""
    if "date" not in stored or model.loaded_with.get("date"):
        return model
    return dataclasses.replace(
        model,
        input_format=dataclasses.replace(model.input_format, date=stored["date"]),
        loaded_with={**model.loaded_with, "date": stored["settings"].get("date")},
    )


class Sink:
    """Where records go: a pipe or a device, where nothing can be resumed, or else nowhere."""

    def __init__(self, stream: BinaryIO | None = None):
        self._stream = stream

    def kept(self, kind: type[Record], lines: Sequence[int], per_input: int) -> Iterator[Record]:
        """The records of each input that an earlier try wrote in full."""
        return iter(())

    def corrected(self, lines_left: Sequence[int]) -> list[str]:
        """A warning, if an older release made the records so far in another way."""
        return []

    def add(self, records: list[Any], model_rows: int) -> None:
        """`model_rows` counts the tokens that this try has decoded so far."""
        if self._stream:
            self._stream.write("".join(map(to_line, records)).encode())
            self._stream.flush()

    def finish(self, results: dict[str, Any]) -> None:
        pass


class RecordFile(Sink):
    """It goes on from the same job's records, and leaves any others alone unless told to.

    Over others, a job goes to NAME.partial, and takes their place only when it is whole.
    """

    def __init__(self, final: Path, notes: Notes, options: OutputOptions):
        peers = ("torch", "transformers") if notes.settings.get("backend") == "transformers" else ()
        self._final, self._described, self._overwrite = final, notes, options.overwrite
        self._notes: dict[str, Any] = {"format": NOTES_FORMAT, "edition": migrations.EDITION}
        self._notes |= {"settings": notes.settings, "versions": versions(*peers)} | notes.facts
        self._path, self._stored = _in_progress(final), stored_notes(options)
        self._kept_bytes, self._begun, self._model_rows = 0, False, 0
        self._copy: Path | None = None  # where the records of an older version are to go
        if not paths.has_content(self._path):
            return
        try:
            self._take_up(notes)
        except ValueError as error:
            if not options.overwrite:
                raise paths.occupied(final, error) from None
            self._start_beside()

    def _take_up(self, notes: Notes) -> None:
        if not self._stored:
            raise ValueError(f"{self._path} holds something, and no notes say that it is this run")
        starts_again = migrations.starts_again(self._stored, notes, self._path)
        free = migrations.unchecked(self._stored, starts_again)
        require_same_work(self._stored, notes, self._path, free)
        # A later try is held to the first probes, so that small changes cannot add up.
        self._notes |= {
            n: self._stored[n] for n in ("kept_defaults", "probes") if self._stored.get(n)
        }
        if starts_again:
            self._copy, self._stored = place_for_old(self._final), {}

    def _start_beside(self) -> None:
        self._stored, self._kept_bytes = {}, 0
        if paths.has_content(self._final):
            self._path = paths.partial_path(self._final)

    def kept(self, kind: type[Record], lines: Sequence[int], per_input: int) -> Iterator[Record]:
        if self._overwrite and self._stored:
            try:
                collections.deque(self._read(kind, lines, per_input), maxlen=0)
            except ValueError:
                self._start_beside()
        return self._read(kind, lines, per_input) if self._stored else iter(())

    def _read(self, kind: type[Record], lines: Sequence[int], per_input: int) -> Iterator[Record]:
        self._kept_bytes = 0
        count = sum(1 for _ in storage.whole_lines(self._path))
        whole = itertools.islice(storage.whole_lines(self._path), count - count % per_input)
        for number, text in enumerate(whole):
            try:
                record: Any = from_line(text, kind)
            except ValueError:
                where = f"its line {number + 1}"
                raise ValueError(f"cannot go on with {self._path}: {where} is damaged") from None
            if number // per_input >= len(lines) or record.line != lines[number // per_input]:
                raise ValueError(
                    f"cannot go on with {self._path}: records have been removed or moved"
                )
            self._kept_bytes += len(text)
            yield record

    def corrected(self, lines_left: Sequence[int]) -> list[str]:
        if self._copy:
            change = "an older version drew or graded these records in another way"
            return [f"{change}, so they are made again; the old ones are kept in {self._copy.name}"]
        place = f"line {lines_left[0]}" if lines_left else None
        message = self._kept_bytes and migrations.corrected(self._stored, self._described, place)
        self._notes |= {"corrected": message} if message else {}
        return [message] if message else []

    def add(self, records: list[Any], model_rows: int) -> None:
        if not self._begun:
            # Nothing is touched until there is a result. The old records go before the old notes.
            if self._copy:
                shutil.copy(self._path, self._copy)
                shutil.copy(paths.notes_path(self._path), paths.notes_path(self._copy))
            storage.create_like(self._path, self._final)
            os.truncate(self._path, self._kept_bytes)
        if not self._begun or model_rows != self._model_rows:
            self._begun, self._model_rows = True, model_rows
            self._notes["model_rows"] = self._stored.get("model_rows", 0) + model_rows
            self._write_notes(self._path, {"complete": False})
        with self._path.open("ab") as file:
            file.write("".join(map(to_line, records)).encode())

    def finish(self, results: dict[str, Any]) -> None:
        self.add([], self._model_rows)
        self._write_notes(self._final, {"complete": True} | results)
        if self._path != self._final:
            self._path.replace(self._final)
            paths.notes_path(self._path).unlink()

    def _write_notes(self, records: Path, more: dict[str, Any]) -> None:
        text = to_json(self._notes | more, indent=2) + "\n"
        storage.write_whole(paths.notes_path(records), text, like=self._path)


@contextlib.contextmanager
def opened(options: OutputOptions, notes: Notes) -> Iterator[Sink]:
    if not options.output:
        yield Sink()
    elif paths.is_stream(options.output):
        with paths.open_stream(options.output) as stream:
            yield Sink(stream)
    else:
        final = paths.resolved(options.output)
        with storage.alone_with(final):
            yield RecordFile(final, notes, options)
