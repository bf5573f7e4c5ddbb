"""From sentence pairs to updates. A step depends only on the state, the options and the pairs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cpsbs_jax import training
from cpsbs_jax.models.layers import Shape
from cpsbs_jax.models.transformer import Prompt, Transformer
from cpsbs_jax.pipeline import memory
from cpsbs_jax.pipeline.engine import Engine, Request
from cpsbs_jax.pipeline.estimating import references_by_line
from cpsbs_jax.pipeline.methods import build_strategies
from cpsbs_jax.pipeline.model import Model, pad
from cpsbs_jax.pipeline.train_options import SAMPLED_LOSSES, TrainOptions
from cpsbs_jax.search.prefixes import size_in_bytes
from cpsbs_jax.text.metrics import REFERENCE_METRICS, text_metric
from cpsbs_jax.types import Beams, PyTree

# Apart from the random streams of `sample` and `estimate`, which evaluation uses.
_STREAM = 16
_CRITIC = Shape(width=64, heads=4, kv_heads=4, head_size=16, hidden=128)
_CPU_STEP_BYTES = 1 * memory.GB


class State(NamedTuple):
    step: int  # updates so far
    params: PyTree  # for actor_critic, (actor's, critic's)
    optimizer: Any


class Training:
    """A checked job. Pairs with a blank side are left out; `lines` has the others."""

    def __init__(
        self,
        model: Model,
        sources: Sequence[str],
        references: Sequence[str | Sequence[str]],
        options: TrainOptions,
    ):
        self._model, self._sources, self._options = model, list(sources), options
        self._references = references_by_line(references, len(sources))
        self._metric = text_metric(options.metric, options.tokenize)
        self._strategy = build_strategies([options.method], options.sampling)[options.method]
        if not self._strategy.weighted:
            raise ValueError(f"{options.method} is a search, and gives no gradient; use a sampler")
        self._ids = model.encode_sources(sources)
        self._targets = [model.encode_target(r[0]) if r else [] for r in self._references]
        self.lines = [i + 1 for i, ids in enumerate(self._ids) if ids and self._targets[i]]
        if not self.lines:
            raise ValueError("there is no pair to train on: every line is blank on one side")
        self._size = min(options.batch_size, len(self.lines))
        self._one_at_a_time = self._plan_memory()
        if options.loss in SAMPLED_LOSSES:
            self._engine = Engine(model, sources, options.sampling)
        self._loss, self._optimizer = self._build_loss(), _optimizer(options)

    def start(self) -> State:
        params = self._model.params
        if isinstance(self._loss, training.ActorCritic):
            critic = _critic_for(self._model.decoder).init(jax.random.key(self._options.seed))
            # A critic that values every token alike gives the actor no gradient.
            params = params, critic | {"head": jnp.zeros_like(critic["embedding"])}
        return State(0, params, self._optimizer.init(params))

    def model_at(self, state: State) -> Model:
        params = state.params[0] if self._options.loss == "actor_critic" else state.params
        return dataclasses.replace(self._model, params=params)

    def advance(self, state: State) -> tuple[State, dict[str, float]]:
        """The next state, and figures of the step: its loss, and any reward of its samples."""
        epoch, place = divmod(state.step, len(self.lines) // self._size)
        order = np.random.default_rng([self._options.seed, epoch]).permutation(self.lines)
        lines = order[place * self._size :][: self._size].tolist()
        sides = [[side[line - 1] for line in lines] for side in (self._ids, self._targets)]
        batch: Any
        if self._options.loss in SAMPLED_LOSSES:
            batch, figures = self._sample(state, lines, sides)
        else:
            size = _bucket(max(map(len, sides[0] + sides[1])))
            targets = pad(sides[1], self._room(size, sides[0], sides[1]))
            batch, figures = training.Pairs(pad(sides[0], size), *targets), {}
        params, optimizer, loss = training.train_step(
            self._loss, self._optimizer, state.params, state.optimizer, batch, self._one_at_a_time
        )
        if not math.isfinite(loss):
            raise FloatingPointError("the loss or its gradient is not finite")
        return State(state.step + 1, params, optimizer), {"loss": float(loss)} | figures

    def _sample(self, state: State, lines: list[int], sides: list) -> tuple[Any, dict[str, float]]:
        options, engine = self._options, self._engine
        engine.use_params(self.model_at(state).params)
        requests = [Request(n, options.repeats, first=state.step * options.repeats) for n in lines]
        found = engine.run(
            self._strategy, requests, engine.batch(options.k, options.repeats), _STREAM
        )
        reward = np.stack([self._rewards(line, found[line]) for line in lines])
        beams = jax.tree.map(lambda *parts: np.stack(parts), *(found[line] for line in lines))
        figures = {
            "reward": float((np.exp(beams.log_weight) * reward).sum(axis=2).mean()),
            "unfinished": int((beams.valid & ~beams.finished).sum()),
        }
        size, longest = _bucket(max(map(len, sides[0]))), int(beams.length.max())
        inputs: Prompt | tuple[Prompt, Prompt] = pad(sides[0], size)
        if options.loss == "actor_critic":
            inputs = pad(sides[0], size), pad(sides[1], max(size, _bucket(max(map(len, sides[1])))))
        steps = min(max(size, _bucket(longest)), options.max_new_tokens)
        beams = beams._replace(tokens=beams.tokens[..., :steps])
        scale = 100 if options.metric in REFERENCE_METRICS else 1
        return training.Rollouts.of(inputs, beams, reward / scale), figures

    def _rewards(self, line: int, beams: Beams) -> np.ndarray:
        context = self._references[line - 1], self._sources[line - 1]
        texts = [h.text for run in self._engine.hypotheses(beams) for h in run]
        scores = {text: self._metric(text, *context) for text in dict.fromkeys(texts)}
        if any(np.ndim(score) for score in scores.values()):
            raise ValueError("a reward must be one number")
        rewards = np.zeros(beams.valid.shape, np.float32)
        rewards[beams.valid] = [scores[text] for text in texts]
        return rewards

    def _room(self, size: int, sources: list[list[int]], targets: list[list[int]]) -> int:
        """`size` steps, or fewer where padding would run past the model's positions."""
        positions = self._model.decoder.max_positions or math.inf
        return int(max(min(size, positions - max(map(len, sources))), *map(len, targets)))

    def _build_loss(self) -> Any:
        options, decoder = self._options, self._model.decoder
        match options.loss:
            case "minimum_risk":
                return training.MinimumRisk(decoder, options.temperature, options.baseline)
            case "beam_margin":
                return training.BeamMargin(decoder, options.k, options.margin)
            case "soft_beam":
                return training.SoftBeam(decoder, options.k, options.soft_temperature)
            case "actor_critic":
                critic = _critic_for(decoder)
                return training.ActorCritic(
                    decoder, critic, options.temperature, options.spread_penalty
                )
        return training.Likelihood(decoder)

    def _plan_memory(self) -> bool:
        """Whether a step must take one example at a time. Raises if not even that fits."""
        options, decoder = self._options, self._model.decoder
        lengths = [(len(self._ids[n - 1]), len(self._targets[n - 1])) for n in self.lines]
        for line, pair in zip(self.lines, lengths, strict=True):
            self._model.check_room(line, *pair)
        sampled = options.loss in SAMPLED_LOSSES
        steps = _bucket(max(*map(max, lengths), options.max_new_tokens * sampled))
        rows = (
            options.k * options.repeats if sampled else options.k if "beam" in options.loss else 1
        )
        shape = decoder.shape
        layer = 12 * shape.width + 3 * shape.hidden + 3 * shape.heads * steps
        # A loss that steps through the decoder keeps each step's cache.
        layer += 2 * shape.width * steps * ("beam" in options.loss)
        example = 4 * rows * steps * (4 * decoder.vocabulary + decoder.layers * layer)
        fixed = 8 * size_in_bytes(self._model.params)
        what = f"training on sequences of up to {steps} tokens"
        memory.require(
            fixed + example, options.sampling, what, "lower k, repeats or max_new_tokens"
        )
        room = memory.limit(options.sampling) - fixed
        room = min(room, _CPU_STEP_BYTES) if jax.default_backend() == "cpu" else room
        return self._size * example > room


def _bucket(length: int) -> int:
    return max(16, 1 << (length - 1).bit_length())


def _critic_for(actor: Transformer) -> Transformer:
    """A small encoder-decoder over the actor's vocabulary, which reads the reference."""
    return Transformer(_CRITIC, actor.vocabulary, 2, actor.eos_ids, "rotary", 1, query_scale=0.25)


def _optimizer(options: TrainOptions) -> optax.GradientTransformation:
    def adam(rate: Any) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(options.clip_norm), optax.adam(rate))

    if options.loss != "actor_critic":
        return adam(options.learning_rate)
    rates = {
        "actor": adam(lambda step: options.learning_rate * (step >= options.critic_warmup)),
        "critic": adam(options.critic_learning_rate),
    }
    return optax.partition(rates, ("actor", "critic"))
