"""Decoders: the Flax Transformer, checkpoints, adapters, and a toy to enumerate."""

from cpsbs_jax.models.adapters import FunctionDecoder, check_decoder, from_linen, from_nnx
from cpsbs_jax.models.toy import ToyDecoder

__all__ = ["FunctionDecoder", "ToyDecoder", "check_decoder", "from_linen", "from_nnx"]
