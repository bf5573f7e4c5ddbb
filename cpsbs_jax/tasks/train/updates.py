"""From examples to updates. A step depends only on the state, the options and the examples."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax import training
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.data.example import Example, have_references
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax.model import FlaxModel
from cpsbs_jax.engines.flax.padding import pad, padded_length
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.protocol import Encoded
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.tasks.score import encode_pairs
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.recipes import RECIPES
from cpsbs_jax.tasks.train.rewards import Reward
from cpsbs_jax.tasks.train.rollouts import Explorer, Figures, figures_of, with_log_ratio
from cpsbs_jax.types import PyTree

_SHORTEST = 16  # tokens that a batch is padded to
_CPU_STEP_BYTES = 1 * memory.GB
# Copies of the parameters in a step: the first ones, the old and the new with Adam's two moments
# each, and two gradients. Then the compiler, and Orbax.
_COPIES = 10
_COMPILING_BYTES = 1 * memory.GB


class TrainState(NamedTuple):
    step: int  # updates so far
    params: PyTree  # for actor_critic, (actor's, critic's)
    optimizer: PyTree


class Training:
    """A checked job. Pairs with a blank side are left out; `lines` has the others."""

    def __init__(self, model: Model, examples: Sequence[Example], options: TrainOptions):
        if not isinstance(model, FlaxModel) or not isinstance(model.decoder, Transformer):
            raise ValueError("training needs a checkpoint that the flax back end implements")
        if model.shards > 1:
            raise ValueError("training runs on one device, so it takes no model_shards")
        if any(leaf.dtype != np.float32 for leaf in jax.tree.leaves(model.params)):
            raise ValueError("training needs dtype float32: bfloat16 would round the updates away")
        self._model, self._decoder, self._options = model, model.decoder, options
        self._recipe, self.reward = RECIPES[options.learning.loss], Reward(options, examples)
        if self._recipe.reads_references and not have_references(examples):
            raise ValueError(f"the loss {options.learning.loss} needs references")
        if self._recipe.samples:
            self.reward.check_references(examples, "references or references_field")
        targets = [example.target for example in examples]
        self.pairs, self.warnings = encode_pairs(model, examples, targets)
        has_sources = (each for each, (ids, _) in zip(examples, self.pairs, strict=True) if ids)
        self.lines = [example.line for example in has_sources if self._has_enough(example)]
        if not self.lines:
            raise ValueError("there is no pair to train on: every line is blank on one side")
        if left_out := len(examples) - len(self.lines):
            self.warnings.append(f"{left_out} pairs with a blank side are left out")
        self._size = min(options.learning.batch_size, len(self.lines))
        self._one_at_a_time, self.decoding_gb = self._plan_memory()
        # Samples go on from the prompt as it is written, and a reference may take its last space.
        self._inputs: list[Encoded] = [source for source, _ in self.pairs]
        if self._recipe.samples:
            self._explorer = Explorer(model, examples, options, self.reward, self.decoding_gb)
            self._inputs = [example.ids for example in self._explorer.examples]
        self._loss = self._recipe.loss(self._decoder, options.learning, options.method.k)
        self._optimizer = self._recipe.trained.optimizer(options.learning)

    def _has_enough(self, example: Example) -> bool:
        """Whether an example has the reference that it needs, if the job has any."""
        if example.target or example.references is None:
            return True
        return not self._recipe.reads_references and self.reward.takes_no_answer(example)

    def start(self, params: PyTree = None) -> TrainState:
        """The state before any update, from the model's parameters unless others are given."""
        params = self._model.params if params is None else params
        trained = self._recipe.trained.start(self._decoder, params, self._options.method.seed)
        return TrainState(0, trained, self._optimizer.init(trained))

    def model_at(self, state: TrainState) -> FlaxModel:
        params = self._recipe.trained.model_params(state.params)
        return dataclasses.replace(self._model, params=params, loaded_weights=())

    def advance(self, state: TrainState) -> tuple[TrainState, Figures]:
        """The next state, and figures of the step: its loss, and those of any samples."""
        epoch, place = divmod(state.step, len(self.lines) // self._size)
        order = np.random.default_rng([self._options.method.seed, epoch]).permutation(self.lines)
        lines = order[place * self._size :][: self._size].tolist()
        batch, figures = (
            self._sample(state, lines) if self._recipe.samples else (self._pad(lines), {})
        )
        params, optimizer, loss = training.train_step(
            self._loss, self._optimizer, state.params, state.optimizer, batch, self._one_at_a_time
        )
        if not math.isfinite(loss):
            raise FloatingPointError("the loss or its gradient is not finite")
        return TrainState(state.step + 1, params, optimizer), {"loss": float(loss)} | figures

    def _sides(self, lines: list[int]) -> tuple[list[Encoded], list[Encoded]]:
        return [self._inputs[n - 1] for n in lines], [self.pairs[n - 1][1] for n in lines]

    def _pad(self, lines: list[int]) -> training.Pairs:
        sources, targets = self._sides(lines)
        size = _bucket(max(map(len, sources + targets)))
        # Padding must not run past the model's positions.
        before = [self._decoder.start_ids] if self._decoder.encoder_layers else sources
        room = (self._decoder.max_positions or math.inf) - max(map(len, before))
        steps = int(max(min(size, room), *map(len, targets)))
        return training.Pairs(pad(sources, size), *pad(targets, steps))

    def _sample(self, state: TrainState, lines: list[int]) -> tuple[training.Rollouts, Figures]:
        beams, reward = self._explorer.draw(self.model_at(state), lines, state.step)
        sources, targets = self._sides(lines)
        size = _bucket(max(map(len, sources)))
        prompts = pad(sources, size)
        references = pad(targets, max(size, _bucket(max(map(len, targets)))))
        longest = max(size, _bucket(int(beams.length.max())))
        beams = beams.with_width(min(longest, self._options.distribution.max_new_tokens))
        batch = training.Rollouts.of(prompts, beams, reward / self.reward.scale)
        batch = with_log_ratio(self._decoder, self._model.params, batch, beams.log_prob)
        inputs = self._recipe.trained.loss_inputs(prompts, references)
        return batch._replace(inputs=inputs), figures_of(beams, reward, np.asarray(batch.log_ratio))

    def _plan_memory(self) -> tuple[bool, float]:
        """Whether a step takes one example at a time, and the GB that are left for decoding."""
        options, decoder, recipe = self._options, self._decoder, self._recipe
        longest = max(len(side) for n in self.lines for side in self.pairs[n - 1])
        steps = _bucket(max(longest, options.distribution.max_new_tokens * recipe.samples))
        rows = options.method.k if recipe.samples or recipe.searches else 1
        rows *= options.spending.repeats if recipe.samples else 1
        shape = decoder.shape
        layer = 12 * shape.width + 3 * shape.hidden + 3 * shape.heads * steps
        # A loss that steps through the decoder keeps each step's cache.
        layer += 2 * shape.width * steps * recipe.searches
        # Rollouts are padded to no more than their limit.
        written = min(steps, options.distribution.max_new_tokens) if recipe.samples else steps
        example = 4 * rows * written * (4 * decoder.vocabulary + decoder.layers * layer)
        example += 4 * steps * (decoder.encoder_layers or decoder.layers) * layer
        fixed = (
            memory.RUNTIME_BYTES + _COMPILING_BYTES + _COPIES * size_in_bytes(self._model.params)
        )
        allowed, what = (
            memory.limit(options.resources.memory_gb),
            f"training on sequences of up to {steps} tokens",
        )
        memory.require(fixed + example, allowed, what, "lower k, repeats or max_new_tokens")
        room = allowed - fixed
        enough = min(room, _CPU_STEP_BYTES) if tuning().piecewise else room
        # Decoding comes between steps. It counts one copy itself, and no gradient is held.
        held = _COMPILING_BYTES + (_COPIES - 3) * size_in_bytes(self._model.params)
        return self._size * example > enough, (allowed - held) / memory.GB


def _bucket(length: int) -> int:
    return padded_length(length, _SHORTEST)
