"""Reads prompts a few at a time, and reads only once a start that they share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.common.kept import program
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices
from cpsbs_jax.engines.flax.padding import SHORTEST, pad, padded_length
from cpsbs_jax.engines.flax.shards import shared_specs
from cpsbs_jax.models.transformer import Prompt, Transformer
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.lanes import Prefilled, prefill_shapes
from cpsbs_jax.types import Decoder, PyTree

Ids = Sequence[int]
# The most pairs of a query and a key in one piece, which bounds attention's scores.
PAIRS_IN_PIECE = 1 << 23


def reads_in_pieces(decoder: Decoder) -> bool:
    """Whether it is one of our causal models, where a token's keys depend on no later token."""
    return type(decoder) is Transformer and not decoder.encoder_layers


def common_start(prompts: Sequence[Ids]) -> Ids:
    """What all begin with, short of the last token of any: that one gives the first logits."""
    # In a dictionary's order, what the first and the last share is shared by all between them.
    first, last = min(map(list, prompts)), max(map(list, prompts))
    return first[: min(_tokens_alike(first, last), min(map(len, prompts)) - 1)]


def _tokens_alike(one: Ids, other: Ids) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class Reader:
    """Prefills whole prompts that are padded to `length`, for any decoder."""

    def __init__(self, decoder: Decoder, params: PyTree, devices: Devices, length: int, steps: int):
        self._decoder, self._params, self._devices = decoder, params, devices
        self._length, self._steps = length, steps
        self.one = prefill_shapes(decoder, params, pad([[]], length), steps)

    def at_once(self, lanes: int) -> int:
        """How many prompts a team reads together. That many of its lanes may wait, free."""
        return max(min(math.ceil(lanes / 4), self._most_at_once()), 1)

    def _most_at_once(self) -> int:
        return tuning().tokens_read // self._length

    def read(self, prompts: Sequence[Ids], upcoming: Sequence[Ids]) -> Prefilled:
        """The `prompts` of every team, side by side. The `upcoming` ones will be read next."""
        # Our encoders skip most of the padding.
        is_ours = type(self._decoder) is Transformer
        filled = padded_length(max(map(len, prompts)), SHORTEST // 2) if is_ours else None
        fixed = self._decoder, self._devices, self._steps, filled
        return _read_whole(*fixed, self._params, self._padded(prompts))

    def _padded(self, prompts: Sequence[Ids]) -> Prompt:
        return self._devices.place(pad(prompts, self._length), BY_TEAM)


class _Start(NamedTuple):
    """Tokens that have been read."""

    ids: Ids
    shared: PyTree  # [teams, ...]


class PieceReader(Reader):
    """For `reads_in_pieces`. It keeps the whole job's common start, and the latest longer one."""

    def __init__(
        self, decoder: Decoder, params: PyTree, devices: Devices, length: int, job_start: Ids
    ):
        super().__init__(decoder, params, devices, length, steps=1)
        specs = jax.tree.map(devices.sharding, shared_specs(devices, self.one.shared))
        blank = jax.tree.map(
            lambda x, where: jnp.zeros((devices.teams, *x.shape), x.dtype, device=where),
            self.one.shared,
            specs,
        )
        self._start = self._longer(_Start([], blank), job_start)

    def _most_at_once(self) -> int:
        return self._tokens_at_once() // SHORTEST

    def _tokens_at_once(self) -> int:
        return min(tuning().tokens_read, PAIRS_IN_PIECE // self._length)

    def read(self, prompts: Sequence[Ids], upcoming: Sequence[Ids]) -> Prefilled:
        if upcoming or len(prompts) > 1:
            self._start = self._longer(self._start, common_start([*prompts, *upcoming[:1]]))
        return self._read_after(self._start, prompts)

    def _longer(self, start: _Start, ids: Ids) -> _Start:
        """The start `ids`, if it adds enough to `start` to be worth a pass over the weights."""
        if len(ids) - _tokens_alike(start.ids, ids) < SHORTEST:
            return start
        return _Start(ids, self._read_after(start, [ids] * self._devices.teams).shared)

    def _read_after(self, start: _Start, prompts: Sequence[Ids]) -> Prefilled:
        in_team = len(prompts) // self._devices.teams
        piece = min(max(self._tokens_at_once() // in_team, SHORTEST), self._length)
        known = _tokens_alike(start.ids, common_start(prompts))
        span = np.int32(known), np.int32(max(map(len, prompts)))
        fixed = self._decoder, self._devices, piece
        return _read_pieces(*fixed, self._params, span, start.shared, self._padded(prompts))


@program(static=4)
def _read_whole(
    decoder: Decoder,
    devices: Devices,
    steps: int,
    filled: int | None,
    params: PyTree,
    prompts: Prompt,
) -> Prefilled:
    def one(params: PyTree, prompt: Prompt) -> Prefilled:
        more = {} if filled is None else {"filled": filled}
        return Prefilled(*decoder.prefill(params, prompt, steps, **more)).without_entries()

    return _in_place(devices, devices.in_each_team(jax.vmap(one, (None, 0)), params, prompts))


@program(static=3)
def _read_pieces(
    decoder: Transformer,
    devices: Devices,
    piece: int,
    params: PyTree,
    span: tuple[Array, Array],
    known: PyTree,
    prompts: Prompt,
) -> Prefilled:
    def in_team(common: tuple, by_team: tuple) -> Prefilled:
        (params, start, end), (known, prompts) = common, by_team

        def one(prompt: Prompt) -> Prefilled:
            read = decoder.prefill_from(params, prompt, take(known, 0), start, end, piece)
            return Prefilled(*read).without_entries()

        return jax.vmap(one)(prompts)

    return _in_place(devices, devices.in_each_team(in_team, (params, *span), (known, prompts)))


def _in_place(devices: Devices, read: Prefilled) -> Prefilled:
    shardings = jax.tree.map(devices.sharding, shared_specs(devices, read))
    return lax.with_sharding_constraint(read, shardings)
