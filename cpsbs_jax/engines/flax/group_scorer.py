"""Scores many outputs of each source, in groups that share one reading of it."""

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
from cpsbs_jax.engines.flax import cores
from cpsbs_jax.engines.flax.devices import BY_TEAM, Devices, collect
from cpsbs_jax.engines.flax.forcing import Forcing, Lengths
from cpsbs_jax.engines.flax.network import Network
from cpsbs_jax.engines.flax.padding import CHEAP, pad, padded_length
from cpsbs_jax.engines.protocol import Pair
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search.scoring import sum_of_tokens, summed, target_log_prob
from cpsbs_jax.types import Decoder

# So many outputs share one reading of their source, if their tokens are no more than so many.
_MOST_IN_GROUP, _TOKENS_IN_GROUP = 8, 1024
_SHORTEST_OUTPUT, _SOURCE_STEP = 8, 32
# An output this long keeps a CPU busy alone, so a group takes its outputs in turn. Its empty places
# then cost nothing, and it can have many.
_LONG_OUTPUT, _PLACES_IN_TURN = 64, 32


class _Shape(NamedTuple):
    """Of a group: one source, with room for so many of its targets."""

    lengths: Lengths
    targets: int
    in_turn: bool = False


class GroupScorer:
    def __init__(self, network: Network, forcing: Forcing, batch_size: int | None):
        self._decoder, self._devices = network.decoder, network.devices
        self._forcing, self._batch_size = forcing, batch_size

    def log_probs(self, pairs: Sequence[Pair]) -> np.ndarray:
        programs.make_room()
        scores = np.zeros(len(pairs))
        for shape, groups in self._groups(pairs).items():
            size, most_at_once = self._plan(shape)
            batches = [groups[start : start + size] for start in range(0, len(groups), size)]
            count = min(most_at_once, len(batches))
            of_cores = [self._scored(pairs, batches[n::count], shape, size) for n in range(count)]
            for group, row in cores.side_by_side(of_cores):
                scores[group] = row[: len(group)]
        return scores

    def _scored(
        self, pairs: Sequence[Pair], batches: list[list[list[int]]], shape: _Shape, size: int
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each group of these batches, with its scores. A batch is filled up to `size` groups."""
        for batch in batches:
            padded = [[pairs[place] for place in group] for group in batch]
            padded += padded[-1:] * (size - len(batch))
            yield from zip(batch, self._score_groups(padded, shape), strict=False)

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
                lengths = Lengths(source_length, length)
                if self._goes_in_turn(length):
                    shape = _Shape(lengths, _PLACES_IN_TURN, in_turn=True)
                    alike = sum(len(pairs[place][1]) > length // 2 for place in places)
                    taken = min(shape.targets, alike)
                else:
                    most = min(padded_length(usual, 1), _TOKENS_IN_GROUP // length)
                    taken = max(min(most, self._forcing.pairs_that_fit(lengths)), 1)
                    shape = _Shape(lengths, taken)
                groups.setdefault(shape, []).append(places[:taken])
                places = places[taken:]
        return groups

    def _goes_in_turn(self, length: int) -> bool:
        is_ours = isinstance(self._decoder, Transformer)
        return (
            tuning().piecewise and self._devices.is_one_cpu and is_ours and length >= _LONG_OUTPUT
        )

    def _plan(self, shape: _Shape) -> tuple[int, int]:
        """How many groups make a batch, and how many batches may run side by side."""
        fit = self._forcing.pairs_that_fit(shape.lengths)
        if shape.in_turn:
            return 1, min(cores.usable(), fit)
        teams, tokens = self._devices.teams, shape.targets * shape.lengths.target
        wanted = 2 * tuning().tokens_read // max(tokens, shape.lengths.source)
        if self._batch_size:
            wanted = min(wanted, math.ceil(self._batch_size / teams))
        return teams * max(min(wanted, fit // shape.targets), 1), 1

    def _score_groups(self, groups: list[list[Pair]], shape: _Shape) -> np.ndarray:
        """[groups, targets]"""
        sources, lengths = [group[0][0] for group in groups], shape.lengths
        context = self._forcing.contexts(sources, lengths.source)
        rows = [[target for _, target in group] for group in groups]
        filled = (pad(row + [[]] * (shape.targets - len(row)), lengths.target) for row in rows)
        targets = jax.tree.map(lambda *parts: np.stack(parts), *filled)
        batch = self._devices.place([pad(sources, lengths.source), targets, context], BY_TEAM)
        if shape.in_turn:
            return collect(_in_turn(self._decoder, self._forcing.common, batch))
        return collect(_under_target(self._decoder, self._devices, self._forcing.common, batch))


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
