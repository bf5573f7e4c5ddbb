"""A step's samples, their rewards, and the figures that the log gives of them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds, Stream
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import TRUNCATIONS, Resources
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.system import System
from cpsbs_jax.strategies.named import build_strategy, chosen_method
from cpsbs_jax.tasks.train.options import TrainOptions
from cpsbs_jax.tasks.train.rewards import Reward
from cpsbs_jax.training import Rollouts
from cpsbs_jax.types import Beams, Decoder, PyTree

Figures = dict[str, float]


class Explorer:
    """Draws from the model as it stands at each step."""

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        options: TrainOptions,
        reward: Reward,
        memory_gb: float,
    ):
        strategy = build_strategy(chosen_method(options.method), options.method)
        if not strategy.weighted:
            name = options.method.method
            raise ValueError(f"{name} is a search, and gives no gradient; use a sampler")
        if options.learning.loss == "grpo" and strategy.k < 2:
            raise ValueError("grpo compares the outputs of a group, so k must be at least 2")
        system = System(model, options.distribution, Resources(memory_gb=memory_gb))
        self.examples, self._reward = system.read(examples), reward
        self._runs = options.spending.repeats
        self._seeds = Seeds(options.method.seed, Stream.TRAINING)
        self._sampler = KeyedSampler(system, strategy, self.examples, self._runs)

    def draw(self, model: Model, lines: list[int], step: int) -> tuple[Beams, np.ndarray]:
        """The samples of these lines, and their rewards [B, R, K]."""
        self._sampler.system.model = model
        examples = [self.examples[line - 1] for line in lines]
        requests = [Request(each, self._runs, first=step * self._runs) for each in examples]
        drawn = self._sampler.draw(requests, self._seeds)
        rewards = self._reward.of([(each, drawn[each.line]) for each in examples])
        beams = jax.tree.map(lambda *parts: np.stack(parts), *(drawn[n].beams for n in lines))
        return beams, np.stack(list(rewards))


@functools.partial(jax.jit, static_argnames="decoder")
def with_log_ratio(decoder: Decoder, start: PyTree, batch: Rollouts, log_prob: Array) -> Rollouts:
    """The rollouts with log p − log p_start, where `start` holds the first parameters.

    The starting model is not truncated: it would rule out what the new one writes, and KL would
    be infinite.
    """

    def at_start(one: Rollouts) -> Array:
        whole = one.target_or(None, None).replace(**dict.fromkeys(TRUNCATIONS))
        return one.log_probs(decoder, start, whole)

    log_ratio = log_prob - lax.map(at_start, batch)
    return batch._replace(log_ratio=jnp.where(batch.log_weight == -jnp.inf, 0, log_ratio))


def figures_of(beams: Beams, reward: np.ndarray, log_ratio: np.ndarray) -> Figures:
    """Means over a step's inputs, each output counting by its weight. Arrays are [B, R, K]."""
    valid, weight = np.asarray(beams.valid), np.exp(np.asarray(beams.log_weight, float))
    is_cut = valid & ~np.asarray(beams.finished)

    def expected(values: np.ndarray) -> float:
        return float((weight * np.where(valid, values, 0)).sum(axis=-1).mean())

    best = reward.max(axis=(1, 2), where=valid, initial=-np.inf)
    worst = reward.min(axis=(1, 2), where=valid, initial=np.inf)
    return {
        "reward": expected(reward),
        "kl": expected(log_ratio),
        "entropy": expected(-np.asarray(beams.log_prob)),
        "cut": expected(is_cut) / (expected(valid) or 1),
        "no_signal": float((best <= worst).mean()),
        "unfinished": int(is_cut.sum()),
    }
