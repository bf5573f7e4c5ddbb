"""Ids of any lengths as arrays of a few shapes."""

from collections.abc import Sequence

import numpy as np

from cpsbs_jax.backends.model import Encoded
from cpsbs_jax.models.transformer import Prompt


def padded_length(length: int) -> int:
    """A power of two from 32 on, so that inputs up to the limit need 8 compiled programs."""
    return max(32, 1 << (length - 1).bit_length())


def pad(sequences: Sequence[Encoded], size: int) -> Prompt:
    ids = np.zeros((len(sequences), size), np.int32)
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = np.asarray(sequence)
    return Prompt(ids, np.array([len(sequence) for sequence in sequences], np.int32))
