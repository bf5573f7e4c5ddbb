"""Our samplers beside transformers' `generate`, on one device, at the shapes of a 1.5B model."""

import functools
import importlib.util
from typing import NamedTuple

import jax
import numpy as np
import tokenizers

import cpsbs_jax
from benchmarks.measuring import Row, in_fresh_process, timed
from benchmarks.shapes import QWEN_1_5B, random_params

K = 16
_METHODS = "pivotal", "cpsbs"


class Work(NamedTuple):
    inputs: int
    prompt_tokens: int
    steps: int

    def prompts(self) -> list[list[int]]:
        size = self.inputs, self.prompt_tokens
        return np.random.default_rng(0).integers(QWEN_1_5B.vocabulary, size=size).tolist()


# The CPU's share only shows that the comparison runs.
ON_CPU, ON_ACCELERATOR = Work(1, 32, 4), Work(32, 128, 256)


def compare(platform: str) -> list[Row]:
    """Both have random weights in bfloat16, and make K rows for each input, with no end token."""
    work = ON_CPU if platform == "cpu" else ON_ACCELERATOR
    rows = [
        {"system": method, **work._asdict(), "seconds": seconds}
        for method, seconds in in_fresh_process(_ours, work).items()
    ]
    peer = in_fresh_process(_generate, work, platform)
    if isinstance(peer, str):
        return [*rows, {"system": "generate", "not run": peer}]
    rows.append({"system": "generate", **work._asdict(), "seconds": peer})
    return [row | {"times as fast as generate": peer / row["seconds"]} for row in rows]


def _ours(work: Work) -> dict[str, float]:
    params = jax.jit(random_params, static_argnums=0)(QWEN_1_5B)
    words = {str(token): token for token in range(QWEN_1_5B.vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    model = cpsbs_jax.from_flax(QWEN_1_5B, params, tokenizer)
    seconds = {}
    for method in _METHODS:
        call = functools.partial(
            cpsbs_jax.sample, model, work.prompts(), method=method, k=K, max_new_tokens=work.steps
        )
        call()  # compiles
        seconds[method] = timed(call)[0]
    return seconds


def _generate(work: Work, platform: str) -> float | str:
    """Its seconds, or why it cannot run on the device that JAX has."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return "it needs the transformers extra"
    import torch
    import transformers

    if platform != "cpu" and not torch.cuda.is_available():
        return f"this PyTorch cannot use the {platform}"
    shape, device = QWEN_1_5B.shape, "cpu" if platform == "cpu" else "cuda"
    config = transformers.Qwen2Config.from_dict(
        {
            "vocab_size": QWEN_1_5B.vocabulary,
            "num_hidden_layers": QWEN_1_5B.layers,
            "hidden_size": shape.width,
            "intermediate_size": shape.hidden,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "tie_word_embeddings": True,
        }
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.tensor(work.prompts())

    def call() -> None:
        how = {"do_sample": True, "top_k": 0, "num_return_sequences": K}
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, max_new_tokens=work.steps, **how).cpu()

    call()  # warms up
    return timed(call)[0]
