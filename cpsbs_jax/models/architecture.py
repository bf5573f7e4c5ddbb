"""A Transformer's settings, and the parts that they decide: embeddings, positions and the head."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.models.attention import relative_bucket
from cpsbs_jax.models.layers import Shape, init_stack, project
from cpsbs_jax.models.span import Span
from cpsbs_jax.types import PyTree


@dataclasses.dataclass(frozen=True)
class Architecture:
    """It has an encoder if `encoder_layers` is not 0."""

    shape: Shape
    vocabulary: int
    layers: int
    eos_ids: tuple[int, ...]
    positions: Literal["relative", "rotary", "learned", "sinusoidal"]
    encoder_layers: int = 0
    start_ids: tuple[int, ...] = (0,)  # after an encoder, what every output follows
    max_positions: int | None = None  # with an encoder, each side has this many
    first_position: int = 0
    buckets: int = 32
    bucket_reach: int = 128
    spans: tuple[Span, ...] = (Span(),)  # the decoder's layers take them in turn
    input_scale: float = 1.0
    query_scale: float = 1.0
    output_scale: float = 1.0

    def init(self, key: Array) -> PyTree:
        """Random parameters, with the head tied to the embedding."""
        shape, keys = self.shape, iter(jax.random.split(key, 6 + self.layers))

        def normal(*size: int) -> Array:
            return jax.random.normal(next(keys), size) / size[-1] ** 0.5

        params = {
            "embedding": normal(self.vocabulary, shape.width),
            "decoder": init_stack(next(keys), shape, self.layers, self.encoder_layers > 0),
        }
        if self.encoder_layers:
            params["encoder"] = init_stack(next(keys), shape, self.encoder_layers, False)
            size = 2 * shape.kv_heads * shape.head_size
            params["cross_memory"] = {str(i): normal(size, shape.width) for i in range(self.layers)}
            if shape.cross_bias:
                params["cross_bias"] = {str(i): jnp.zeros(size) for i in range(self.layers)}
        if self.positions == "learned":
            rows = self.first_position + (self.max_positions or 0)
            params["positions"] = normal(rows, shape.width)
            if self.encoder_layers:
                params["encoder_positions"] = normal(rows, shape.width)
        if self.positions == "relative":
            for side in {"encoder", "decoder"} & params.keys():
                params[f"{side}_bias"] = jnp.zeros((self.buckets, shape.heads))
        return params

    def embedding(self, params: PyTree, side: str = "decoder") -> Array:
        """The table [V, width] whose rows, or mixtures of them, `step_embedded` takes."""
        return params.get(f"{side}_embedding", params["embedding"])

    def _embed(self, params: PyTree, embedded: Array, at: Array, side: str = "decoder") -> Array:
        """Rows [n, width] of the embedding, at the positions [n], as the first layer's input."""
        x = embedded.astype(jnp.float32) * self.input_scale
        if self.positions == "learned":
            x += params.get(f"{side}_positions", params["positions"])[self.first_position + at]
        if self.positions == "sinusoidal":
            frequencies = np.geomspace(1, 1e-4, self.shape.width // 2, dtype=np.float32)
            angles = (self.first_position + at)[:, None] * frequencies
            x += jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
        if self.max_positions is None:
            return x
        # Past the model's positions a run fails on NaN; an index would be clamped in silence.
        return jnp.where((at < self.max_positions)[:, None], x, jnp.nan)

    def _bias(
        self, params: PyTree, queries: Array, keys: Array, visible: Array, side: str = "decoder"
    ) -> Array:
        """The bias [n, heads or 1, s] between positions, with −inf where `visible` is False."""
        offset = keys - queries[:, None]
        bias = jnp.zeros((*offset.shape, 1), jnp.float32)
        if self.positions == "relative":
            bucket = relative_bucket(offset, self.buckets, self.bucket_reach, side == "encoder")
            bias = params[f"{side}_bias"][bucket].astype(jnp.float32)
        return jnp.where(visible[..., None], bias, -jnp.inf).swapaxes(1, 2)

    def _logits(self, params: PyTree, hidden: Array) -> Array:
        head = params.get("head", params["embedding"])
        logits = project(head, hidden * self.output_scale, self.shape.precision)
        return logits + params["logit_bias"] if "logit_bias" in params else logits
