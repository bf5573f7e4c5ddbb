"""The functional API, on a researcher's own Linen or NNX module."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from cpsbs_jax import Target, cps, decode, estimators, models, processors, strategies, training
from tests import toys
from tests.support import assert_mean, nnx_or_skip

V, T, INPUTS = 4, 3, jnp.zeros((1, 1))
EVERY = jnp.array(list(itertools.product(range(V), repeat=T)))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, inputs, tokens, *, train):
        summed = nn.Embed(V, V, embedding_init=nn.initializers.normal(1))(tokens).cumsum(axis=1)
        return nn.Dropout(0.5, deterministic=not train)(summed)


def nnx_module():
    nnx = nnx_or_skip()

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(V, V, embedding_init=nnx.initializers.normal(1), rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, inputs, tokens):
            return self.dropout(self.embed(tokens).cumsum(axis=1))

    return Nnx(nnx.Rngs(0))


def adapted(kind):
    if kind == "nnx":
        module = nnx_module()
        found = models.from_nnx(module, start_id=0, eos_ids=())
        assert not module.dropout.deterministic
        return found
    params = Linen().init(jax.random.key(0), INPUTS, EVERY[:1], train=False)
    return models.from_linen(Linen(), start_id=0, eos_ids=(), train=False), params


def reward(tokens):
    return (tokens == 2).sum(axis=-1) + 0.5 * (tokens[..., -1] == 1)


def exact_loss(table, top_k, penalty):
    """−E[reward] from the module's one table, with no dropout and none of the library."""
    logits = table[jnp.roll(EVERY, 1, axis=1).at[:, 0].set(0)].cumsum(axis=1)
    written = jax.nn.one_hot(EVERY, V)
    seen = written.cumsum(axis=1) - written > 0
    logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    logits = jnp.where(logits >= jnp.sort(logits)[..., -top_k, None], logits, -1e9)
    return -jnp.exp((jax.nn.log_softmax(logits) * written).sum(axis=(1, 2))) @ reward(EVERY)


@pytest.mark.core
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_the_gradient_is_exact_with_dropout_a_truncation_and_a_processor(kind):
    decoder, params = adapted(kind)
    target = Target(top_k=3, processors=[processors.RepetitionPenalty(2.0)])

    def loss(params, keys):  # it samples inside what is differentiated, with the older keys
        beams = decode(
            decoder, params, INPUTS, keys, strategies.Pivotal(3), max_new_tokens=T, target=target
        )
        return training.MinimumRisk(decoder)(
            params, training.Rollouts.of(INPUTS, beams, reward(beams.tokens))
        )

    keys = jax.random.split(jax.random.PRNGKey(0), (60, 1, 50))
    gradient = jax.jit(jax.grad(loss))
    found = [ravel_pytree(gradient(params, own))[0] for own in keys]
    (table,) = jax.tree.leaves(params)
    assert_mean(found, jax.grad(exact_loss)(table, 3, 2.0).ravel())
    with pytest.raises(AssertionError):
        assert_mean(found, jax.grad(exact_loss)(table, V, 1.0).ravel())


def test_an_nnx_module_with_dropout_trains():
    (decoder, params), optimizer = adapted("nnx"), optax.adam(0.1)
    batch, state = training.Pairs(INPUTS, EVERY[27:28], jnp.array([T])), optimizer.init(params)
    loss = training.Likelihood(decoder)
    trained, _, before = training.train_step(loss, optimizer, params, state, batch)
    assert loss(trained, batch) < before


def test_estimates_take_a_dict_and_error_bars_work_under_jit():
    beams = toys.run(strategies.Pivotal(toys.K), runs=toys.BLOCK)
    found = estimators.weighted_estimate(
        beams.log_weight, {"a": beams.length, "b": {"c": beams.valid}}
    )
    assert found["b"]["c"] == pytest.approx(1, abs=1e-5)
    traced, plain = jax.jit(estimators.error_bar)(found["a"]), estimators.error_bar(found["a"])
    assert np.array(traced.interval) == pytest.approx(np.array(plain.interval), rel=1e-5)


def test_a_results_inclusion_probability_is_how_often_it_is_drawn():
    beams = toys.run(strategies.CPSBS(2), steps=1, runs=4 * toys.BLOCK)
    held = beams.tokens[..., 0, None] == np.arange(4)
    chances = [np.exp(np.asarray(beams.log_inclusion)[held[..., t]][0]) for t in range(4)]
    assert_mean(held.any(axis=1), chances)


def test_float64_weights_give_float64_figures():
    weights = np.exp(np.random.default_rng(0).normal(size=6))
    sets = np.array([np.isin(range(6), own) for own in itertools.combinations(range(6), 3)])
    chances = np.where(sets, weights, 1).prod(axis=1)
    with jax.enable_x64():
        logs = np.append(np.log(weights), -np.inf)
        found = cps.inclusion_probs(logs, 3)
        assert found.dtype == np.float64 and found[-1] == 0
        assert found[:6] == pytest.approx(chances @ sets / chances.sum(), rel=1e-12)
        assert cps.log_partition(logs, 3) == pytest.approx(np.log(chances.sum()), rel=1e-12)
        assert cps.set_log_prob(logs, [0, 2, 1]) == pytest.approx(
            np.log(chances[0] / chances.sum())
        )
        assert len(set(cps.sample(jax.random.key(0), logs + 1e9, 3).tolist()) - {6}) == 3


def test_pivotal_sampling_on_a_vector_has_the_given_chances():
    probs = cps.proportional_probs(np.array([1, 20, 0, 2, 3, 2, 0.5]), 3)
    assert probs == pytest.approx(np.array([2, 8.5, 0, 4, 6, 4, 1]) / 8.5)
    keys = jax.random.split(jax.random.key(0), 4000)
    index = jax.vmap(lambda key: cps.sample_pivotal(key, probs, 3))(keys)
    assert (np.diff(index) > 0).all()
    assert_mean((index[..., None] == np.arange(7)).any(axis=1), probs)
    assert cps.proportional_probs([1, 0, 5], 3).tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="must sum to k"):
        cps.sample_pivotal(keys[0], probs, 2)
