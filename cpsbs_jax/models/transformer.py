"""One decoder for every family. They differ in their settings alone."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.history import History
from cpsbs_jax.models import attention
from cpsbs_jax.models.architecture import Architecture
from cpsbs_jax.models.attention import Memory, Partial, by_head
from cpsbs_jax.models.layers import Attend, project, run_stack
from cpsbs_jax.models.span import HIDDEN, Span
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
    prompt: tuple[Memory, ...] | None  # after an encoder, of the start tokens alone
    prompt_length: Array


class _Cache(NamedTuple):
    layers: tuple[History, ...]
    coverage: Array | None  # [S]: the last layer's cross-attention so far; padding counts as read


class _Layer(NamedTuple):
    """What one layer attends to, besides the tokens that it is given."""

    source: Memory | None
    prompt: Memory | None
    history: History | None
    span: Span


@dataclasses.dataclass(frozen=True)
class Transformer(Architecture):
    """A `Decoder` whose inputs are Prompts."""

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

    def step_embedded(
        self, params: PyTree, shared: _Shared, cache: Any, embedded: Array, t: Array
    ) -> tuple[Any, Array]:
        at = (shared.prompt_length + t)[None]

        def attend(layer: _Layer, query: Array, memory: Memory) -> tuple[Array, History]:
            def visit(read: Partial, entries: Memory, steps: Array, counted: Array) -> Partial:
                bias = jnp.maximum(self._bias(params, t[None], steps, counted), HIDDEN)
                bias = layer.span.limit(bias, t[None], steps)
                part = attention.attend(query, by_head(entries), bias, self.shape.precision)[0]
                return read.merge(part)

            assert layer.history is not None
            query, memory = self._place(layer, query, memory, at)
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
            prompt = Prompt(jnp.array(self.start_ids), jnp.int32(len(self.start_ids)))
        shared = _Shared(source, inputs.length, None, prompt.length)
        at = jnp.arange(prompt.ids.size)
        attend = self._attend_all(params, at, at <= at[:, None], prompt.length)
        hidden, memory, looked = self._run(
            params, shared, self._embed_prompt(params, prompt), attend
        )
        padding = jnp.arange(inputs.ids.size) >= inputs.length
        coverage = looked[-1][-1] + padding if source else None
        return shared._replace(prompt=memory), hidden[prompt.length - 1][None], coverage

    def _encode(self, params: PyTree, inputs: Prompt) -> tuple[Memory, ...]:
        shape, at = self.shape, jnp.arange(inputs.ids.size)
        attend = self._attend_all(params, at, at < inputs.length, inputs.length, "encoder")
        layers = [_Layer(None, None, None, Span())] * self.encoder_layers
        x = self._embed_prompt(params, inputs, "encoder")
        x = run_stack(shape, params["encoder"], x, layers, attend)[0]

        def memory(layer: str) -> Memory:
            both = project(params["cross_memory"][layer], x, shape.precision)
            both += params["cross_bias"][layer] if shape.cross_bias else 0
            both = both.reshape(at.size, 2, shape.kv_heads, shape.head_size)
            return by_head(Memory(both[:, 0], both[:, 1]))

        return tuple(memory(str(layer)) for layer in range(self.layers))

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
        spans = itertools.islice(itertools.cycle(self.spans), self.layers)
        layers = [_Layer(*layer) for layer in zip(*parts, spans, strict=True)]
        return run_stack(
            self.shape, params["decoder"], x, layers, attend, cross if shared.source else None
        )

    def _embed_prompt(self, params: PyTree, prompt: Prompt, side: str = "decoder") -> Array:
        at = jnp.arange(prompt.ids.size)
        ids, at = (jnp.where(at < prompt.length, x, 0) for x in (prompt.ids, at))
        return self._embed(params, self.embedding(params, side).at[ids].get(mode="fill"), at, side)

    def _attend_all(
        self, params: PyTree, at: Array, visible: Array, prompt_length: Array, side: str = "decoder"
    ) -> Attend:
        """Attention among n tokens, with visible [n, n] or [n], and to any prompt before them."""
        in_blocks = len(at) > 2 * QUERY_BLOCK and len(at) % QUERY_BLOCK == 0
        # A short input's bias is made once for all layers. A long one's would fill the memory.
        whole_bias = None if in_blocks else self._bias(params, at, at, visible, side)

        def attend(layer: _Layer, queries: Array, memory: Memory) -> tuple[Array, Memory]:
            queries, memory = self._place(layer, queries, memory, at)
            memory = by_head(memory)

            def read(queries: Array, own_at: Array, bias: Array) -> Array:
                bias = layer.span.limit(bias, own_at, at)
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
        bias = layer.span.limit(self._bias(params, at, keys, keys < length), at, keys)
        return attention.attend(queries, layer.prompt, bias, self.shape.precision)[0]

    def _place(
        self, layer: _Layer, queries: Array, memory: Memory, at: Array
    ) -> tuple[Array, Memory]:
        if self.positions == "rotary":
            queries = layer.span.rotate(queries, at)
            memory = memory._replace(keys=layer.span.rotate(memory.keys, at))
        return queries * self.query_scale, memory
