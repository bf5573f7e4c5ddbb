"""Scores pairs in batches of a few fixed shapes, on all devices."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.common import programs
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.batched import refuse_server_settings
from cpsbs_jax.engines.flax import cores
from cpsbs_jax.engines.flax.devices import BY_TEAM, EVERYWHERE, Devices, collect
from cpsbs_jax.engines.flax.network import Network
from cpsbs_jax.engines.flax.padding import CHEAP, pad, padded_length
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Pair
from cpsbs_jax.engines.target import contexts, plain_target
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.search.scoring import sequence_log_probs, sum_of_tokens, summed, target_log_prob
from cpsbs_jax.types import Decoder

_MOST_PAIRS = 128
_TOKENS_PER_TEAM = 256
_MANY_PAIRS = 256  # with so many, padding costs more than compiling for several lengths
# So many outputs share one reading of their source, if their tokens are no more than so many.
_MOST_IN_GROUP, _TOKENS_IN_GROUP = 8, 1024
_SHORTEST_OUTPUT, _SOURCE_STEP = 8, 32
# An output this long keeps a CPU busy alone, so a group takes its outputs in turn. Its empty places
# then cost nothing, and it can have many.
_LONG_OUTPUT, _PLACES_IN_TURN = 64, 32


class _Lengths(NamedTuple):
    """What a pair is padded to."""

    source: int
    target: int


class _Shape(NamedTuple):
    """Of a group: one source, with room for so many of its targets."""

    lengths: _Lengths
    targets: int
    in_turn: bool = False


class FlaxScorer:
    def __init__(
        self, model: Model, network: Network, distribution: Distribution, resources: Resources
    ):
        refuse_server_settings(resources)
        self._model, self._network, self._resources = model, network, resources
        self._devices, self._most_pairs = network.devices, 1
        self._allowed = memory.limit(resources.memory_gb)
        target = plain_target(distribution, model.eos_ids, model.vocabulary)
        self._reads_context = target.reads_context
        self._common = network.placed_params, self._devices.place(target, EVERYWHERE)

    def expect(self, pairs: Sequence[Pair]) -> None:
        # It never shrinks, so a call like an earlier one compiles nothing.
        self._most_pairs = max(self._most_pairs, len(pairs))
        for lengths in set(map(self._lengths, pairs)):
            in_team = self._batch(lengths) / self._devices.teams
            needed = self._network.resident_bytes + in_team * self._pair_bytes(lengths)
            what = f"scoring {max(lengths)} tokens"
            memory.require(needed, self._allowed, what, "lower batch_size")

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        self.expect(pairs)
        scores, padded_to = np.zeros((len(pairs), 2)), list(map(self._lengths, pairs))
        for lengths in sorted(set(padded_to)):
            alike = [place for place, each in enumerate(padded_to) if each == lengths]
            size = self._batch(lengths)
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                batch = [pairs[place] for place in group + group[-1:] * (size - len(group))]
                scores[group] = self._score_batch(batch, lengths)[: len(group)]
        return scores

    def _score_batch(self, pairs: list[Pair], lengths: _Lengths) -> np.ndarray:
        sources, targets = zip(*pairs, strict=True)
        context = contexts(self._model, sources, lengths.source) if self._reads_context else None
        sides = pad(sources, lengths.source), pad(targets, lengths.target)
        batch = self._devices.place([*sides, context], BY_TEAM)
        return np.hstack(
            collect(_log_probs(self._network.decoder, self._devices, self._common, batch))
        )

    def log_probs(self, pairs: Sequence[Pair]) -> np.ndarray:
        programs.make_room()
        scores = np.zeros(len(pairs))
        for shape, groups in self._groups(pairs).items():
            size = self._groups_in_batch(shape)
            batches = [groups[start : start + size] for start in range(0, len(groups), size)]
            count = min(self._cores_for(shape), len(batches))
            of_cores = [self._scored(pairs, batches[n::count], shape) for n in range(count)]
            for group, row in cores.side_by_side(of_cores):
                scores[group] = row[: len(group)]
        return scores

    def _scored(
        self, pairs: Sequence[Pair], batches: list[list[list[int]]], shape: _Shape
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each group of these batches, with its scores."""
        for batch in batches:
            padded = [[pairs[place] for place in group] for group in batch]
            padded += padded[-1:] * (self._groups_in_batch(shape) - len(batch))
            yield from zip(batch, self._score_groups(padded, shape), strict=False)

    def _cores_for(self, shape: _Shape) -> int:
        return min(cores.usable(), self._fit(shape.lengths)) if shape.in_turn else 1

    def _groups(self, pairs: Sequence[Pair]) -> dict[_Shape, list[list[int]]]:
        """The places of the pairs, in groups of one source and like lengths.

        The shapes follow from these pairs alone, so a resumed job rounds as an unbroken one.
        """
        by_source: dict[tuple[int, ...], list[int]] = {}
        for place in sorted(range(len(pairs)), key=lambda place: -len(pairs[place][1])):
            by_source.setdefault(tuple(cast(list[int], pairs[place][0])), []).append(place)
        usual = min(len(pairs) // max(len(by_source), 1), _MOST_IN_GROUP)
        # Short sources share one length, which saves compiling. A long one keeps its own.
        longest = max((len(source) for source in by_source if len(source) <= CHEAP), default=1)
        short = _SOURCE_STEP * math.ceil(longest / _SOURCE_STEP)
        groups: dict[_Shape, list[list[int]]] = {}
        for source, places in by_source.items():
            source_length = short if len(source) <= CHEAP else padded_length(len(source))
            while places:
                length = padded_length(len(pairs[places[0]][1]), _SHORTEST_OUTPUT)
                lengths = _Lengths(source_length, length)
                if self._goes_in_turn(length):
                    shape = _Shape(lengths, _PLACES_IN_TURN, in_turn=True)
                    alike = sum(len(pairs[place][1]) > length // 2 for place in places)
                    taken = min(shape.targets, alike)
                else:
                    most = min(padded_length(usual, 1), _TOKENS_IN_GROUP // length)
                    taken = max(min(most, self._fit(lengths)), 1)
                    shape = _Shape(lengths, taken)
                groups.setdefault(shape, []).append(places[:taken])
                places = places[taken:]
        return groups

    def _goes_in_turn(self, length: int) -> bool:
        is_ours = isinstance(self._network.decoder, Transformer)
        return (
            tuning().piecewise and self._devices.is_one_cpu and is_ours and length >= _LONG_OUTPUT
        )

    def _fit(self, lengths: _Lengths) -> int:
        """How many such pairs a team may score at once."""
        resident, each = self._network.resident_bytes, self._pair_bytes(lengths)
        what = f"scoring {max(lengths)} tokens"
        memory.require(resident + each, self._allowed, what, "lower max_new_tokens")
        return int((self._allowed - resident) // each)

    def _groups_in_batch(self, shape: _Shape) -> int:
        if shape.in_turn:
            return 1
        teams, tokens = self._devices.teams, shape.targets * shape.lengths.target
        wanted = 2 * tuning().tokens_read // max(tokens, shape.lengths.source)
        if self._resources.batch_size:
            wanted = min(wanted, math.ceil(self._resources.batch_size / teams))
        return teams * max(min(wanted, self._fit(shape.lengths) // shape.targets), 1)

    def _score_groups(self, groups: list[list[Pair]], shape: _Shape) -> np.ndarray:
        """[groups, targets]"""
        sources, lengths = [group[0][0] for group in groups], shape.lengths
        context = contexts(self._model, sources, lengths.source) if self._reads_context else None
        rows = [[target for _, target in group] for group in groups]
        filled = (pad(row + [[]] * (shape.targets - len(row)), lengths.target) for row in rows)
        targets = jax.tree.map(lambda *parts: np.stack(parts), *filled)
        batch = self._devices.place([pad(sources, lengths.source), targets, context], BY_TEAM)
        if shape.in_turn:
            return collect(_in_turn(self._network.decoder, self._common, batch))
        return collect(_under_target(self._network.decoder, self._devices, self._common, batch))

    def _lengths(self, pair: Pair) -> _Lengths:
        """Short sides share a length, which saves compiling. A long one keeps its own."""
        if self._most_pairs >= _MANY_PAIRS:
            source, target = map(len, pair)
            return _Lengths(padded_length(source, 16), padded_length(target, 8))
        source, target = (padded_length(len(side)) for side in pair)
        least = min(max(source, target), CHEAP)
        return _Lengths(max(source, least), max(target, least))

    def _pair_bytes(self, lengths: _Lengths) -> float:
        network = self._network
        keys = size_in_bytes(network.shapes(lengths.source, 1).shared) / self._devices.shards
        # A target attends to the prompt and to itself.
        scores = 2 * network.attention_bytes(max(lengths))
        return keys + scores + 16 * lengths.target * self._model.vocabulary

    def _batch(self, lengths: _Lengths) -> int:
        teams = self._devices.teams
        wanted = self._resources.batch_size or teams * max(_TOKENS_PER_TEAM // max(lengths), 1)
        return teams * math.ceil(min(wanted, _MOST_PAIRS, self._most_pairs) / teams)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probs(
    decoder: Decoder, devices: Devices, common: tuple, batch: list
) -> tuple[Array, Array]:
    def in_team(common: tuple, batch: list) -> tuple[Array, Array]:
        (params, target), (prompts, (tokens, length), context) = common, batch
        return sequence_log_probs(
            decoder, params, prompts, tokens[:, None], length[:, None], target, context
        )

    return devices.in_each_team(in_team, common, batch)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _under_target(decoder: Decoder, devices: Devices, common: tuple, batch: list) -> Array:
    def in_team(common: tuple, batch: list) -> Array:
        (params, target), (prompts, (tokens, length), context) = common, batch
        per_token = functools.partial(target_log_prob, target)
        return summed(per_token, decoder, params, prompts, tokens, length, context)[..., 0]

    return devices.in_each_team(in_team, common, batch)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(decoder: Transformer, common: tuple, batch: list) -> Array:
    """`_under_target` for a batch of one group."""
    params, target = common
    prompt, (tokens, length), context = jax.tree.map(lambda leaf: leaf[0], batch)
    logits_of = decoder.after(params, prompt, tokens.shape[1])
    per_token = functools.partial(target_log_prob, target)

    def score(tokens: Array, length: Array) -> Array:
        return sum_of_tokens(per_token, logits_of(tokens), tokens, length, context)[0]

    def unless_empty(output: tuple[Array, Array]) -> Array:
        return lax.cond(output[1] > 0, score, lambda *_: jnp.float32(0), *output)

    return lax.map(unless_empty, (tokens, length))[None]
