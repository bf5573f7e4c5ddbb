"""A whole training run: its steps, its checkpoints, and the held-out score at each."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.results import corpus_means
from cpsbs_jax.records.store import dated
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.recorder import EstimateRecorder
from cpsbs_jax.tasks.pipeline.job import Evaluation
from cpsbs_jax.tasks.train.folder import TrainFolder
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.updates import Training, TrainState

Entry = dict[str, Any]  # of the log


class TrainingRun:
    """Making it opens the folder, and takes up the last checkpoint if there is one."""

    def __init__(
        self, model: Model, examples: Sequence[Example], options: TrainOptions, folder: TrainFolder
    ):
        if options.grading.tokenize is None:  # a resumed job keeps the one that it began with
            options = options.settled(tokenize=folder.notes.get("settings", {}).get("tokenize"))
        model = dated(model.for_examples(examples), folder.notes)
        self.training, self._folder = Training(model, examples, options), folder
        self._options, notes = options, Notes("train")
        notes.has_options(options.settled(tokenize=self.training.metrics.graders.tokenize))
        del notes.settings["command"]  # a training folder has none
        notes.has_model(model)
        notes.has_references(examples)
        notes.depends_on(input=[example.prompt for example in examples])
        notes.has_code("metric", [options.grading.metric, options.method.method])
        notes.scored += zip([each.target for each in examples], self.training.pairs, strict=True)
        start = self.training.start(folder.params_like_saved(model.params))
        self.state, self.log = folder.begin(notes, start)
        self.warnings = list(filter(None, [*self.training.warnings, folder.notes.get("corrected")]))

    def run(self, steps: int, every: int, held_out: Sequence[Example] | None) -> Iterator[Entry]:
        """Trains up to `steps`, with a checkpoint `every` so many. Gives each new log entry."""
        while True:
            # A state is kept only once a step from it has worked: finite weights can overflow.
            following, figures = self._advance()
            if self.state.step % every == 0 or self.state.step == steps:
                yield from self._keep(held_out)
            if self.state.step == steps:
                return
            self.state = following
            self.log.append({"step": following.step} | figures)
            yield self.log[-1]

    def _advance(self) -> tuple[TrainState, dict[str, float]]:
        try:
            return self.training.advance(self.state)
        except FloatingPointError as error:
            saved, step = self._folder.saved_steps, self.state.step + 1
            left = (
                f"{self._folder.path} holds step {saved[-1]}" if saved else "it has no checkpoint"
            )
            raise FloatingPointError(f"stopped at step {step}, as {error}; {left}") from None

    def _keep(self, held_out: Sequence[Example] | None) -> Iterator[Entry]:
        step, model = self.state.step, self.training.model_at(self.state)
        if held_out is not None and not any(
            "held_out" in e and e["step"] == step for e in self.log
        ):
            self.log.append({"step": step} | self._evaluate(model, held_out))
            yield self.log[-1]
        if step:
            self._folder.save(self.state, model, self.log)

    def _evaluate(self, model: Model, examples: Sequence[Example]) -> Entry:
        options = self._options
        given = options.distribution.values() | options.grading.values()
        given |= {"k": options.method.k, "seed": options.method.seed, "repeats": 2}
        given["memory_gb"] = self.training.decoding_gb
        job = Evaluation(model, examples, EstimateOptions.of(given), EstimateRecorder)
        with contextlib.closing(job):
            means = corpus_means(record for records in job.records() for record in records)
        if not means:
            raise ValueError("every line of --eval_input is blank")
        return {"held_out": means[0].estimate, "interval": means[0].interval}
