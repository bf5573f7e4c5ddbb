"""The options of each text-level call, as editors and type checkers see them.

`cpsbs COMMAND --help` describes each one. A test holds these in step with the option classes.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

from cpsbs_jax.estimators.controls import Features
from cpsbs_jax.rerank.length_model import LengthModel
from cpsbs_jax.strategies.scored_beam import FutureCost
from cpsbs_jax.targets.target import Potential
from cpsbs_jax.text.answers import Normalize
from cpsbs_jax.text.metrics import Metric


class DataFrame(Protocol):
    def to_dict(self, orient: Any) -> Any: ...


Table = Iterable[Mapping[str, Any]] | DataFrame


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
    regex: str | None
    choices: Sequence[str] | None
    json_schema: str | os.PathLike[str] | Mapping[str, Any] | None
    potential: str | Potential | None


class TableKeywords(TypedDict, total=False):
    input_field: str | None
    template: str | None
    references_field: str | Sequence[str] | None
    id_field: str | None
    system: str | None
    shots: str | os.PathLike[str] | Table | None


class ScoreCallKeywords(ScoreKeywords, TableKeywords, total=False):
    pass


class SampleKeywords(DecodeKeywords, TableKeywords, total=False):
    repeats: int


class MetricKeywords(SampleKeywords, total=False):
    tokenize: str
    extract: str | None
    normalize: str | Normalize | None


class EstimateKeywords(MetricKeywords, total=False):
    budget: int | None
    inclusion_runs: int
    target_error: float | None
    max_repeats: int
    features: str | Features | None
    metric_range: tuple[float, float] | None


class AnswersKeywords(MetricKeywords, total=False):
    budget: int
    pass_at: int | Sequence[int]


class MbrKeywords(TypedDict, total=False):
    utility: str | Metric
    top: int
    tokenize: str
    aggregate: bool
