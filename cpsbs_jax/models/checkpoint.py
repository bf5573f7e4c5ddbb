"""Reads a Hugging Face checkpoint: JSON and safetensors only, so nothing in it is ever run."""

import dataclasses
import functools
import json
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cpsbs_jax.common import storage
from cpsbs_jax.models.families import describe
from cpsbs_jax.models.hub import download
from cpsbs_jax.models.stored import Config, Sources, Stored, Unsupported
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.text.pieces import JsonPieces
from cpsbs_jax.text.tokenizer import Tokenizer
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
ADAPTER = "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# What transformers reads besides.
_OTHER_FILES = (
    *("*.safetensors", "*.bin", "*.index.json", "*_config.json", "*.model", "*.spm"),
    *("vocab.*", "merges.txt", "added_tokens.json", "normalizer.json"),
)
# A tied checkpoint may store its embedding under several of these names. The first one counts.
_EMBEDDINGS = (
    *("shared.weight", "model.embed_tokens.weight", "transformer.wte.weight", "wte.weight"),
    *("model.shared.weight", "model.encoder.embed_tokens.weight"),
    *("model.decoder.embed_tokens.weight", "encoder.embed_tokens.weight"),
    *("decoder.embed_tokens.weight", "lm_head.weight"),
)


def _dtype(name: str) -> np.dtype:
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {name!r}")
    return np.dtype(DTYPES[name])


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    revision: str | None  # the hub's commit; None for a folder
    name: str | None = None  # on the hub

    @classmethod
    def find(
        cls, name: str | os.PathLike[str], revision: str | None = None, weights: bool = True
    ) -> "Checkpoint":
        """A folder, or a hub name that is downloaded on first use; its `weights` may wait."""
        if Path(name).expanduser().is_dir():
            if revision is not None:
                raise ValueError(f"{name} is a folder, and revision is for a name on the hub")
            return cls(Path(name).expanduser(), None)
        folder = download(str(name), revision, [*SETTINGS_FILES, ADAPTER])
        checkpoint = cls(folder, folder.name, str(name))
        return checkpoint.with_weights() if weights else checkpoint

    def __str__(self) -> str:
        return self.name or str(self.folder)

    def with_weights(self) -> "Checkpoint":
        if self.name and not (self.folder / WEIGHTS).exists():
            download(self.name, self.revision, [WEIGHTS, INDEX])
            if shards := [name for name in self._weight_files if name != WEIGHTS]:
                download(self.name, self.revision, shards)
        if not any((self.folder / name).exists() for name in (WEIGHTS, INDEX)):
            raise Unsupported(f"{self} has no {WEIGHTS} (only safetensors weights are read)")
        return self

    def check_supported(self) -> None:
        """Raises Unsupported unless Flax implements it, from its small files alone."""
        if (self.folder / ADAPTER).exists():
            raise Unsupported(f"the adapter ({ADAPTER}) of {self} is not implemented")
        describe(self.settings("config.json", required=True), ())
        if not (self.folder / "tokenizer.json").exists():
            raise Unsupported(f"{self} has no tokenizer.json")

    @property
    def files(self) -> list[Path]:
        """What either back end reads, or would read if it were there."""
        others = (path for pattern in _OTHER_FILES for path in self.folder.glob(pattern))
        return sorted({*others, *(self.folder / n for n in (*SETTINGS_FILES, WEIGHTS, ADAPTER))})

    def tokenizer(self, file: str = "tokenizer.json") -> Tokenizer:
        config = self.settings("special_tokens_map.json") | self.settings("tokenizer_config.json")
        template = self.folder / "chat_template.jinja"
        if template.exists():
            config["chat_template"] = template.read_text(encoding="utf-8")
        return Tokenizer(JsonPieces(self.settings(file, required=True)), config)

    def settings(self, file: str, required: bool = False) -> Config:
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
        read = (p for p in self.files if p.name in SETTINGS_FILES or p.suffix == ".safetensors")
        return self.revision or storage.digest_files(filter(Path.exists, read))

    @functools.cached_property
    def whole_fingerprint(self) -> str:
        """`fingerprint`, over what transformers reads too."""
        return self.revision or storage.digest_files(filter(Path.exists, self.files))

    @property
    def _weight_files(self) -> list[str]:
        """A single file wins over shards, as in transformers."""
        shards = {Path(name).name for name in self.settings(INDEX).get("weight_map", {}).values()}
        return [WEIGHTS] if (self.folder / WEIGHTS).exists() or not shards else sorted(shards)

    @functools.cached_property
    def tensors(self) -> dict[str, safe_open]:
        """Each tensor's name, and the open file that holds it."""
        files = []
        for name in self._weight_files:
            try:
                files.append(safe_open(self.folder / name, framework="numpy"))
            except (OSError, SafetensorError) as error:
                raise ValueError(f"cannot read {self.folder / name}: {error}") from None
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118

    @functools.cached_property
    def description(self) -> tuple[Transformer, Sources]:
        first, *others = [name for name in _EMBEDDINGS if name in self.tensors] or [""]
        copies = {name for name in others if np.array_equal(self._read(name), self._read(first))}
        return describe(self.settings("config.json", required=True), self.tensors.keys() - copies)

    def _read(self, name: str) -> np.ndarray:
        return self.tensors[name].get_tensor(name)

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
        model = self.description[0]
        ends = self.special_id("eos_token_id", model.eos_ids)
        shape = dataclasses.replace(model.shape, precision=precision)
        return dataclasses.replace(model, shape=shape, eos_ids=tuple(np.ravel(ends).tolist()))

    def special_id(self, name: str, default: Any = None) -> Any:
        """An id, or a list of them, from the generation config or else from config.json."""
        listed = (self.settings(file).get(name) for file in SETTINGS_FILES[1::-1])
        return next((ids for ids in listed if ids is not None), default)

    def weight_bytes(self, dtype: str) -> int:
        """About what `params` takes, from the files' headers."""
        names = {name for stored in self.description[1].values() for name in stored.names}
        shapes = (self.tensors[n].get_slice(n).get_shape() for n in names & self.tensors.keys())
        return sum(map(math.prod, shapes)) * _dtype(dtype).itemsize

    def params(
        self, dtype: str = "float32", place: Callable[[str, np.ndarray], jax.Array] | None = None
    ) -> PyTree:
        """The weights. Matrices take `dtype`; norms and biases stay float32.

        `place(path, value)` puts each on its devices, in place of JAX's first.
        """
        flat = {}
        for path, stored in self.description[1].items():
            for name in stored.names:
                if name not in self.tensors:
                    raise ValueError(f"the checkpoint in {self.folder} lacks the tensor {name}")
            parts = list(map(self._read, stored.names))
            value = np.concatenate(parts) if len(parts) > 1 else parts[0]
            value = value.T if stored.transposed else value
            small = value.ndim == 1 or path.endswith("_bias")
            value = np.ascontiguousarray(value, np.float32 if small else _dtype(dtype))
            flat[path] = place(path, value) if place else jax.device_put(value)
        return traverse_util.unflatten_dict(flat, sep="/")

    def export(self, params: PyTree, prefix: str, folder: Path) -> None:
        """Writes this checkpoint again with other weights, in the layout that it came in."""
        flat = traverse_util.flatten_dict(params, sep="/")
        tensors: dict[str, np.ndarray] = {}
        # The parameters may have a separate head, or lack an embedding, unlike these files.
        sources = {"head": Stored(("lm_head.weight",))} | self.description[1]
        for path, stored in ((p, s) for p, s in sources.items() if p in flat):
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
        if "head" in flat and config.get("model_type") != "t5":  # where it also means a scale
            config["tie_word_embeddings"] = False
        config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
