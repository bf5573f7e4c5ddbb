"""A Flax decoder and its parameters on their devices, with the memory that running it takes."""

import dataclasses
import functools

from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax.devices import Devices
from cpsbs_jax.engines.flax.padding import pad, padded_length
from cpsbs_jax.models.transformer import QUERY_BLOCK, Transformer
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.search.lanes import Prefilled, prefill_shapes
from cpsbs_jax.types import Decoder, PyTree

# Attention is assumed to have this many heads, in a decoder that is not ours.
_UNKNOWN_HEADS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    decoder: Decoder
    params: PyTree
    devices: Devices

    @functools.cached_property
    def placed_params(self) -> PyTree:
        """The parameters in every team of devices."""
        return self.devices.place_params(self.params)

    def shapes(self, length: int, steps: int) -> Prefilled:
        """Of (shared, cache, logits), for a source of this length."""
        return prefill_shapes(self.decoder, self.params, pad([[]], padded_length(length)), steps)

    @property
    def score_bytes(self) -> float:
        """What attention takes on one device, for each pair of a query and a key."""
        if not isinstance(self.decoder, Transformer):
            return 16 * _UNKNOWN_HEADS
        return 16 * self.decoder.shape.heads / self.decoder.shape.head_groups

    def attention_bytes(self, length: int) -> float:
        """The attention scores of one input of this padded length."""
        in_blocks = isinstance(self.decoder, Transformer) and length > 2 * QUERY_BLOCK
        return self.score_bytes * length * (QUERY_BLOCK if in_blocks else length)

    @property
    def resident_bytes(self) -> float:
        return memory.RUNTIME_BYTES + size_in_bytes(self.params) / self.devices.shards
