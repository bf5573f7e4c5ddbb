"""From sentence pairs to updates. A step depends only on the state, the options and the pairs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from cpsbs_jax import training
from cpsbs_jax.common.checked import listed
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.flax.model import FlaxModel
from cpsbs_jax.engines.flax.padding import pad
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds, Stream
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Resources
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Encoded, Request
from cpsbs_jax.engines.system import System
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS, gain_sign, metric_name
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search.chunks import size_in_bytes
from cpsbs_jax.strategies.named import build_strategy, chosen_method
from cpsbs_jax.tasks.pipeline.metrics import OF_PROBABILITIES, Metrics, refuse_unheeded
from cpsbs_jax.tasks.score import encode_pairs
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.recipes import RECIPES
from cpsbs_jax.types import PyTree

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
        self._model, self._decoder, self._options = model, model.decoder, options
        self._recipe, (self._metric,) = (
            RECIPES[options.learning.loss],
            listed(options.grading.metric),
        )
        if self._metric in OF_PROBABILITIES:
            raise ValueError(f"a reward is a metric of a text, and {self._metric} is not")
        refuse_unheeded([self._metric], options.grading, options.distribution.cut)
        self.metrics = Metrics({metric_name(self._metric): self._metric}, options.grading, examples)
        self.metrics.complaint = "gave a reward that is not one number, or not finite"
        strategy = build_strategy(chosen_method(options.method), options.method)
        if not strategy.weighted:
            name = options.method.method
            raise ValueError(f"{name} is a search, and gives no gradient; use a sampler")
        targets = [example.target for example in examples]
        self.pairs, self.warnings = encode_pairs(model, examples, targets)
        self.lines = [i + 1 for i, (ids, _) in enumerate(self.pairs) if ids and targets[i]]
        if not self.lines:
            raise ValueError("there is no pair to train on: every line is blank on one side")
        if left_out := len(examples) - len(self.lines):
            self.warnings.append(f"{left_out} pairs with a blank side are left out")
        self._size = min(options.learning.batch_size, len(self.lines))
        self._one_at_a_time, self.decoding_gb = self._plan_memory()
        # Samples go on from the prompt as it is written, and a reference may take its last space.
        self._inputs: list[Encoded] = [source for source, _ in self.pairs]
        if self._recipe.samples:
            system = System(model, options.distribution, Resources(memory_gb=self.decoding_gb))
            self._examples = system.read(examples)
            self._sampler = KeyedSampler(system, strategy, self._examples, options.spending.repeats)
            self._inputs = [example.ids for example in self._examples]
        self._loss = self._recipe.loss(self._decoder, options.learning, options.method.k)
        self._optimizer = self._recipe.trained.optimizer(options.learning)

    def start(self, params: PyTree = None) -> TrainState:
        """The state before any update, from the model's parameters unless others are given."""
        params = self._model.params if params is None else params
        trained = self._recipe.trained.start(self._decoder, params, self._options.method.seed)
        return TrainState(0, trained, self._optimizer.init(trained))

    def model_at(self, state: TrainState) -> FlaxModel:
        return dataclasses.replace(
            self._model, params=self._recipe.trained.model_params(state.params)
        )

    def advance(self, state: TrainState) -> tuple[TrainState, dict[str, float]]:
        """The next state, and figures of the step: its loss, and any reward of its samples."""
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

    def _sample(
        self, state: TrainState, lines: list[int]
    ) -> tuple[training.Rollouts, dict[str, float]]:
        options, repeats = self._options, self._options.spending.repeats
        self._sampler.system.model = self.model_at(state)
        requests = [
            Request(self._examples[n - 1], repeats, first=state.step * repeats) for n in lines
        ]
        drawn = self._sampler.draw(requests, Seeds(options.method.seed, Stream.TRAINING))
        work = ((self._examples[line - 1], drawn[line].texts, drawn[line]) for line in lines)
        reward = np.stack([self._rewards(*each) for each in self.metrics.graders.ahead(work)])
        beams = jax.tree.map(lambda *parts: np.stack(parts), *(drawn[n].beams for n in lines))
        figures = {
            "reward": float((np.exp(beams.log_weight) * reward).sum(axis=2).mean()),
            "unfinished": int((beams.valid & ~beams.finished).sum()),
        }
        sources, targets = self._sides(lines)
        size = _bucket(max(map(len, sources)))
        references = pad(targets, max(size, _bucket(max(map(len, targets)))))
        inputs = self._recipe.trained.loss_inputs(pad(sources, size), references)
        steps = min(
            max(size, _bucket(int(beams.length.max()))), options.distribution.max_new_tokens
        )
        beams = beams.with_width(steps)
        scale = 100 if self._metric in SACREBLEU_METRICS else 1
        return training.Rollouts.of(inputs, beams, reward / scale), figures

    def _rewards(self, example: Example, outputs: Outputs) -> np.ndarray:
        (name,) = self.metrics.named
        try:
            rewards = self.metrics.values(name, example, outputs).taken
        except ValueError as error:
            raise FloatingPointError(str(error)) from None  # so that the last checkpoint is named
        if rewards.ndim != 2:
            raise ValueError(f"line {example.line}: {name} {self.metrics.complaint}")
        return gain_sign(self._metric) * rewards.astype(np.float32)

    def _plan_memory(self) -> tuple[bool, float]:
        """Whether a step takes one example at a time, and the GB that are left for decoding."""
        options, decoder, recipe = self._options, self._decoder, self._recipe
        longest = max(len(side) for n in self.lines for side in self.pairs[n - 1])
        steps = _bucket(max(longest, options.distribution.max_new_tokens * recipe.samples))
        rows = (
            options.method.k * options.spending.repeats
            if recipe.samples
            else options.method.k
            if recipe.searches
            else 1
        )
        shape = decoder.shape
        layer = 12 * shape.width + 3 * shape.hidden + 3 * shape.heads * steps
        # A loss that steps through the decoder keeps each step's cache.
        layer += 2 * shape.width * steps * recipe.searches
        example = 4 * rows * steps * (4 * decoder.vocabulary + decoder.layers * layer)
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
    return max(16, 1 << (length - 1).bit_length())
