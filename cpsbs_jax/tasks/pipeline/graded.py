"""What the pipeline hands to a command: one example's runs, with each metric's values on them."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.tasks.pipeline.metrics import Metrics
from cpsbs_jax.types import ErrorBars


class Graded(NamedTuple):
    """Every array has the leading axis [runs]. It holds no tokens, so very many runs fit."""

    runs: WeightedRuns
    values: dict[str, Values]  # of the metrics that can grade this example
    cut: np.ndarray  # [K]: the slots whose sequence the length limit cut
    in_doubt: np.ndarray  # [K]: those of them that could have gone on to any answer
    is_wrong: np.ndarray  # [K]: those of them that count as wrong
    hides_tokens: np.ndarray
    dropped_mass: np.ndarray | None
    # These are there only for a command that asks for them.
    texts: np.ndarray | None  # [K] of objects, with None in an empty slot
    stepwise: np.ndarray | None  # [STEPWISE_METRICS]
    other_weights: Mapping[str, np.ndarray]  # [K]: the logarithms, by estimator

    @classmethod
    def of(
        cls, example: Example, outputs: Outputs, metrics: Metrics, keeps_texts: bool = False
    ) -> "Graded":
        names = (name for name in metrics.named if metrics.can_grade(name, example, outputs))
        return cls(
            runs=outputs.runs,
            values={name: metrics.values(name, example, outputs) for name in names},
            cut=outputs.cut,
            in_doubt=outputs.in_doubt,
            is_wrong=outputs.counts_as_wrong,
            hides_tokens=outputs.hides_tokens,
            dropped_mass=outputs.beams.report.get("dropped_mass"),  # type: ignore[arg-type]
            texts=outputs.table_of(outputs.texts, None) if keeps_texts else None,
            stepwise=outputs.beams.stepwise,  # type: ignore[arg-type]
            other_weights={},
        )

    @classmethod
    def joined(cls, example: Example, pieces: list["Graded"]) -> "Graded":
        def join(*leaves: np.ndarray) -> np.ndarray:
            return np.concatenate(leaves) if isinstance(leaves[0], np.ndarray) else leaves[0]

        try:
            return jax.tree.map(join, *pieces) if len(pieces) > 1 else pieces[0]
        except ValueError:
            complaint = f"line {example.line}: a metric must always give as many numbers"
            raise ValueError(complaint) from None

    def with_pilot(self, pilot: "Graded", stake: float) -> "Graded":
        """One run whose every sum is stake·pilot + (1 − stake)·this.

        That is unbiased, however the pilot sized this round, if `stake` was fixed before the pilot.
        """
        rounds = (
            pilot._replace(runs=pilot.runs.as_one_run(stake, 0)),
            self._replace(runs=self.runs.as_one_run(1 - stake, pilot.cut.size)),
        )

        def side_by_side(*tables: np.ndarray) -> np.ndarray:
            if not isinstance(tables[0], np.ndarray) or tables[0].ndim < 2:
                return tables[0]
            return np.concatenate([each.reshape(1, -1, *each.shape[2:]) for each in tables], axis=1)

        both = jax.tree.map(side_by_side, *rounds)
        return both._replace(
            runs=both.runs._replace(lost_mass=sum(each.runs.lost_mass for each in rounds)),  # type: ignore[arg-type, misc]
            hides_tokens=np.array([self.hides_tokens.any() or pilot.hides_tokens.any()]),
        )

    @property
    def cut_mass(self) -> float:
        return float(self.runs.shares[self.cut].sum()) if self.cut.any() else 0.0

    @property
    def is_skewed(self) -> bool:
        """Whether its weights are biased, as they were mended or some mass was dropped."""
        return self.runs.error_bars is ErrorBars.ONLY_BOUNDS or self.dropped_mass is not None

    @property
    def why_empty(self) -> list[str]:
        """The warnings for runs that hold no sequence."""
        if self.runs.mean_lost_mass:
            return ["no_survivor", "dead_end"]
        return ["no_survivor" if self.runs.constrained else "no_texts"]
