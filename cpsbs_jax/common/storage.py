"""Files that survive a kill, and digests that tell one content from another."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import ArrayLike


def write_whole(path: Path, text: str, like: Path | None = None) -> None:
    """Replaces a file in one step, so that a reader finds the old one or the new.

    It is as private as it was, or as the file that it is `like`.
    """
    temporary = path.with_name(f".{path.name}.tmp")
    create_like(temporary, like or path)
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def create_like(path: Path, other: Path) -> None:
    """Makes sure that a file exists, with the permissions of `other` if that does."""
    path.touch()
    if other != path and other.exists():
        shutil.copymode(other, path)


def whole_lines(path: Path) -> Iterator[bytes]:
    """A file's lines, without a last one that a kill cut short."""
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def digest(value: object) -> str:
    """A fingerprint of anything that JSON can hold, with any arrays and paths in it."""
    text = json.dumps(
        value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)
    )
    return hashlib.sha256(text.encode()).hexdigest()


def digest_list(items: Iterable[str]) -> str:
    """`digest(list(items))`, with no need to hold the list."""
    whole = hashlib.sha256(b"[")
    for number, item in enumerate(items):
        whole.update((", " if number else "").encode() + json.dumps(item).encode())
    whole.update(b"]")
    return whole.hexdigest()


def digest_arrays(arrays: Iterable[ArrayLike]) -> str:
    whole = hashlib.sha256()
    for array in arrays:
        whole.update(np.asarray(array).tobytes())
    return whole.hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    """A fingerprint of the contents of these files, in this order."""
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


@contextlib.contextmanager
def alone_with(path: Path) -> Iterator[None]:
    """Refuses a second job on the same output. The system drops the lock if this one is killed."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another run is writing {path}; wait for it, or end it") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def read_notes(path: Path, expected_format: int) -> dict[str, Any]:
    """A job's notes: a JSON object with `format` and `settings`."""
    try:
        notes = json.loads(path.read_bytes())
        stated, _ = notes["format"], dict(notes["settings"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged, or does not describe a run") from None
    if stated != expected_format:
        raise ValueError(f"{path} has format {stated}, and this version reads {expected_format}")
    return notes
