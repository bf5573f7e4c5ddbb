"""A JSON Lines output that grows input by input, with the notes on its run beside it."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from cpsbs_jax.common import storage
from cpsbs_jax.common.checked import option
from cpsbs_jax.data.options import FileOptions
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import migrations, paths
from cpsbs_jax.records.jsonl import NOTES_FORMAT, Record, from_line, notes_of, to_json, to_line
from cpsbs_jax.records.notes import Notes, require_same, versions

# These change a result only through rounding, so a run may go on under other values.
_FREE = ("batch_size", "memory_gb", "model_shards")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions(FileOptions):
    output: paths.Name | None = option(
        None, str, "A JSON Lines file, or -; without it, a table is shown."
    )
    resume: bool = option(False, bool, "Finish the output of a run that was cut off.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and not self.output:
            raise ValueError("--resume needs --output")
        if self.resume and paths.is_stream(str(self.output)):
            raise ValueError(f"--resume needs a regular file as --output, not {self.output}")

    @classmethod
    def names_for_sampling(cls) -> set[str]:
        """Of a class that has these options and those of sampling, the latter."""
        return set(cls.names()) - set(OutputOptions.names())


def stored_notes(options: OutputOptions) -> dict[str, Any]:
    """The notes of the run that a job with these options would go on with; empty if none."""
    if not (options.resume and options.output):
        return {}
    final = paths.resolved(options.output)
    partial = paths.partial_path(final)
    return migrations.upgraded(notes_of(partial if partial.exists() else final))


def dated(model: Model, stored: dict[str, Any]) -> Model:
    """The model with the date that a stored run's chat template printed, unless it has its own."""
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

    def add(self, records: list[Any]) -> None:
        if self._stream:
            self._stream.write("".join(map(to_line, records)).encode())
            self._stream.flush()

    def finish(self, results: dict[str, Any]) -> None:
        pass


class RecordFile(Sink):
    """Over an existing file, a run goes to NAME.partial and takes the file's place when whole."""

    def __init__(self, final: Path, notes: Notes, options: OutputOptions):
        peers = ("torch", "transformers") if notes.settings.get("backend") == "transformers" else ()
        self._final, self._described = final, notes
        self._notes: dict[str, Any] = {"format": NOTES_FORMAT, "edition": migrations.EDITION}
        self._notes |= {"settings": notes.settings, "versions": versions(*peers)} | notes.facts
        partial, occupied = paths.partial_path(final), _has_content(final)
        self._path = partial if partial.exists() or (occupied and not options.resume) else final
        self._stored: dict[str, Any] = {}
        self._kept_bytes, self._begun = 0, False
        if options.resume and _has_content(self._path):
            self._stored = stored_notes(options)
            if not self._stored:
                missing = paths.notes_path(self._path)
                raise ValueError(f"cannot go on with {final}: {missing} is missing")
            settings = migrations.comparable(notes.settings, self._stored)
            require_same(self._stored["settings"], settings, self._path, _FREE)

    def kept(self, kind: type[Record], lines: Sequence[int], per_input: int) -> Iterator[Record]:
        if not self._stored:
            return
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
        place = f"line {lines_left[0]}" if lines_left else None
        message = self._kept_bytes and migrations.corrected(self._stored, self._described, place)
        self._notes |= {"corrected": message} if message else {}
        return [message] if message else []

    def add(self, records: list[Any]) -> None:
        if not self._begun:
            # Nothing is touched until there is a result. The old records go before the old notes.
            self._path.touch()
            os.truncate(self._path, self._kept_bytes)
            self._write_notes(self._path, {"complete": False})
            self._begun = True
        with self._path.open("ab") as file:
            file.write("".join(map(to_line, records)).encode())

    def finish(self, results: dict[str, Any]) -> None:
        self.add([])
        complete = self._notes.get("samples_complete", True)
        self._write_notes(self._final, {"complete": complete} | results)
        if self._path != self._final:
            self._path.replace(self._final)
            paths.notes_path(self._path).unlink()

    def _write_notes(self, records: Path, more: dict[str, Any]) -> None:
        text = to_json(self._notes | more, indent=2) + "\n"
        storage.write_whole(paths.notes_path(records), text)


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


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
