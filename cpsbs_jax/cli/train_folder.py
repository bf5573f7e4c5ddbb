"""A training run's folder: the exported model, run.json, log.jsonl and checkpoints/STEP."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax

from cpsbs_jax import storage
from cpsbs_jax.pipeline.model import Model
from cpsbs_jax.pipeline.records import to_json
from cpsbs_jax.pipeline.training import State

FORMAT = 1


class TrainFolder:
    def __init__(self, name: str, resume: bool):
        self.path = Path(name).expanduser().resolve()
        self._notes, self._log = self.path / "run.json", self.path / "log.jsonl"
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{name} is a file, and train writes a folder")
        if any(self.path.glob("[!.]*")) and not (resume and self._notes.exists()):
            raise ValueError(f"{name} is not empty; give a new folder, or --resume a run in it")

    @property
    def saved_steps(self) -> list[int]:
        # Orbax writes under another name, and renames a checkpoint when it is whole.
        return sorted(int(p.name) for p in self.path.glob("checkpoints/*") if p.name.isdecimal())

    def begin(self, settings: dict[str, Any], start: State) -> tuple[State, list[dict[str, Any]]]:
        """The last checkpoint and the log up to it, or else `start`."""
        if self._notes.exists():
            stored = storage.read_notes(self._notes, FORMAT)["settings"]
            storage.require_same(stored, settings, self.path)
        else:
            self.path.mkdir(parents=True, exist_ok=True)
            notes = {"format": FORMAT, "settings": settings, "versions": storage.versions()}
            storage.write_whole(self._notes, to_json(notes, indent=2) + "\n")
        if not self.saved_steps:
            return start, []
        step = self.saved_steps[-1]
        with _checkpointer() as checkpointer:
            stored = checkpointer.restore(self._checkpoint(step), _by_name(start))
        leaves = [stored[name] for name in _by_name(start)]
        log = [json.loads(line) for line in storage.whole_lines(self._log)]
        state = State(step, **jax.tree.unflatten(jax.tree.structure(_arrays(start)), leaves))
        return state, [entry for entry in log if entry["step"] <= step]

    def save(self, state: State, model: Model, log: list[dict[str, Any]]) -> None:
        storage.write_whole(self._log, "".join(to_json(entry) + "\n" for entry in log))
        if state.step not in self.saved_steps:
            with _checkpointer() as checkpointer:
                checkpointer.save(self._checkpoint(state.step), _by_name(state))
        model.checkpoint.export(model.params, model.prefix, self.path)
        for step in self.saved_steps[:-1]:
            shutil.rmtree(self._checkpoint(step))

    def _checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)


def _arrays(state: State) -> dict[str, Any]:
    return {"params": state.params, "optimizer": state.optimizer}


def _by_name(state: State) -> dict[str, Any]:
    """The state's arrays by their paths."""
    leaves = jax.tree.leaves_with_path(_arrays(state))
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _checkpointer() -> Any:
    # Imported here because it is slow, and --help does not need it.
    import orbax.checkpoint

    return orbax.checkpoint.StandardCheckpointer()
