"""What the train task needs to know of each loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cpsbs_jax import training
from cpsbs_jax.models.layers import Shape
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.tasks.train.options import Learning
from cpsbs_jax.training.step import Loss
from cpsbs_jax.types import PyTree

_CRITIC = Shape(width=64, heads=4, kv_heads=4, head_size=16, hidden=128)


class Alone:
    """The parameters that are trained are the model's."""

    def start(self, decoder: Transformer, params: PyTree, seed: int) -> PyTree:
        return params

    def model_params(self, trained: PyTree) -> PyTree:
        return trained

    def loss_inputs(self, sources: PyTree, references: PyTree) -> PyTree:
        return sources

    def optimizer(self, options: Learning) -> optax.GradientTransformation:
        return _adam(options.learning_rate, options)


class WithCritic(Alone):
    """They are (the model's, a critic's). The critic reads the reference, and learns first."""

    def start(self, decoder: Transformer, params: PyTree, seed: int) -> PyTree:
        critic = _critic_for(decoder).init(jax.random.key(seed))
        # A critic that values every token alike gives the actor no gradient.
        return params, critic | {"head": jnp.zeros_like(critic["embedding"])}

    def model_params(self, trained: PyTree) -> PyTree:
        return trained[0]

    def loss_inputs(self, sources: PyTree, references: PyTree) -> PyTree:
        return sources, references

    def optimizer(self, options: Learning) -> optax.GradientTransformation:
        rates = {
            "actor": _adam(
                lambda step: options.learning_rate * (step >= options.critic_warmup), options
            ),
            "critic": _adam(options.critic_learning_rate, options),
        }
        return optax.partition(rates, ("actor", "critic"))


class Recipe(NamedTuple):
    loss: Callable[[Transformer, Learning, int], Loss]  # the last is k
    samples: bool = False  # it takes Rollouts, and not Pairs
    searches: bool = False  # it steps a beam of k through the decoder
    reads_references: bool = True  # itself, and not only through a reward
    trained: Alone = Alone()


RECIPES = {
    "grpo": Recipe(
        lambda model, options, k: training.Grpo(model, options.kl_weight or 0),
        samples=True,
        reads_references=False,
    ),
    "minimum_risk": Recipe(
        lambda model, options, k: training.MinimumRisk(
            model, baseline=options.baseline, kl_weight=options.kl_weight or 0
        ),
        samples=True,
        reads_references=False,
    ),
    "likelihood": Recipe(lambda model, options, k: training.Likelihood(model)),
    "beam_margin": Recipe(
        lambda model, options, k: training.BeamMargin(model, k, options.margin), searches=True
    ),
    "soft_beam": Recipe(
        lambda model, options, k: training.SoftBeam(model, k, options.soft_temperature),
        searches=True,
    ),
    "actor_critic": Recipe(
        lambda model, options, k: training.ActorCritic(
            model, _critic_for(model), spread_penalty=options.spread_penalty
        ),
        samples=True,
        trained=WithCritic(),
    ),
}


def _critic_for(actor: Transformer) -> Transformer:
    """A small encoder-decoder over the actor's vocabulary."""
    return Transformer(_CRITIC, actor.vocabulary, 2, actor.eos_ids, "rotary", 1, query_scale=0.25)


def _adam(rate: optax.ScalarOrSchedule, options: Learning) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(options.clip_norm), optax.adam(rate))
