"""P(target length | source length), fitted on parallel text (Eriguchi et al. 2016)."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class LengthModel:
    """log |y| is normal about slope·log |x| + intercept, on whole numbers of tokens.

    A table of counts would make every pair of lengths that the corpus lacks impossible.
    """

    slope: float
    intercept: float
    spread: float

    @classmethod
    def fit(cls, source_lengths: Sequence[int], target_lengths: Sequence[int]) -> "LengthModel":
        if len(set(source_lengths)) < 3:
            raise ValueError("a length model needs sources of at least three different lengths")
        x, y = np.log(source_lengths), np.log(target_lengths)
        slope, intercept = np.polyfit(x, y, 1)
        # Rounding to whole tokens is a spread of its own, so that a perfect fit is no point mass.
        variance = np.var(y - slope * x, ddof=2) + np.mean(np.exp(-2 * y)) / 12
        return cls(float(slope), float(intercept), float(np.sqrt(variance)))

    def log_probs(self, source_length: int, max_length: int) -> np.ndarray:
        """log P [max_length + 1] of each target length from 0, given that it is at most that."""
        y = np.log(np.arange(1, max_length + 1))
        centre = self.slope * np.log(source_length) + self.intercept
        density = -0.5 * ((y - centre) / self.spread) ** 2 - y
        return np.append(-np.inf, density - np.logaddexp.reduce(density)).astype(np.float32)
