"""The options of each text-level call, as editors and type checkers see them.

`cpsbs COMMAND --help` describes each one. A test holds these in step with the option classes.
"""

from collections.abc import Sequence
from typing import TypedDict

from cpsbs_jax.rerank.length_model import LengthModel
from cpsbs_jax.strategies.scored_beam import FutureCost
from cpsbs_jax.text.metrics import Metric


class ScoreKeywords(TypedDict, total=False):
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    epsilon: float | None
    batch_size: int | None
    memory_gb: float | None


class DecodeKeywords(ScoreKeywords, total=False):
    k: int
    max_new_tokens: int
    seed: int
    stop: str | Sequence[str] | None
    weight_temperature: float | None
    keep_mass: float | None
    stratify: bool | None
    groups: int | None
    diversity_penalty: float | None
    length_penalty: float | None
    wu_length_penalty: float | None
    coverage_penalty: float | None
    length_model: LengthModel | None
    future_cost: str | FutureCost | None
    sibling_penalty: float | None
    prune_threshold: float | None
    prune_mass: float | None


class SampleKeywords(DecodeKeywords, total=False):
    repeats: int


class EstimateKeywords(SampleKeywords, total=False):
    inclusion_runs: int
    target_error: float | None
    max_repeats: int
    tokenize: str


class MbrKeywords(TypedDict, total=False):
    utility: str | Metric
    top: int
    tokenize: str
