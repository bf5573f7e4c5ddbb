"""A metric as a reward: one number for each output, and higher is better."""

from collections.abc import Iterator, Sequence

import numpy as np

from cpsbs_jax.common.checked import listed
from cpsbs_jax.data.example import Example, have_references
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS, gain_sign, metric_name
from cpsbs_jax.tasks.pipeline.metrics import OF_PROBABILITIES, Metrics, is_built_in, refuse_unheeded
from cpsbs_jax.tasks.train.options import TrainOptions


class Reward:
    def __init__(self, options: TrainOptions, examples: Sequence[Example]):
        metrics = listed(options.grading.metric)
        if len(metrics) != 1:
            raise ValueError(f"a reward is one metric; got {len(metrics)}")
        self._metric, self.name = metrics[0], metric_name(metrics[0])
        if self._metric in OF_PROBABILITIES:
            raise ValueError(f"a reward is a metric of a text, and {self.name} is not")
        refuse_unheeded(metrics, options.grading, options.distribution.cut)
        self._metrics = Metrics({self.name: self._metric}, options.grading, examples)
        self._metrics.complaint = "gave a reward that is not one number, or not finite"
        self.graders = self._metrics.graders
        self.scale = 100 if self._metric in SACREBLEU_METRICS else 1  # a loss divides by it
        self.ungraded = 0  # the texts so far on which the metric timed out or crashed

    def check_references(self, examples: Sequence[Example], option: str) -> None:
        if is_built_in(self._metric) and not have_references(examples):
            raise ValueError(f"{self.name} needs {option}; a metric of your own needs none")

    def takes_no_answer(self, example: Example) -> bool:
        """Whether an example's empty list of gold answers says that the question has none."""
        return example.references == [] and self.graders.can_grade(self.name, example)

    def of(self, drawn: Sequence[tuple[Example, Outputs]]) -> Iterator[np.ndarray]:
        """Each example's rewards [R, K]."""
        work = ((example, outputs.texts, outputs) for example, outputs in drawn)
        for example, outputs in self.graders.ahead(work):
            try:
                values = self._metrics.values(self.name, example, outputs).taken
            except ValueError as error:
                raise FloatingPointError(str(error)) from None  # so that the checkpoint is named
            if values.ndim != 2:
                raise ValueError(f"line {example.line}: {self.name} {self._metrics.complaint}")
            # A text that timed out gets a new try when its example comes again.
            failed = self.graders.ungraded(self.name, example)
            self.ungraded += len(failed)
            failed.clear()
            yield gain_sign(self._metric) * values.astype(np.float32)
