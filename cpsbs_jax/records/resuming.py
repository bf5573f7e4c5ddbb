"""The one rule for "is this the same work?". Records, training and experiments all go by it."""

import itertools
import json
from collections.abc import Collection
from pathlib import Path

from cpsbs_jax.records import migrations
from cpsbs_jax.records.notes import Notes, StoredNotes

# These change a result only through rounding, so the work may go on under other values.
_FREE = ("batch_size", "memory_gb", "model_shards", "server", "concurrency")


def require_same_work(
    stored: StoredNotes, notes: Notes, place: Path, free: Collection[str] = ()
) -> None:
    """Refuses to go on from what is stored at `place`, unless all that decides it is the same.

    A setting that the stored notes lack must be off. The `free` settings may differ.
    """
    is_training = "loss" in notes.settings  # where the batch decides the result
    free = {*free, *_FREE} - ({"batch_size"} if is_training else set())
    before, now = stored["settings"], json.loads(json.dumps(migrations.comparable(notes, stored)))
    for name in (name for name in before | now if name not in free):
        value = now.get(name)
        is_off = value is None or value is False or value in ([], {})
        if value == before.get(name) or (is_off and name not in before):
            continue
        if name.endswith("_sha256"):
            change = f"{name.removesuffix('_sha256')} has changed"
        else:
            change = f"{name} was {before.get(name)!r} and is now {value!r}"
        raise ValueError(f"cannot go on with {place}: its {change}")
    for model, probe in zip(notes.models, stored.get("probes", ()), strict=False):
        if not model.agrees_with(probe):
            change = "the server now gives other probabilities, so its model has changed"
            raise ValueError(f"cannot go on with {place}: {change}")


def place_for_old(path: Path) -> Path:
    """An unused name, for results that cannot stand in one file with today's."""
    names = (f"{path.name}.old{number or ''}" for number in itertools.count())
    return next(old for old in map(path.with_name, names) if not old.exists())
