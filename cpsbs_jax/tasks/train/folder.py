"""A training run's folder: the exported model, run.json, log.jsonl and checkpoints/STEP."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from cpsbs_jax.common import storage
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records import migrations
from cpsbs_jax.records.jsonl import to_json
from cpsbs_jax.records.notes import Notes, StoredNotes, versions
from cpsbs_jax.records.page.training import TRAINING_FORMAT
from cpsbs_jax.records.resuming import require_same_work
from cpsbs_jax.tasks.train.log import Entry
from cpsbs_jax.tasks.train.updates import TrainState
from cpsbs_jax.types import PyTree

if TYPE_CHECKING:
    from orbax.checkpoint import StandardCheckpointer


class TrainFolder:
    def __init__(self, name: str | os.PathLike[str]):
        self.path = Path(name).expanduser().resolve()
        self._notes, self._log = self.path / "run.json", self.path / "log.jsonl"
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{name} is a file, and train writes a folder")
        if any(self.path.glob("[!.]*")) and not self._notes.exists():
            raise ValueError(f"{name} is not empty, and holds no training run; give a new folder")

    @property
    def saved_steps(self) -> list[int]:
        # Orbax writes under another name, and renames a checkpoint when it is whole.
        return sorted(int(p.name) for p in self.path.glob("checkpoints/*") if p.name.isdecimal())

    @property
    def notes(self) -> StoredNotes:
        return migrations.upgraded(
            storage.read_notes(self._notes, TRAINING_FORMAT) if self._notes.exists() else {}
        )

    def params_like_saved(self, params: PyTree) -> PyTree:
        steps = self.saved_steps
        return migrations.params_like(params, self._checkpoint(steps[-1])) if steps else params

    def begin(
        self, described: Notes, start: TrainState, free: Collection[str]
    ) -> tuple[TrainState, list[Entry]]:
        """The last checkpoint and the log up to it, or else `start`. `free` settings may differ."""
        settings = described.settings
        if notes := self.notes:
            require_same_work(notes, described, self.path, free)
        else:
            notes = {"format": TRAINING_FORMAT, "settings": settings, "versions": versions()}
        place = f"step {self.saved_steps[-1] + 1}" if self.saved_steps else None
        if message := migrations.corrected(notes, described, place):
            notes["corrected"] = message
        notes |= {"edition": migrations.EDITION, "settings": settings} | described.facts
        self.path.mkdir(parents=True, exist_ok=True)
        storage.write_whole(self._notes, to_json(notes, indent=2) + "\n")
        if not self.saved_steps:
            return start, []
        step = self.saved_steps[-1]
        with _checkpointer() as checkpointer:
            stored = checkpointer.restore(self._checkpoint(step), _by_name(start))
        leaves = [stored[name] for name in _by_name(start)]
        log = [json.loads(line) for line in storage.whole_lines(self._log)]
        state = TrainState(step, **jax.tree.unflatten(jax.tree.structure(_arrays(start)), leaves))
        return state, [entry for entry in log if entry["step"] <= step]

    def save(self, state: TrainState, model: Model, log: list[Entry]) -> None:
        storage.write_whole(self._log, "".join(to_json(entry) + "\n" for entry in log))
        if state.step not in self.saved_steps:
            with _checkpointer() as checkpointer:
                checkpointer.save(self._checkpoint(state.step), _by_name(state))
        assert model.checkpoint is not None
        model.checkpoint.export(model.params, model.prefix, self.path)
        for step in self.saved_steps[:-1]:
            shutil.rmtree(self._checkpoint(step))

    def _checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)


def _arrays(state: TrainState) -> dict[str, PyTree]:
    return {"params": state.params, "optimizer": state.optimizer}


def _by_name(state: TrainState) -> dict[str, jax.Array]:
    """The state's arrays by their paths."""
    leaves = jax.tree.leaves_with_path(_arrays(state))
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _checkpointer() -> "StandardCheckpointer":
    # Imported here because it is slow, and --help does not need it.
    import orbax.checkpoint

    return orbax.checkpoint.StandardCheckpointer()
