"""Plain maximum likelihood: the baseline, and the warm start of the other losses."""

import dataclasses

from jax import Array

from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.training.batches import Pairs
from cpsbs_jax.types import Decoder, PyTree


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """−log p(reference)."""

    decoder: Decoder

    def __call__(self, params: PyTree, batch: Pairs) -> Array:
        tokens, length = batch.tokens[:, None], batch.length[:, None]
        return -sequence_log_probs(self.decoder, params, batch.inputs, tokens, length)[0].mean()
