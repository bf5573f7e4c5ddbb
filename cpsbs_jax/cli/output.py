"""A JSON Lines output that grows input by input, and the notes on its run beside it."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from cpsbs_jax import storage
from cpsbs_jax.cli import corrections
from cpsbs_jax.records.jsonl import Record, from_line, to_json, to_line

NOTES_FORMAT = 1
STANDARD_OUTPUT = ("-", "/dev/stdout")
# These change a result only through rounding, so a run may go on under other values.
_FREE = ("batch_size", "memory_gb", "model_shards")


def notes_path(records: Path) -> Path:
    return records.with_name(f"{records.name}.run.json")


def with_notes(names: Iterable[str]) -> list[str]:
    """Files of records, and the notes beside them."""
    return [each for name in names for each in (name, f"{name}.run.json")]


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Refuses an output that cannot be written, or that would write over another file in use."""
    used = [name for name in inputs if name]
    for name in outputs:
        if name is None or name == "-":
            continue
        path = Path(name).expanduser().resolve()
        if path.is_dir() or name.endswith("/"):
            raise ValueError(f"the output {name!r} is a folder; give a file name")
        if not is_stream(name) and not path.parent.is_dir():
            raise ValueError(f"cannot write {name}: its folder does not exist")
        check_not_in_use(name, used)
        used += [name, str(notes_path(path))] * (not is_stream(name))


def check_not_in_use(name: str | None, used: Iterable[str]) -> None:
    if name is None or is_stream(name):
        return
    path = Path(name).expanduser().resolve()
    written = [path, _partial(path), notes_path(path), notes_path(_partial(path))]
    for other in (Path("/dev/stdin" if each == "-" else each).expanduser() for each in used):
        if any(_same_file(mine, other) for mine in written):
            raise ValueError(f"the output {name} would write over {other}, which this run uses")


def write_text(name: str, text: str) -> None:
    if is_stream(name):
        _write_to_stream(name, text.encode())
    else:
        storage.write_whole(Path(name).expanduser().resolve(), text)


def notes_of(name: str) -> dict[str, Any]:
    """The notes beside a file of records; empty if there are none."""
    path = notes_path(Path(name).expanduser().resolve())
    return storage.read_notes(path, NOTES_FORMAT) if path.exists() else {}


def stored_notes(name: str | None) -> dict[str, Any]:
    """The notes of the run that --resume would go on with."""
    if name is None or is_stream(name):
        return {}
    partial = _partial(Path(name).expanduser().resolve())
    return notes_of(str(partial) if partial.exists() else name)


class Sink:
    """Where records go. This one drops them."""

    def kept(self, kind: type[Record], lines: Sequence[int], per_input: int) -> Iterator[Record]:
        """The records of each input that an earlier try wrote in full."""
        return iter(())

    def corrected(self, found: Sequence[str], lines_left: Sequence[int]) -> list[str]:
        """A warning, if the records so far were made without these corrections."""
        return []

    def add(self, records: list[Any]) -> None:
        pass

    def finish(self, results: dict[str, Any]) -> None:
        pass


class RecordStream(Sink):
    """Records to a pipe or a device, where nothing can be resumed and no notes can lie."""

    def __init__(self, file: BinaryIO):
        self._file = file

    def add(self, records: list[Any]) -> None:
        self._file.write("".join(map(to_line, records)).encode())
        self._file.flush()


class RecordFile(Sink):
    """Over an existing file, a run goes to NAME.partial and takes the file's place when whole."""

    def __init__(self, final: Path, settings: dict[str, Any], notes: dict[str, Any], resume: bool):
        peers = ("torch", "transformers") if settings.get("backend") == "transformers" else ()
        self._final = final
        self._notes = {"format": NOTES_FORMAT, "edition": corrections.EDITION, "settings": settings}
        self._notes |= {"versions": storage.versions(*peers)} | notes
        partial, occupied = _partial(final), _has_content(final)
        self._path = partial if partial.exists() or (occupied and not resume) else final
        self._stored: dict[str, Any] = {}
        self._kept_bytes, self._begun = 0, False
        if resume and _has_content(self._path):
            self._stored = notes_of(str(self._path))
            if not self._stored:
                raise ValueError(f"cannot go on with {final}: {notes_path(self._path)} is missing")
            stops = settings.get("stop")
            if "edition" not in self._stored and isinstance(stops, list):
                settings = settings | {"stop": stops[-1]}  # the only one that 0.1 kept
            storage.require_same(self._stored["settings"], settings, self._path, _FREE)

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

    def corrected(self, found: Sequence[str], lines_left: Sequence[int]) -> list[str]:
        if self._kept_bytes and "edition" not in self._stored and found:
            if lines_left:
                self._notes["corrected"] = corrections.message(f"line {lines_left[0]}", found)
            else:
                del self._notes["edition"]  # every record is still of the first
        elif self._kept_bytes and "corrected" in self._stored:
            self._notes["corrected"] = self._stored["corrected"]
        return [str(self._notes["corrected"])] if "corrected" in self._notes else []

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
            notes_path(self._path).unlink()

    def _write_notes(self, records: Path, more: dict[str, Any]) -> None:
        storage.write_whole(notes_path(records), to_json(self._notes | more, indent=2) + "\n")


@contextlib.contextmanager
def open_records(
    name: str, settings: dict[str, Any], notes: dict[str, Any], resume: bool
) -> Iterator[Sink]:
    if not is_stream(name):
        final = Path(name).expanduser().resolve()
        with storage.alone_with(final):
            yield RecordFile(final, settings, notes, resume)
    elif resume:
        raise ValueError(f"--resume needs a regular file as --output, not {name}")
    else:
        with _open_stream(name) as file:
            yield RecordStream(file)


def is_stream(name: str) -> bool:
    path = Path(name).expanduser()
    return name in STANDARD_OUTPUT or (path.exists() and not path.is_file())


def _open_stream(name: str) -> BinaryIO:
    if name in STANDARD_OUTPUT:
        return open(sys.stdout.fileno(), "wb", closefd=False)
    return Path(name).expanduser().open("wb")


def _write_to_stream(name: str, data: bytes) -> None:
    with _open_stream(name) as file:
        file.write(data)


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _same_file(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one == other.resolve()
