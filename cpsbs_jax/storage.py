"""Files that survive a kill, and the notes that tell one run from another."""

import hashlib
import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("cpsbs-jax", "jax", "jaxlib", "flax", "numpy", "sacrebleu", "tokenizers")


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


def versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in found.items() if package}


def read_notes(path: Path, expected_format: int) -> dict[str, Any]:
    """A run's notes: a JSON object with `format` and `settings`."""
    try:
        notes = json.loads(path.read_bytes())
        found, _ = notes["format"], dict(notes["settings"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged, or does not describe a run") from None
    if found != expected_format:
        raise ValueError(f"{path} has format {found}, and this version reads {expected_format}")
    return notes


def require_same(stored: dict[str, Any], settings: dict[str, Any], run: Path) -> None:
    """Refuses to go on with a run that began under other settings.

    A setting that the stored run lacks was added by a later version, and is not compared.
    """
    now = json.loads(json.dumps(settings))
    for name, before in stored.items():
        if now.get(name) != before:
            change = f"was {before!r} and is now {now.get(name)!r}"
            if name.endswith("_sha256"):
                name, change = name.removesuffix("_sha256"), "has changed"
            raise ValueError(f"cannot go on with {run}: its {name} {change}")
