"""The results of the text-level calls, which are also the records that the command writes."""

import dataclasses
from collections.abc import Callable
from typing import Any

# A number, or for a vector metric a list of them; None where there is none.
Figure = Any


def added(default: Callable[[], object] = lambda: None) -> Any:
    """A field that the first records of format 1 lack. It is written only where it is set."""
    return dataclasses.field(default_factory=default, metadata={"added": True})


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One sequence of a run."""

    text: str
    tokens: list[int]  # generated ids, with the end token
    log_prob: float  # under the distribution that was sampled
    model_log_prob: float  # at temperature 1, untruncated
    log_weight: float | None  # the `ht` weight; None for a search
    finished: bool  # False if the length limit cut it
    score: float | None = None  # what a beam search with a corrected score ranks by


@dataclasses.dataclass(frozen=True)
class Sample:
    """One run on one input."""

    line: int
    repeat: int
    source: str
    method: str
    hypotheses: list[Hypothesis]  # most probable first
    dropped_mass: float | None = None  # under keep_mass: an estimate of the probability left out
    warnings: list[str] = added(list)  # keys of WARNINGS

    @property
    def best(self) -> str:
        """The text with the best score, or else the most probable."""
        ranked = sorted(self.hypotheses, key=lambda h: -(h.score or 0))
        return ranked[0].text if ranked else ""


@dataclasses.dataclass(frozen=True)
class Score:
    """The log-probability of one target."""

    line: int
    tokens: list[int]
    log_prob: float | None  # −inf, written as null, if a truncation excludes the target
    model_log_prob: float | None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For a vector metric, each figure is a list, and `interval` a pair of lists."""

    line: int | None  # None for a corpus mean
    method: str
    estimator: str
    metric: str
    unbiased: bool
    estimate: Figure = None
    std_error: Figure = None
    interval: list[Figure] | None = None  # 95%
    values: list[Figure] = dataclasses.field(default_factory=list)  # one for each repeat
    effective_sample_size: float | None = None
    dropped_mass: float | None = None
    unfinished: int = 0  # sequences that the length limit cut
    warnings: list[str] = dataclasses.field(default_factory=list)  # keys of WARNINGS


@dataclasses.dataclass(frozen=True)
class Decision:
    """The minimum Bayes risk choice for one input."""

    line: int
    text: str
    expected_utility: float | None
    top: list[dict[str, Any]]  # the best few, each with `text` and `expected_utility`
    unfinished: int = 0
    warnings: list[str] = added(list)


@dataclasses.dataclass(frozen=True)
class Rescored:
    """The best text for one input under several scorers."""

    line: int
    text: str
    score: float | None
    top: list[dict[str, Any]]  # the best few, each with `text`, `score` and its `parts`
