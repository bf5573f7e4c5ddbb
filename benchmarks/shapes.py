"""The shapes of public models, for benchmarks that need no weights. None has an end token."""

import jax
import jax.numpy as jnp

from cpsbs_jax.models.layers import Shape
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.types import PyTree

T5_SMALL = Transformer(Shape(512, 8, 8, 64, 2048), 32128, 6, (), "relative", encoder_layers=6)
QWEN_1_5B = Transformer(
    Shape(1536, 12, 2, 128, 8960, "silu", gated=True, qkv_bias=True),
    vocabulary=151_936,
    layers=28,
    eos_ids=(),
    positions="rotary",
    query_scale=128**-0.5,
)
LLAMA_70B = Transformer(
    Shape(8192, 64, 8, 128, 28_672, "silu", gated=True),
    vocabulary=128_256,
    layers=80,
    eos_ids=(),
    positions="rotary",
    query_scale=128**-0.5,
)


def random_params(model: Transformer, dtype: str = "bfloat16") -> PyTree:
    """As a checkpoint's are loaded: matrices in `dtype`, and the rest in float32."""
    params = model.init(jax.random.key(0))
    if model is LLAMA_70B:  # its head is not tied
        params["head"] = params["embedding"]
    return jax.tree.map(lambda x: x.astype(dtype if x.ndim == 2 else jnp.float32), params)
