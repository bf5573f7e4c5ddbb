"""What a command brings to the pipeline."""

import abc
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.system import System
from cpsbs_jax.records.kinds import Answers, Estimate
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.pipeline.metrics import Metrics

Record = TypeVar("Record", Estimate, Answers)


class Recorder(abc.ABC, Generic[Record]):
    """It says what is to be graded, and makes records of that.

    It is made from the options, the examples, and for saved samples a typical one of them.
    """

    command: str
    kind: type[Record]
    metrics: Metrics
    records_per_input = 1
    warnings: Sequence[str] = ()
    keeps_texts = False
    inclusion_runs = 0  # for the estimators that weigh a run again

    @abc.abstractmethod
    def records(self, example: Example, graded: Mapping[str, Graded | None]) -> list[Record]:
        """`graded` is by method, and None for a blank line."""

    def estimators(self, method: str) -> set[str]:
        """Those that a method's runs must serve."""
        return {"ht"}

    def use(self, system: System, examples: Sequence[Example]) -> None:
        """Prepares for the system that will be sampled."""

    def describe(self, notes: Notes) -> None:
        """Notes what decides the records, besides the options and the examples."""
