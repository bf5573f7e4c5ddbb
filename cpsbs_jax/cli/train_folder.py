"""A training run's folder: the exported model, run.json, log.jsonl and checkpoints/STEP."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax

from cpsbs_jax import storage
from cpsbs_jax.backends.model import Model
from cpsbs_jax.cli import corrections
from cpsbs_jax.records.jsonl import to_json
from cpsbs_jax.tasks.train import State
from cpsbs_jax.types import PyTree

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

    @property
    def notes(self) -> dict[str, Any]:
        return storage.read_notes(self._notes, FORMAT) if self._notes.exists() else {}

    def like_stored(self, params: PyTree) -> PyTree:
        """`params`, with the embeddings that the checkpoint has. Version 0.1 tied others."""
        if not self.saved_steps:
            return params
        listed = json.loads((self._checkpoint(self.saved_steps[-1]) / "_METADATA").read_bytes())
        names = " ".join(listed["tree_metadata"])

        def is_stored(name: str) -> bool:
            return f"'params-{name}'" in names or f"'params-0-{name}'" in names

        params = {"head": params["embedding"]} | params
        optional = "head", "encoder_embedding", "decoder_embedding"
        return {
            name: part for name, part in params.items() if name not in optional or is_stored(name)
        }

    def begin(
        self, settings: dict[str, Any], more: dict[str, Any], corrected: list[str], start: State
    ) -> tuple[State, list[dict[str, Any]]]:
        """The last checkpoint and the log up to it, or else `start`. `more` goes into the notes."""
        notes = self.notes or {
            "format": FORMAT,
            "settings": settings,
            "versions": storage.versions(),
        }
        storage.require_same(notes["settings"], settings, self.path, ["memory_gb", "model_shards"])
        if corrected and self.saved_steps and "edition" not in notes:
            notes["corrected"] = corrections.message(f"step {self.saved_steps[-1] + 1}", corrected)
        notes |= {"edition": corrections.EDITION, "settings": settings} | more
        self.path.mkdir(parents=True, exist_ok=True)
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
        assert model.checkpoint is not None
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
