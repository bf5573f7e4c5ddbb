"""python -m benchmarks.rounding MODEL FOLDER

Saves a checkpoint with its layers' weights rounded to 8 bits, with a scale for each block of 32.
They are stored as float32, and the embeddings, the norms and the biases stay as they are.
"""

import sys
from pathlib import Path

import numpy as np
from flax import traverse_util

from cpsbs_jax.models.checkpoint import Checkpoint

_BLOCK, _LARGEST = 32, 127
_LAYERS = "encoder", "decoder", "cross_memory"


def rounded(kernel: np.ndarray) -> np.ndarray:
    """A matrix [out, in], each of whose rows is cut into blocks."""
    rows, columns = kernel.shape
    blocks = np.pad(kernel, [(0, 0), (0, -columns % _BLOCK)]).reshape(rows, -1, _BLOCK)
    scale = np.abs(blocks).max(axis=2, keepdims=True) / _LARGEST
    steps = np.round(blocks / np.where(scale > 0, scale, 1))
    return (steps * scale).reshape(rows, -1)[:, :columns]


def save_rounded(name: str, folder: Path) -> Path:
    """A folder that is there already is left as it is."""
    if not (folder / "config.json").exists():  # the last file to be written
        checkpoint = Checkpoint.find(name)
        weights = traverse_util.flatten_dict(checkpoint.params())
        for path, value in weights.items():
            if path[0] in _LAYERS and value.ndim == 2 and not path[-1].endswith("_bias"):
                weights[path] = rounded(np.asarray(value))
        folder.mkdir(parents=True, exist_ok=True)
        checkpoint.export(traverse_util.unflatten_dict(weights), checkpoint.prefix, folder)
    return folder


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: {__doc__}")
    save_rounded(sys.argv[1], Path(sys.argv[2]))
