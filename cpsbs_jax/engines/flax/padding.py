"""Ids of any lengths as arrays of a few shapes."""

from collections.abc import Sequence

import numpy as np

from cpsbs_jax.engines.protocol import Encoded
from cpsbs_jax.models.transformer import Prompt

SHORTEST = 32
# Up to this length, padding costs less than a second compilation.
CHEAP = 128


def padded_length(length: int, shortest: int = SHORTEST) -> int:
    """A power of two, so that all lengths up to the limit need few compiled programs."""
    return max(shortest, 1 << (length - 1).bit_length())


def few_lengths(lengths: Sequence[int]) -> list[int]:
    """Lengths to pad these to. Past a cheap length, none grows to more than four times itself."""
    chosen = [padded_length(max(lengths, default=1))]
    while chosen[-1] > CHEAP and (shorter := [n for n in lengths if 0 < n <= chosen[-1] // 4]):
        chosen.append(padded_length(max(shorter)))
    return chosen


def pad(sequences: Sequence[Encoded], size: int) -> Prompt:
    ids = np.zeros((len(sequences), size), np.int32)
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = np.asarray(sequence)
    return Prompt(ids, np.array([len(sequence) for sequence in sequences], np.int32))
