"""Files that survive a kill, and the notes that tell one run from another."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

_PACKAGES = ("cpsbs-jax", "jax", "jaxlib", "flax", "numpy", "sacrebleu", "tokenizers")
# Settings that came after the first release, for which `off` is not the answer.
_BEHAVED_AS = {"backend": "flax", "stratify": None}


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one step, so that a reader finds the old one or the new."""
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def whole_lines(path: Path) -> Iterator[bytes]:
    """A file's lines, without a last one that a kill cut short."""
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def digest(value: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    """A fingerprint of the contents of these files, in this order."""
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


@contextlib.contextmanager
def alone_with(path: Path) -> Iterator[None]:
    """Refuses a second run on the same output. The system drops the lock if this one is killed."""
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


def versions(*more: str) -> dict[str, str]:
    names = (*_PACKAGES, *more)
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: package.version for name, package in found.items() if package}


def read_notes(path: Path, expected_format: int) -> dict[str, Any]:
    """A run's notes: a JSON object with `format` and `settings`."""
    try:
        notes = json.loads(path.read_bytes())
        found, _ = notes["format"], dict(notes["settings"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged, or does not describe a run") from None
    if found != expected_format:
        raise ValueError(f"{path} has format {found}, and this version reads {expected_format}")
    return notes


def require_same(
    stored: dict[str, Any], settings: dict[str, Any], run: Path, free: Iterable[str] = ()
) -> None:
    """Refuses to go on with a run that began under other settings, apart from the `free` ones.

    A setting that the stored run predates must have the value that the run behaved as. A digest
    that it predates cannot be checked.
    """
    now = json.loads(json.dumps(settings))
    for name in (name for name in stored | now if name not in free):
        before, value = stored.get(name, _BEHAVED_AS.get(name)), now.get(name)
        is_off = value is None or value is False or value == []
        if name not in stored | _BEHAVED_AS and (is_off or name.endswith("_sha256")):
            continue
        if value != before:
            change = f"was {before!r} and is now {value!r}"
            if name.endswith("_sha256"):
                name, change = name.removesuffix("_sha256"), "has changed"
            raise ValueError(f"cannot go on with {run}: its {name} {change}")
