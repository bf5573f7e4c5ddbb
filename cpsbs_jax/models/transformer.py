"""One decoder for T5, GPT-2 and the Llama family, which differ in their settings alone."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.history import History
from cpsbs_jax.models import attention
from cpsbs_jax.models.attention import Memory, Partial, by_head
from cpsbs_jax.models.layers import Attend, Shape, init_stack, project, run_stack
from cpsbs_jax.types import PyTree

QUERY_BLOCK = 512  # of a long input's queries, this many attend at a time


class Prompt(NamedTuple):
    """A source or a prompt: ids [S], padded on the right with anything, and their number."""

    ids: Any  # in JAX or NumPy
    length: Any


class _Shared(NamedTuple):
    """Each layer's keys and values, and how many of them count."""

    source: tuple[Memory, ...] | None  # of the encoder's output
    source_length: Array
    prompt: tuple[Memory, ...] | None  # after an encoder, of the start token alone
    prompt_length: Array


class _Cache(NamedTuple):
    layers: tuple[History, ...]
    coverage: Array | None  # [S]: the last layer's cross-attention so far; padding counts as read


class _Layer(NamedTuple):
    """What one layer attends to, besides the tokens that it is given."""

    source: Memory | None
    prompt: Memory | None
    history: History | None


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A pre-norm Transformer, with an encoder if `encoder_layers` is not 0. Inputs are Prompts."""

    shape: Shape
    vocabulary: int
    layers: int
    eos_ids: tuple[int, ...]
    positions: Literal["relative", "rotary", "learned"]
    encoder_layers: int = 0
    start_id: int = 0
    max_positions: int | None = None
    buckets: int = 32
    bucket_reach: int = 128
    rope_theta: float = 10_000.0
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
        if self.positions == "learned":
            params["positions"] = normal(self.max_positions or 0, shape.width)
        if self.positions == "relative":
            for side in {"encoder", "decoder"} & params.keys():
                params[f"{side}_bias"] = jnp.zeros((self.buckets, shape.heads))
        return params

    def prefill(self, params: PyTree, inputs: Prompt, max_steps: int) -> tuple[Any, Any, Array]:
        shared, hidden, coverage = self._read(params, inputs)
        blank = jnp.zeros((max_steps, self.shape.kv_heads, self.shape.head_size), jnp.float32)
        cache = _Cache((History(Memory(blank, blank)),) * self.layers, coverage)
        return shared, cache, self._logits(params, hidden)[0]

    def coverage(self, cache: _Cache) -> Array | None:
        return cache.coverage

    def step(
        self, params: PyTree, shared: _Shared, cache: Any, token: Array, t: Array
    ) -> tuple[Any, Array]:
        return self.step_embedded(params, shared, cache, self.embedding(params)[token], t)

    def embedding(self, params: PyTree) -> Array:
        """The table [V, width] whose rows, or mixtures of them, `step_embedded` takes."""
        return params.get("decoder_embedding", params["embedding"])

    def step_embedded(
        self, params: PyTree, shared: _Shared, cache: Any, embedded: Array, t: Array
    ) -> tuple[Any, Array]:
        at = (shared.prompt_length + t)[None]

        def attend(layer: _Layer, query: Array, memory: Memory) -> tuple[Array, History]:
            def visit(read: Partial, entries: Memory, steps: Array, counted: Array) -> Partial:
                # A lower bound in place of −inf, as a block may have no entry that counts.
                bias = jnp.maximum(self._bias(params, t[None], steps, counted), -1e30)
                part = attention.attend(query, by_head(entries), bias, self.shape.precision)[0]
                return read.merge(part)

            assert layer.history is not None
            query, memory = self._place(query, memory, at)
            read = self._attend_prompt(params, layer, shared.prompt_length, query, at)
            read = visit(read, memory, t[None], jnp.ones(1, bool))
            entry = Memory(memory.keys[0], memory.values[0])
            return layer.history.fold(t, visit, read).result(), layer.history.write(t, entry)

        x = self._embed(params, embedded[None], at)
        hidden, histories, looked = self._run(params, shared, x, attend, cache.layers)
        coverage = None if cache.coverage is None else cache.coverage + looked[-1][0]
        return _Cache(histories, coverage), self._logits(params, hidden)[0]

    def forward(self, params: PyTree, inputs: Prompt, tokens: Array) -> Array:
        """The logits [n, T, V] before each of tokens [n, T], in one parallel pass."""
        shared, first, _ = self._read(params, inputs)
        at = shared.prompt_length + jnp.arange(tokens.shape[1])
        attend = self._attend_all(params, at, at <= at[:, None], shared.prompt_length)

        def one(tokens: Array) -> Array:
            # Padding may run past the position table, and must not spread NaN from there.
            last = self.max_positions - 1 if self.max_positions else at
            x = self._embed(params, self.embedding(params)[tokens], jnp.minimum(at, last))
            hidden = self._run(params, shared, x, attend)[0]
            logits = self._logits(params, jnp.concatenate([first, hidden[:-1]]))
            return jnp.where((at - 1 <= last)[:, None], logits, jnp.nan)

        return jax.vmap(one)(tokens)

    def _read(self, params: PyTree, inputs: Prompt) -> tuple[_Shared, Array, Array | None]:
        """What hypotheses share, the state [1, width] before their first token, its coverage."""
        source, prompt = None, inputs
        if self.encoder_layers:
            source = self._encode(params, inputs)
            prompt = Prompt(jnp.array([self.start_id]), jnp.int32(1))
        shared = _Shared(source, inputs.length, None, prompt.length)
        at = jnp.arange(prompt.ids.size)
        attend = self._attend_all(params, at, at <= at[:, None], prompt.length)
        hidden, memory, looked = self._run(
            params, shared, self._embed_prompt(params, prompt, self.embedding(params)), attend
        )
        padding = jnp.arange(inputs.ids.size) >= inputs.length
        coverage = looked[-1][0] + padding if source else None
        return shared._replace(prompt=memory), hidden[prompt.length - 1][None], coverage

    def _encode(self, params: PyTree, inputs: Prompt) -> tuple[Memory, ...]:
        shape, at = self.shape, jnp.arange(inputs.ids.size)
        attend = self._attend_all(params, at, at < inputs.length, inputs.length, "encoder")
        layers = [_Layer(None, None, None)] * self.encoder_layers
        x = self._embed_prompt(params, inputs, params.get("encoder_embedding", params["embedding"]))
        x = run_stack(shape, params["encoder"], x, layers, attend)[0]
        kernels = (params["cross_memory"][str(layer)] for layer in range(self.layers))
        size = (at.size, 2, shape.kv_heads, shape.head_size)
        both = (project(kernel, x, shape.precision).reshape(size) for kernel in kernels)
        return tuple(by_head(Memory(layer[:, 0], layer[:, 1])) for layer in both)

    def _run(
        self, params: PyTree, shared: _Shared, x: Array, attend: Attend, cache: Any = None
    ) -> tuple[Array, tuple, tuple]:
        """The decoder's stack on x [n, width]."""

        def cross(layer: _Layer, queries: Array) -> tuple[Array, Array]:
            assert layer.source is not None
            visible = jnp.arange(layer.source.keys.shape[2]) < shared.source_length
            bias = jnp.where(visible, 0, -jnp.inf)
            read, shares = attention.attend(
                queries * self.query_scale, layer.source, bias, self.shape.precision
            )
            return read.result(), (shares / read.total[..., None]).mean(axis=1)

        parts = (part or [None] * self.layers for part in (shared.source, shared.prompt, cache))
        layers = [_Layer(*layer) for layer in zip(*parts, strict=True)]
        return run_stack(
            self.shape, params["decoder"], x, layers, attend, cross if shared.source else None
        )

    def _embed_prompt(self, params: PyTree, prompt: Prompt, table: Array) -> Array:
        at = jnp.arange(prompt.ids.size)
        ids, at = (jnp.where(at < prompt.length, x, 0) for x in (prompt.ids, at))
        return self._embed(params, table.at[ids].get(mode="fill"), at)

    def _embed(self, params: PyTree, embedded: Array, at: Array) -> Array:
        x = embedded.astype(jnp.float32)
        if self.positions == "learned":
            x += params["positions"][at]
        # Past the model's positions the run fails on NaN; an index would be clamped in silence.
        return (
            jnp.where((at < self.max_positions)[:, None], x, jnp.nan) if self.max_positions else x
        )

    def _attend_all(
        self, params: PyTree, at: Array, visible: Array, prompt_length: Array, side: str = "decoder"
    ) -> Attend:
        """Attention among n tokens, with visible [n, n] or [n], and to any prompt before them."""
        in_blocks = len(at) > 2 * QUERY_BLOCK and len(at) % QUERY_BLOCK == 0
        # A short input's bias is made once for all layers. A long one's would fill the memory.
        whole_bias = None if in_blocks else self._bias(params, at, at, visible, side)

        def attend(layer: _Layer, queries: Array, memory: Memory) -> tuple[Array, Memory]:
            queries, memory = self._place(queries, memory, at)
            memory = by_head(memory)

            def read(queries: Array, own_at: Array, bias: Array) -> Array:
                part = attention.attend(queries, memory, bias, self.shape.precision)[0]
                if layer.prompt is not None:
                    earlier = self._attend_prompt(params, layer, prompt_length, queries, own_at)
                    part = part.merge(earlier)
                return part.result()

            def read_block(rows: Array) -> Array:
                seen = visible[rows] if visible.ndim == 2 else visible
                return read(queries[rows], at[rows], self._bias(params, at[rows], at, seen, side))

            if whole_bias is not None:
                return read(queries, at, whole_bias), memory
            blocks = jax.lax.map(read_block, jnp.arange(len(at)).reshape(-1, QUERY_BLOCK))
            return blocks.reshape(queries.shape), memory

        return attend

    def _attend_prompt(
        self, params: PyTree, layer: _Layer, length: Array, queries: Array, at: Array
    ) -> Partial:
        assert layer.prompt is not None
        keys = jnp.arange(layer.prompt.keys.shape[2])
        bias = self._bias(params, at, keys, keys < length)
        return attention.attend(queries, layer.prompt, bias, self.shape.precision)[0]

    def _place(self, queries: Array, memory: Memory, at: Array) -> tuple[Array, Memory]:
        if self.positions == "rotary":
            queries = attention.rotate(queries, at, self.rope_theta)
            memory = memory._replace(keys=attention.rotate(memory.keys, at, self.rope_theta))
        return queries * self.query_scale, memory

    def _bias(
        self, params: PyTree, queries: Array, keys: Array, visible: Array, side: str = "decoder"
    ) -> Array:
        """The bias [n, heads or 1, s] between positions, with −inf where `visible` is False."""
        offset = keys - queries[:, None]
        bias = jnp.zeros((*offset.shape, 1), jnp.float32)
        if self.positions == "relative":
            both_ways = side == "encoder"
            bucket = attention.relative_bucket(offset, self.buckets, self.bucket_reach, both_ways)
            bias = params[f"{side}_bias"][bucket].astype(jnp.float32)
        return jnp.where(visible[..., None], bias, -jnp.inf).swapaxes(1, 2)

    def _logits(self, params: PyTree, hidden: Array) -> Array:
        head = params.get("head", params["embedding"])
        return project(head, hidden * self.output_scale, self.shape.precision)
