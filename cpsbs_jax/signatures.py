"""The keywords of each call in `api.py`, spelled out for editors and type checkers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

from cpsbs_jax.data.example import Source
from cpsbs_jax.data.examples import References, Sources
from cpsbs_jax.data.options import FileOptions, TableOptions
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.integrations.lm_eval.options import TaskOptions
from cpsbs_jax.records.jsonl import Stored
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.records.saved import SavedOptions
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.strategies.options import Method, MethodOptions
from cpsbs_jax.tasks.answers.options import Tries
from cpsbs_jax.tasks.estimate.options import EstimatorOptions
from cpsbs_jax.tasks.mbr import ChoiceOptions
from cpsbs_jax.tasks.rescore import Scorer
from cpsbs_jax.tasks.score import EndOptions
from cpsbs_jax.tasks.spending.budget import Spending
from cpsbs_jax.tasks.train.options import Learning, Schedule
from cpsbs_jax.tasks.verdicts import VerdictOptions

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def takes(
    fields: Callable[Arguments, object],
) -> Callable[[Callable[..., Result]], Callable[Arguments, Result]]:
    """Says that a call's arguments are the fields of a dataclass, which is never built."""
    return lambda call: call


@dataclasses.dataclass(frozen=True)
class SampleCall(TableOptions, Distribution, MethodOptions, Spending, Resources, OutputOptions):
    model: Model
    sources: Sources


@dataclasses.dataclass(frozen=True)
class ScoreCall(TableOptions, Distribution, EndOptions, Resources, OutputOptions):
    model: Model
    sources: Sources
    targets: Sequence[Source] | None = None


@dataclasses.dataclass(frozen=True)
class _EvaluationCall(SampleCall, GradingOptions, SavedOptions):
    model: Model | None = None  # type: ignore[assignment]
    sources: Sources | None = None  # type: ignore[assignment]
    references: References | None = None


@dataclasses.dataclass(frozen=True)
class EstimateCall(_EvaluationCall, EstimatorOptions, TaskOptions): ...


@dataclasses.dataclass(frozen=True)
class AnswersCall(_EvaluationCall, Tries): ...


@dataclasses.dataclass(frozen=True)
class VersusCall(SampleCall, GradingOptions, VerdictOptions, TaskOptions):
    sources: Sources | None = None  # type: ignore[assignment]
    references: References | None = None
    variant: Mapping[str, object] = dataclasses.field(kw_only=True)


@dataclasses.dataclass(frozen=True)
class MbrCall(TableOptions, ChoiceOptions, GradingOptions, OutputOptions):
    samples: Stored[Sample]
    pseudo_references: Stored[Sample] | None = None
    references: References | None = None
    sources: Sources | None = None


@dataclasses.dataclass(frozen=True)
class RescoreCall(FileOptions, ChoiceOptions, Resources, OutputOptions):
    samples: Stored[Sample]
    scorers: Sequence[Scorer]


@dataclasses.dataclass(frozen=True)
class TrainCall(
    TableOptions, Schedule, Learning, GradingOptions, Distribution, MethodOptions, Spending
):
    model: Model
    sources: Sources
    references: References | None = None
    memory_gb: float | None = None


@dataclasses.dataclass(frozen=True)
class GenerateCall(Distribution, MethodOptions):
    method: Method | None = None  # type: ignore[assignment]
