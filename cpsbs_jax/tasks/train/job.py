"""A whole training run: its steps, its checkpoints, and the held-out score at each."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from cpsbs_jax.common import storage
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import References, Sources, examples_of
from cpsbs_jax.engines.model import Model
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.results import corpus_means
from cpsbs_jax.records.store import dated
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from cpsbs_jax.tasks.estimate.recorder import EstimateRecorder
from cpsbs_jax.tasks.pipeline.job import Evaluation
from cpsbs_jax.tasks.train.folder import TrainFolder
from cpsbs_jax.tasks.train.log import ADVICE, MUCH_CUT, NO_SIGNAL, Entry, closing_warnings, is_stuck
from cpsbs_jax.tasks.train.options import Schedule, TrainOptions
from cpsbs_jax.tasks.train.rollouts import Figures
from cpsbs_jax.tasks.train.updates import Training, TrainState


def trained(
    model: Model, sources: Sources, references: References | None, options: TrainOptions
) -> Model:
    """A whole run, for the call from Python."""
    schedule, table = options.schedule, options.table
    examples = examples_of(sources, references, table, model.chat) or []
    held_out = examples_of(schedule.eval_input, schedule.eval_references, table, model.chat)
    if held_out is not None and schedule.output is None:
        raise ValueError("eval_input needs output, in whose log its scores are kept")
    warn = functools.partial(warnings.warn, stacklevel=4)
    with TrainingRun(model, examples, held_out, options, warn) as job:
        for _ in job.run():
            pass
    return job.model


class TrainingRun:
    """Within `with`, it holds its folder, and has taken up the last checkpoint if there is one."""

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        held_out: Sequence[Example] | None,
        options: TrainOptions,
        warn: Callable[[str], None],
        files: Mapping[str, object] | None = None,
    ):
        """`files` are the names of the data, by their flags."""
        self._schedule, self._held_out, self._warn = options.schedule, held_out, warn
        output = options.schedule.output
        self._folder = None if output is None else TrainFolder(output)
        stored = self._folder.notes if self._folder else {}
        if options.grading.tokenize is None:  # a resumed job keeps the one that it began with
            options = options.settled(tokenize=stored.get("settings", {}).get("tokenize"))
        self._model = dated(model.for_examples(examples), stored)
        if self._folder and not self._model.checkpoint:
            raise ValueError("output needs a model from `load`, in whose layout it is written")
        self._examples, self._options, self._files = examples, options, files or {}
        self.training = Training(self._model, examples, options)
        if held_out is not None:
            self.training.reward.check_references(held_out, "eval_references")
        self.log: list[Entry] = []
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "TrainingRun":
        with contextlib.ExitStack() as resources:
            resources.callback(self.training.reward.graders.close)
            messages = list(self.training.warnings)
            if self._folder:
                resources.enter_context(storage.alone_with(self._folder.path))
                messages += self._take_up(self._folder)
            else:
                self.state = self.training.start()
            for message in messages:
                self._warn(message)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    @property
    def model(self) -> Model:
        return self.training.model_at(self.state)

    def _take_up(self, folder: TrainFolder) -> list[str]:
        """Sets the state and the log, and gives any warnings."""
        options, (output, steps) = self._options, (self._schedule.output, self._schedule.steps)
        # What only the held-out score uses is fixed once there is such a score.
        was_scored = "eval_input_sha256" in folder.notes.get("settings", {})
        free = options.unused if was_scored else options.unused_by_loss
        free |= {f"{name}_sha256" for name in free}
        start = self.training.start(folder.params_like_saved(self._model.params))
        self.state, self.log = folder.begin(self._notes(), start, free)
        if self.state.step > steps:
            raise ValueError(f"{output} is already at step {self.state.step}, past --steps")
        messages = [folder.notes["corrected"]] if "corrected" in folder.notes else []
        if self.state.step == steps:
            messages.append(f"{output} is at step {steps} already, so nothing was trained")
        return messages

    def _notes(self) -> Notes:
        """All that decides the parameters and the log."""
        notes, examples = Notes("train"), self._examples
        options = self._options.settled(tokenize=self.training.reward.graders.tokenize)
        notes.has_options(options, unused={*options.unused, *Schedule.options()})
        del notes.settings["command"]  # a training folder has none
        notes.has_model(self._model)
        notes.has_origin(self._files, None)
        notes.has_code("metric", [options.grading.metric, options.method.method])
        notes.has_references(examples)
        notes.scored += zip([each.target for each in examples], self.training.pairs, strict=True)
        if self._held_out is not None:
            notes.depends_on(eval_references=[each.references for each in self._held_out])
        for part, members in {"": examples, "eval_": self._held_out}.items():
            if members is None:
                continue
            notes.depends_on(**{f"{part}input": [each.prompt for each in members]})
            if "metric_sha256" in notes.settings:  # the user's reward may read any column
                notes.depends_on(**{f"{part}rows": [each.row for each in members]})
        return notes

    def run(self) -> Iterator[Entry]:
        """Trains up to `steps`, with its checkpoints. Gives each new entry of the log."""
        schedule, has_warned = self._schedule, False
        while True:
            # A state is kept only once a step from it has worked: finite weights can overflow.
            following, figures = self._advance()
            if self.state.step % schedule.checkpoint_every == 0 or self._is_done:
                yield from self._keep()
            if self._is_done:
                break
            self.state, entry = following, cast(Entry, {"step": following.step} | figures)
            self.log.append(entry)
            if entry.get("cut", 0) >= MUCH_CUT and not has_warned:
                self._warn(
                    f"at step {following.step}, {entry['cut']:.0%} of the outputs were cut at the "
                    "limit of max_new_tokens; raise it, or give a stop string"
                )
                has_warned = True
            yield entry
            if is_stuck(self.log, schedule.patience):
                cause = f"{schedule.patience} steps in a row had no signal: {NO_SIGNAL}; {ADVICE}"
                raise ValueError(self._stopped(following.step, cause))
        for message in closing_warnings(self.log):
            self._warn(message)
        if count := self.training.reward.ungraded:
            self._warn(f"the reward timed out or crashed on {count:,} outputs")

    @property
    def _is_done(self) -> bool:
        return self.state.step == self._schedule.steps

    def _advance(self) -> tuple[TrainState, Figures]:
        try:
            return self.training.advance(self.state)
        except FloatingPointError as error:
            raise FloatingPointError(self._stopped(self.state.step + 1, str(error))) from None

    def _stopped(self, step: int, cause: str) -> str:
        left = "it has no checkpoint"
        if self._folder and self._folder.saved_steps:
            left = f"{self._folder.path} holds step {self._folder.saved_steps[-1]}"
        return f"stopped at step {step}, as {cause}; {left}"

    def _keep(self) -> Iterator[Entry]:
        step = self.state.step
        is_scored = any("held_out" in entry and entry["step"] == step for entry in self.log)
        if self._held_out is not None and not is_scored:
            self.log.append(self._evaluate(self._held_out))
            yield self.log[-1]
        if step and self._folder:
            self._folder.save(self.state, self.model, self.log)

    def _evaluate(self, examples: Sequence[Example]) -> Entry:
        options = self._options
        given = options.distribution.values() | options.grading.values()
        given |= {"k": options.method.k, "seed": options.method.seed, "repeats": 2}
        given["memory_gb"] = self.training.decoding_gb
        job = Evaluation(self.model, examples, EstimateOptions.of(given), EstimateRecorder)
        with contextlib.closing(job):
            means = corpus_means(record for records in job.records() for record in records)
        if not means:
            raise ValueError("every line of eval_input is blank")
        score = {"held_out": means[0].estimate, "interval": means[0].interval}
        return cast(Entry, {"step": self.state.step} | score)
