"""A T5 checkpoint of a few thousand random weights, and a synthetic task in its words."""

import json
from pathlib import Path

import jax
import numpy as np
import tokenizers
from flax import traverse_util
from safetensors.numpy import save_file

from cpsbs_jax.models.families import describe

WORDS = tuple("abcdefghijkl")
_CONTROLS = ("<pad>", "</s>", "<unk>")


def write_checkpoint(
    folder: Path, seed: int = 0, width: int = 16, layers: int = 1, **sizes: int
) -> Path:
    """`sizes` are further entries of its config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {word: i for i, word in enumerate(_CONTROLS + WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_CONTROLS))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "t5",
        "vocab_size": len(vocabulary),
        "d_model": width,
        "d_kv": width // 4,
        "d_ff": 2 * width,
        "num_heads": 4,
        "num_layers": layers,
        "scale_decoder_outputs": False,
    } | sizes
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    model, sources = describe(config, ())
    shapes = traverse_util.flatten_dict(jax.eval_shape(model.init, jax.random.key(0)), sep="/")
    rng = np.random.default_rng(seed)
    tensors: dict[str, np.ndarray] = {}
    for path, stored in sources.items():
        shape = shapes[path].shape
        value = rng.normal(size=shape) / shape[-1] ** 0.5 if len(shape) > 1 else np.ones(shape)
        parts = np.split(value.astype(np.float32), len(stored.names))
        tensors |= dict(zip(stored.names, parts, strict=True))
    save_file(tensors, folder / "model.safetensors")
    return folder


def pairs(count: int, seed: int = 0) -> tuple[list[str], list[str]]:
    """Sources of 4 to 8 distinct words. A target has their successors in the alphabet, sorted."""
    rng = np.random.default_rng(seed)
    sources, targets = [], []
    for _ in range(count):
        words = rng.permutation(len(WORDS))[: rng.integers(4, 9)]
        sources.append(" ".join(WORDS[i] for i in words))
        targets.append(" ".join(sorted(WORDS[(i + 1) % len(WORDS)] for i in words)))
    return sources, targets
