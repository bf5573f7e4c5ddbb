"""One decoder for every family. They differ in their settings alone."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cpsbs_jax.common.arrays import blocks
from cpsbs_jax.common.history import History, PerInput
from cpsbs_jax.models import attention
from cpsbs_jax.models.architecture import Architecture
from cpsbs_jax.models.attention import Memory, Partial, by_head
from cpsbs_jax.models.layers import Attend, project, run_stack, unfuse
from cpsbs_jax.models.span import HIDDEN, Span
from cpsbs_jax.types import PyTree

QUERY_BLOCK = 512  # of a long input's queries, this many attend at a time


# (the positions of queries [n, 1], of keys [s]) -> which keys each query sees
Sees = Callable[[Array, Array], Array]


class Prompt(NamedTuple):
    """A source or a prompt: ids [S], padded on the right with anything, and their number."""

    ids: Any  # in JAX or NumPy
    length: Any


class _Shared(NamedTuple):
    """Each layer's keys and values, and how many of them count."""

    source: tuple[PerInput, ...] | None  # of the encoder's output
    source_length: Array
    prompt: tuple[PerInput, ...] | None  # after an encoder, of the start tokens alone
    prompt_length: Array


class _Cache(NamedTuple):
    layers: tuple[History, ...]
    coverage: Array | None  # [S]: the last layer's cross-attention so far; padding counts as read


class _Layer(NamedTuple):
    """What one layer attends to, besides the tokens that it is given."""

    source: PerInput | None
    prompt: PerInput | None
    history: History | None
    span: Span


@dataclasses.dataclass(frozen=True)
class Transformer(Architecture):
    """A `Decoder` whose inputs are Prompts."""

    def prefill(
        self, params: PyTree, inputs: Prompt, max_steps: int, filled: int | None = None
    ) -> tuple[_Shared, _Cache, Array]:
        """See `Decoder`. An encoder skips the padding past `filled`, if that is given."""
        shared, hidden, coverage = self._read(params, inputs, filled)
        return shared, self._blank(params, max_steps, coverage), self._logits(params, hidden)[0]

    def prefill_from(
        self, params: PyTree, inputs: Prompt, known: _Shared, start: Array, end: Array, piece: int
    ) -> tuple[_Shared, _Cache, Array]:
        """`prefill` with no encoder and no room, for a prompt whose beginning has been read.

        Args:
            params: The parameters.
            inputs: The prompt, with ids [S].
            known: The `shared` of a prompt of the same S, and of the same first `start` tokens.
            start: Less than the prompt's length.
            end: At least the prompt's length.
            piece: The tokens to read at a time, at most S.
        """
        positions = jnp.arange(inputs.ids.size)

        def read_piece(number: Array, carry: tuple[_Shared, Array]) -> tuple[_Shared, Array]:
            shared, last = carry
            # A piece that would pass the end begins sooner, and reads some tokens again.
            first = jnp.minimum(start + number * piece, positions.size - piece)
            at = first + jnp.arange(piece)

            def attend(layer: _Layer, queries: Array, new: Memory) -> tuple[Array, PerInput]:
                assert layer.prompt is not None
                queries, new = self._place(params, layer, queries, new, at)
                memory = attention.overwrite(layer.prompt.value, by_head(new), first)
                bias = self._bias(params, at, positions, at[:, None] >= positions)
                bias = layer.span.limit(bias, at, positions)
                read = attention.attend(queries, memory, bias, self.shape.precision)[0]
                return read.result(), PerInput(memory)

            x = self._embed_prompt(params, inputs, at)
            hidden, prompt, _ = self._run(params, shared, x, attend)
            is_last = at == inputs.length - 1
            last = jnp.where(is_last.any(), hidden[is_last.argmax()], last)
            return shared._replace(prompt=prompt), last

        shared = known._replace(source_length=inputs.length, prompt_length=inputs.length)
        carry = shared, jnp.zeros(self.shape.width, jnp.float32)
        shared, last = jax.lax.fori_loop(0, -((start - end) // piece), read_piece, carry)
        return shared, self._blank(params, 0, None), self._logits(params, last[None])[0]

    def coverage(self, cache: _Cache) -> Array | None:
        return cache.coverage

    def step(
        self, params: PyTree, shared: _Shared, cache: _Cache, token: Array, t: Array
    ) -> tuple[_Cache, Array]:
        return self.step_embedded(params, shared, cache, self.embedding(params)[token], t)

    def step_embedded(
        self, params: PyTree, shared: _Shared, cache: _Cache, embedded: Array, t: Array
    ) -> tuple[_Cache, Array]:
        at = (shared.prompt_length + t)[None]

        def attend(layer: _Layer, query: Array, memory: Memory) -> tuple[Array, History]:
            def visit(read: Partial, entries: Memory, steps: Array, counted: Array) -> Partial:
                bias = jnp.maximum(self._bias(params, t[None], steps, counted), HIDDEN)
                bias = layer.span.limit(bias, t[None], steps)
                precision = self.shape.precision
                return attention.attend(query, by_head(entries), bias, precision, read)[0]

            assert layer.history is not None
            query, memory = self._place(params, layer, query, memory, at)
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
        return jax.vmap(self.after(params, inputs, tokens.shape[1]))(tokens)

    def after(self, params: PyTree, inputs: Prompt, steps: int) -> Callable[[Array], Array]:
        """Reads the input, and gives the function from one output's tokens [T] to logits [T, V]."""
        shared, first, _ = self._read(params, inputs)
        at = shared.prompt_length + jnp.arange(steps)
        attend = self._attend_all(params, at, jnp.greater_equal, shared.prompt_length)

        def one(tokens: Array) -> Array:
            # Padding may run past the position table, and must not spread NaN from there.
            last = self.max_positions - 1 if self.max_positions else at
            x = self._embed(params, self.embedding(params)[tokens], jnp.minimum(at, last))
            hidden = self._run(params, shared, x, attend)[0]
            logits = self._logits(params, jnp.concatenate([first, hidden[:-1]]))
            return jnp.where((at - 1 <= last)[:, None], logits, jnp.nan)

        return one

    def _blank(self, params: PyTree, steps: int, coverage: Array | None) -> _Cache:
        size = steps, self.shape.kv_heads, self.shape.head_size
        blank = jnp.zeros(size, params["embedding"].dtype)
        return _Cache((History(Memory(blank, blank)),) * self.layers, coverage)

    def _read(
        self, params: PyTree, inputs: Prompt, filled: int | None = None
    ) -> tuple[_Shared, Array, Array | None]:
        """What hypotheses share, the state [1, width] before their first token, its coverage."""
        source, prompt = None, inputs
        if self.encoder_layers:
            source = self._encode(params, inputs, filled or inputs.ids.size)
            prompt = Prompt(jnp.array(self.start_ids, jnp.int32), jnp.int32(len(self.start_ids)))
        shared = _Shared(source, inputs.length, None, prompt.length)
        at = jnp.arange(prompt.ids.size)
        attend = self._attend_all(params, at, jnp.greater_equal, prompt.length)
        x = self._embed_prompt(params, prompt, at)
        hidden, memories, looked = self._run(params, shared, x, attend)
        padding = jnp.arange(inputs.ids.size) >= inputs.length
        coverage = looked[-1][-1] + padding if source else None
        shared = shared._replace(prompt=tuple(map(PerInput, memories)))
        return shared, hidden[prompt.length - 1][None], coverage

    def _encode(self, params: PyTree, inputs: Prompt, filled: int) -> tuple[PerInput, ...]:
        shape, at = self.shape, jnp.arange(filled)
        attend = self._attend_all(
            params, at, lambda _, keys: keys < inputs.length, inputs.length, "encoder"
        )
        layers = [_Layer(None, None, None, Span())] * self.encoder_layers
        x = self._embed_prompt(params, inputs, at, "encoder")
        x = run_stack(shape, params["encoder"], x, layers, attend)[0]

        def memory(layer: str) -> PerInput:
            both = project(params["cross_memory"][layer], x, shape.precision)
            both += params["cross_bias"][layer] if shape.cross_bias else 0
            both = jnp.pad(both, [(0, inputs.ids.size - filled), (0, 0)])
            keys, values = (
                part.reshape(-1, shape.kv_heads, shape.head_size).astype(params["embedding"].dtype)
                for part in unfuse(both, shape.qkv_sizes[1:], shape.head_groups)
            )
            return PerInput(by_head(Memory(keys, values)))

        return tuple(memory(str(layer)) for layer in range(self.layers))

    def _run(
        self,
        params: PyTree,
        shared: _Shared,
        x: Array,
        attend: Attend,
        histories: tuple[History, ...] | None = None,
    ) -> tuple[Array, tuple, tuple]:
        """The decoder's stack on x [n, width]."""

        def read_source(source: Memory, per_row: tuple[Array, Array]) -> tuple[Array, Array]:
            queries, length = per_row
            bias = jnp.where(jnp.arange(source.keys.shape[2]) < length, 0, -jnp.inf)
            read, shares = attention.attend(queries, source, bias, self.shape.precision)
            return read.result(), (shares / read.total[..., None]).mean(axis=1)

        def cross(layer: _Layer, queries: Array) -> tuple[Array, Array]:
            assert layer.source is not None
            per_row = queries * self.query_scale, shared.source_length
            return layer.source.read(read_source, per_row)

        parts = (part or [None] * self.layers for part in (shared.source, shared.prompt, histories))
        spans = itertools.islice(itertools.cycle(self.spans), self.layers)
        layers = [_Layer(*layer) for layer in zip(*parts, spans, strict=True)]
        return run_stack(
            self.shape, params["decoder"], x, layers, attend, cross if shared.source else None
        )

    def _embed_prompt(
        self, params: PyTree, prompt: Prompt, at: Array, side: str = "decoder"
    ) -> Array:
        """The first layer's input at the prompt's positions `at` [n]."""
        ids, at = (jnp.where(at < prompt.length, x, 0) for x in (jnp.asarray(prompt.ids)[at], at))
        return self._embed(params, self.embedding(params, side).at[ids].get(mode="fill"), at, side)

    def _attend_all(
        self, params: PyTree, at: Array, sees: Sees, prompt_length: Array, side: str = "decoder"
    ) -> Attend:
        """Attention among the tokens at the positions `at` [n], and to any prompt before them."""

        def bias_of(query_at: Array) -> Array:
            return self._bias(params, query_at, at, sees(query_at[:, None], at), side)

        # A short input's bias is made once for all layers. A long one's would fill the memory.
        whole_bias = bias_of(at) if len(at) <= 2 * QUERY_BLOCK else None

        def attend(layer: _Layer, queries: Array, memory: Memory) -> tuple[Array, Memory]:
            queries, memory = self._place(params, layer, queries, memory, at)
            memory = by_head(memory)

            def read(queries: Array, query_at: Array, bias: Array) -> Array:
                bias, earlier = layer.span.limit(bias, query_at, at), None
                if layer.prompt is not None:
                    earlier = self._attend_prompt(params, layer, prompt_length, queries, query_at)
                precision = self.shape.precision
                return attention.attend(queries, memory, bias, precision, earlier)[0].result()

            def read_block(rows: Array) -> Array:
                return read(queries[rows], at[rows], bias_of(at[rows]))

            if whole_bias is not None:
                return read(queries, at, whole_bias), memory
            rows = blocks(jnp.arange(len(at)), QUERY_BLOCK, 0)
            return jnp.concatenate(jax.lax.map(read_block, rows))[: len(at)], memory

        return attend

    def _attend_prompt(
        self, params: PyTree, layer: _Layer, length: Array, queries: Array, at: Array
    ) -> Partial:
        def read_prompt(prompt: Memory, per_row: tuple[Array, Array, Array]) -> Partial:
            queries, at, length = per_row
            keys = jnp.arange(prompt.keys.shape[2])
            bias = layer.span.limit(self._bias(params, at, keys, keys < length), at, keys)
            return attention.attend(queries, prompt, bias, self.shape.precision)[0]

        assert layer.prompt is not None
        return layer.prompt.read(read_prompt, (queries, at, length))

    def _place(
        self, params: PyTree, layer: _Layer, queries: Array, memory: Memory, at: Array
    ) -> tuple[Array, Memory]:
        """Queries and memory at their positions, with the memory in the weights' type."""
        keys, dtype = memory.keys, params["embedding"].dtype
        if self.positions == "rotary":
            queries, keys = layer.span.rotate(queries, at), layer.span.rotate(keys, at)
        return queries * self.query_scale, Memory(keys.astype(dtype), memory.values.astype(dtype))
