"""Where an output may go. Nothing that a run reads is ever written over."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from cpsbs_jax.common import printing, storage

Name = str | os.PathLike[str]
STANDARD_OUTPUT = ("-", "/dev/stdout")


def resolved(name: Name) -> Path:
    return Path(name).expanduser().resolve()


def notes_path(records: Path) -> Path:
    return records.with_name(f"{records.name}.run.json")


def partial_path(records: Path) -> Path:
    return records.with_name(f"{records.name}.partial")


def with_notes(*names: Name) -> list[str]:
    """Files of records, and the notes beside them."""
    return [each for name in names for each in (str(name), f"{name}.run.json")]


def is_stream(name: Name) -> bool:
    path = Path(name).expanduser()
    return name in STANDARD_OUTPUT or (path.exists() and not path.is_file())


def check_outputs(outputs: Iterable[Name | None], inputs: Iterable[Name | None]) -> None:
    """Refuses an output that cannot be written, or that would write over another file in use."""
    used = [name for name in inputs if name]
    for name in (name for name in outputs if name not in (None, "-")):
        path = resolved(str(name))
        if path.is_dir() or str(name).endswith("/"):
            raise ValueError(f"the output {name!r} is a folder; give a file name")
        if is_stream(str(name)):
            continue
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {name}: its folder does not exist")
        written = [path, partial_path(path), notes_path(path), notes_path(partial_path(path))]
        for other in (Path("/dev/stdin" if each == "-" else each).expanduser() for each in used):
            if any(_same_file(mine, other) for mine in written):
                raise ValueError(f"the output {name} would write over {other}, which this run uses")
        used += [path, notes_path(path)]


def _same_file(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one == other.resolve()


def open_stream(name: Name) -> BinaryIO:
    if name in STANDARD_OUTPUT:
        return printing.standard_output()
    return Path(name).expanduser().open("wb")


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def occupied(name: Name, reason: object = None) -> ValueError:
    reason = reason or f"{name} holds something else"
    return ValueError(f"{reason}; give --overwrite to replace it, or name another output")


def write_text(name: Name, text: str, overwrite: bool) -> None:
    """A file that holds any other text is replaced only if the user says so."""
    path = resolved(name)
    if is_stream(name):
        with open_stream(name) as file:
            file.write(text.encode())
    elif not overwrite and has_content(path) and path.read_bytes() != text.encode():
        raise occupied(name)
    else:
        storage.write_whole(path, text)
