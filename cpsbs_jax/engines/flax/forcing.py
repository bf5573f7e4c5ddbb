"""What both of the Flax scorers work with: a model under a distribution, and its memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax.devices import EVERYWHERE
from cpsbs_jax.engines.flax.network import Network
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Encoded
from cpsbs_jax.engines.target import contexts, plain_target
from cpsbs_jax.search.chunks import size_in_bytes


class Lengths(NamedTuple):
    """What a pair is padded to."""

    source: int
    target: int


class Forcing:
    def __init__(
        self, model: Model, network: Network, distribution: Distribution, resources: Resources
    ):
        self._model, self._network = model, network
        self._allowed = memory.limit(resources.memory_gb)
        target = plain_target(distribution, model.eos_ids, model.vocabulary)
        self._reads_context = target.reads_context
        self.common = network.placed_params, network.devices.place(target, EVERYWHERE)

    def contexts(self, sources: Sequence[Encoded], length: int) -> np.ndarray | None:
        """What the distribution's processors read of the sources, if they read any."""
        return contexts(self._model, sources, length) if self._reads_context else None

    def require(self, pairs: float, lengths: Lengths, advice: str) -> None:
        """Refuses if a team cannot score so many such pairs at once."""
        needed = self._network.resident_bytes + pairs * self._pair_bytes(lengths)
        memory.require(needed, self._allowed, f"scoring {max(lengths)} tokens", advice)

    def pairs_that_fit(self, lengths: Lengths) -> int:
        """How many such pairs a team may score at once."""
        self.require(1, lengths, "lower max_new_tokens")
        return int((self._allowed - self._network.resident_bytes) // self._pair_bytes(lengths))

    def _pair_bytes(self, lengths: Lengths) -> float:
        network = self._network
        keys = size_in_bytes(network.shapes(lengths.source, 1).shared) / network.devices.shards
        # A target attends to the prompt and to itself.
        scores = 2 * network.attention_bytes(max(lengths))
        return keys + scores + 16 * lengths.target * self._model.vocabulary
