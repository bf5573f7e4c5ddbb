"""A JSON Lines output that grows input by input, and the notes on its run beside it."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cpsbs_jax import storage
from cpsbs_jax.pipeline.records import from_line, to_json, to_line

NOTES_FORMAT = 1


def notes_path(records: Path) -> Path:
    return records.with_name(f"{records.name}.run.json")


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Refuses an output that cannot be written, or that would write over another file in use."""
    used = [Path("/dev/stdin" if name == "-" else name).expanduser() for name in inputs if name]
    for name in outputs:
        if name is None or name == "-":
            continue
        path = Path(name).expanduser().resolve()
        if path.is_dir() or name.endswith("/"):
            raise ValueError(f"the output {name!r} is a folder; give a file name")
        if _is_stream(name):
            continue
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {name}: its folder does not exist")
        written = [path, _partial(path), notes_path(path), notes_path(_partial(path))]
        for other in used:
            if any(_same_file(mine, other) for mine in written):
                raise ValueError(f"the output {name} would write over {other}, which this run uses")
        used.append(path)


def write_text(name: str, text: str) -> None:
    if _is_stream(name):
        _write_to_stream(name, text.encode())
    else:
        storage.write_whole(Path(name).expanduser().resolve(), text)


class RecordStream:
    """Records to a pipe or a device, where nothing can be resumed and no notes can lie."""

    def __init__(self, name: str):
        self._file = _open_stream(name)

    def add(self, records: list[Any]) -> None:
        self._file.write("".join(map(to_line, records)).encode())
        self._file.flush()

    def finish(self, results: dict[str, Any]) -> None:
        self._file.close()


class RecordFile:
    """Over an existing file, a run goes to NAME.partial and takes the file's place when whole."""

    def __init__(self, name: str, settings: dict[str, Any], resume: bool):
        self._final = Path(name).expanduser().resolve()
        self._notes = {"format": NOTES_FORMAT, "settings": settings, "versions": storage.versions()}
        partial, occupied = _partial(self._final), _has_content(self._final)
        if resume:
            self._path = partial if partial.exists() else self._final
        else:
            self._path = partial if occupied or partial.exists() else self._final
        self._resumes = resume and _has_content(self._path)
        self._kept_bytes, self._begun = 0, False
        if self._resumes:
            if not notes_path(self._path).exists():
                raise ValueError(f"cannot go on with {name}: {notes_path(self._path)} is missing")
            stored = storage.read_notes(notes_path(self._path), NOTES_FORMAT)["settings"]
            storage.require_same(stored, settings, self._path)

    def kept(self, kind: type, per_input: int) -> Iterator[list[Any]]:
        """The records of each input that an earlier try wrote in full."""
        records, size, done = [], 0, 0
        for line in storage.whole_lines(self._path) if self._resumes else ():
            try:
                records.append(from_line(line, kind))
            except (ValueError, KeyError, TypeError):
                where = f"its line {done * per_input + len(records) + 1}"
                raise ValueError(f"cannot go on with {self._path}: {where} is damaged") from None
            size += len(line)
            if len(records) == per_input:
                if records[0].line != records[-1].line:
                    raise ValueError(f"cannot go on with {self._path}: records have been removed")
                yield records
                records, self._kept_bytes, done = [], size, done + 1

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
        self._write_notes(self._final, {"complete": True} | results)
        if self._path != self._final:
            self._path.replace(self._final)
            notes_path(self._path).unlink()

    def _write_notes(self, records: Path, more: dict[str, Any]) -> None:
        storage.write_whole(notes_path(records), to_json(self._notes | more, indent=2) + "\n")


def open_records(name: str, settings: dict[str, Any], resume: bool) -> RecordFile | RecordStream:
    if not _is_stream(name):
        return RecordFile(name, settings, resume)
    if resume:
        raise ValueError(f"--resume needs a regular file as --output, not {name}")
    return RecordStream(name)


def _is_stream(name: str) -> bool:
    path = Path(name).expanduser()
    return name in ("-", "/dev/stdout") or (path.exists() and not path.is_file())


def _open_stream(name: str) -> Any:
    if name in ("-", "/dev/stdout"):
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
