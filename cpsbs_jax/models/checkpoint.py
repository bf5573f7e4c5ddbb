"""Reads a Hugging Face checkpoint: JSON and safetensors only, so nothing in it is ever run."""

import dataclasses
import functools
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cpsbs_jax.models.families import Sources, describe
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.types import PyTree

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
PRECISIONS = ("highest", "high", "default")
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
EXPORT_FORMAT = 1
_INDEX = "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    revision: str | None  # the hub's commit; None for a folder

    @classmethod
    def find(cls, name: str | Path) -> "Checkpoint":
        """A folder, or a hub name that is downloaded on first use."""
        if Path(name).expanduser().is_dir():
            return cls(Path(name).expanduser(), None)
        # Imported here because it is slow, and a folder does not need it.
        from huggingface_hub import errors, snapshot_download

        patterns = [*SETTINGS_FILES, _INDEX, "model*.safetensors"]
        try:
            folder = Path(snapshot_download(str(name), allow_patterns=patterns))
        except (errors.HfHubHTTPError, OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{name} is no folder, and the hub did not serve it: {reason}"
            ) from None
        return cls(folder, folder.name)

    def settings(self, file: str, required: bool = False) -> dict[str, Any]:
        path = self.folder / file
        if not path.exists() and not required:
            return {}
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None

    @functools.cached_property
    def fingerprint(self) -> str:
        """What tells these weights from others: the hub's commit, or a digest of the folder."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for path in sorted(self.folder.iterdir()):
            if path.name in SETTINGS_FILES or path.suffix == ".safetensors":
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """Each tensor's name, and the open file that holds it."""
        shards = sorted(set(self.settings(_INDEX).get("weight_map", {}).values()))
        files = []
        for shard in shards or ["model.safetensors"]:
            try:
                files.append(safe_open(self.folder / Path(shard).name, framework="numpy"))
            except (OSError, SafetensorError) as error:
                raise ValueError(
                    f"cannot read {self.folder / shard} (only safetensors weights are): {error}"
                ) from None
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118

    @functools.cached_property
    def _description(self) -> tuple[Transformer, Sources]:
        return describe(self.settings("config.json", required=True), self.tensors)

    @property
    def prefix(self) -> str:
        """The prefix that `export` noted, if it wrote this checkpoint."""
        notes = self.settings("config.json").get("cpsbs", {"format": EXPORT_FORMAT, "prefix": ""})
        if notes["format"] != EXPORT_FORMAT:
            raise ValueError(f"{self.folder} has format {notes['format']}; upgrade cpsbs_jax")
        return notes["prefix"]

    def decoder(self, precision: str = "highest") -> Transformer:
        """The model. Of the generation config, only the end ids apply."""
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
        model = self._description[0]
        listed = (self.settings(f).get("eos_token_id") for f in SETTINGS_FILES[1::-1])
        ends = next((ids for ids in listed if ids is not None), model.eos_ids)
        shape = dataclasses.replace(model.shape, precision=precision)
        return dataclasses.replace(model, shape=shape, eos_ids=tuple(np.ravel(ends).tolist()))

    def params(self, dtype: str = "float32") -> PyTree:
        """The weights. Matrices take `dtype`; norms and biases stay float32."""
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
        flat = {}
        for path, stored in self._description[1].items():
            for name in stored.names:
                if name not in self.tensors:
                    raise ValueError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            parts = [self.tensors[name].get_tensor(name) for name in stored.names]
            value = np.concatenate(parts) if len(parts) > 1 else parts[0]
            value = value.T if stored.transposed else value
            small = value.ndim == 1 or path.endswith("_bias")
            value = np.ascontiguousarray(value, np.float32 if small else DTYPES[dtype])
            flat[path] = jax.device_put(value)
        return traverse_util.unflatten_dict(flat, sep="/")

    def export(self, params: PyTree, prefix: str, folder: Path) -> None:
        """Writes this checkpoint again with other weights, in the layout that it came in."""
        flat = traverse_util.flatten_dict(params, sep="/")
        tensors: dict[str, np.ndarray] = {}
        for path, stored in self._description[1].items():
            value = np.asarray(flat[path], np.float32)
            sizes = [self.tensors[name].get_slice(name).get_shape()[0] for name in stored.names]
            parts = np.split(value.T if stored.transposed else value, np.cumsum(sizes)[:-1])
            # safetensors would store a transposed view in the wrong order.
            tensors |= dict(zip(stored.names, map(np.ascontiguousarray, parts), strict=True))
        for file in SETTINGS_FILES[1:]:
            if (self.folder / file).exists():
                shutil.copyfile(self.folder / file, folder / file)
        save_file(tensors, folder / "model.partial", metadata={"format": "pt"})
        (folder / "model.partial").replace(folder / "model.safetensors")
        config = self.settings("config.json") | {
            "cpsbs": {"format": EXPORT_FORMAT, "prefix": prefix}
        }
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
