"""Distinct samples, unbiased estimates and better outputs from sequence models.

The public names are these, and those that `cps`, `strategies`, `estimators`, `models` and
`training` list. Everything else may change.
"""

from cpsbs_jax import cps, estimators, models, strategies
from cpsbs_jax.history import History
from cpsbs_jax.pipeline.api import estimate, mbr, rescore, sample, score
from cpsbs_jax.pipeline.choosing import Scorer
from cpsbs_jax.pipeline.engine import run_keys
from cpsbs_jax.pipeline.estimating import corpus_means
from cpsbs_jax.pipeline.model import load
from cpsbs_jax.pipeline.records import read_samples
from cpsbs_jax.search.loop import decode
from cpsbs_jax.search.scoring import sequence_log_probs
from cpsbs_jax.search.target import Target
from cpsbs_jax.text.metrics import diversity
from cpsbs_jax.types import Beams, Choice, Decoder, Hypotheses, Strategy

__all__ = [
    "Beams", "Choice", "Decoder", "History", "Hypotheses", "Scorer", "Strategy", "Target",
    "corpus_means", "cps", "decode", "diversity", "estimate", "estimators", "load", "mbr", "models",
    "read_samples", "rescore", "run_keys", "sample", "score", "sequence_log_probs", "strategies",
]
