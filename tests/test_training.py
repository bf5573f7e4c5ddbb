import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cpsbs_jax import Target, decode, sequence_log_probs, training
from cpsbs_jax.strategies import Ancestral, BeamSearch, Pivotal
from experiments import exact, gradients
from tests import toys
from tests.support import assert_mean, first_is_fast
from tests.toys import PARAMS, SAMPLERS, TOY, K

INPUT = jnp.zeros((1, 4))
# The root's row and its children's: each of these gets a gradient in many runs.
OFTEN = np.s_[..., :5, :]


def sampled_gradients(loss, strategy):
    beams = toys.run(strategy, temperature=loss.temperature)
    beams = jax.tree.map(lambda leaf: leaf.reshape(-1, 1, 2, *leaf.shape[1:]), beams)
    inputs = jnp.zeros((toys.RUNS // 2, 1, 4))
    batches = training.Rollouts.of(inputs, beams, exact.matches(beams.tokens))
    return np.asarray(gradients.each_gradient(loss, PARAMS, batches))


@pytest.mark.parametrize("method", first_is_fast(SAMPLERS))
def test_the_mean_minimum_risk_gradient_is_exact(method):
    found = sampled_gradients(training.MinimumRisk(TOY, 0.8), SAMPLERS[method](K))
    truth = gradients.exact_gradient(TOY, PARAMS, 0.8)
    assert_mean(found[OFTEN], truth[OFTEN])
    assert_mean(found[:, 5:].sum(axis=1), truth[5:].sum(axis=0))


def test_a_baseline_from_the_same_set_is_biased():
    found = sampled_gradients(training.MinimumRisk(TOY, 0.8, "own_set_biased"), Pivotal(K))
    with pytest.raises(AssertionError):
        assert_mean(found[OFTEN], gradients.exact_gradient(TOY, PARAMS, 0.8)[OFTEN])


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_group_advantages(array):
    def advantages(weights, rewards, **options):
        with np.errstate(divide="ignore"):
            log_weight = np.log(np.float32(weights))
        return training.group_advantages(array(log_weight), array(np.float32(rewards)), **options)

    rewards = np.random.default_rng(0).normal(size=(2, 3, 4))
    plain = (rewards - rewards.mean(-1, keepdims=True)) / rewards.std(-1, keepdims=True)
    np.testing.assert_allclose(advantages(np.full((2, 3, 4), 7), rewards), plain, atol=1e-5)
    assert not advantages([1, 1], [0.3, np.nextafter(np.float32(0.3), 1)]).any()
    # The mean is 0.2 and the spread 0.4.
    weights, rewards = [8, 2, 0], [0, 1, np.nan]
    np.testing.assert_allclose(advantages(weights, rewards), [-1.2, 1.2, 0], rtol=1e-5)
    np.testing.assert_allclose(
        advantages(weights, rewards, scale=False), [-0.48, 0.48, 0], rtol=1e-5
    )
    assert not advantages(
        [[0.3, 0.6, 0.1, 0], [0] * 4], [[0.1, 0.1, 0.1, 5], [1, 2, 3, np.inf]]
    ).any()
    np.testing.assert_allclose(advantages([1, 1e-12], [1e30, 0]), [2e-6, -2e-6], rtol=1e-4)
    assert type(advantages(weights, rewards)) is type(array([0.0]))


@pytest.mark.parametrize("kind", [training.Grpo, training.MinimumRisk])
def test_with_every_output_in_the_group_the_gradient_with_its_kl_term_is_exact(kind):
    start = TOY.enumerate(PARAMS[::-1], 0.8)
    tokens, length = exact.padded(list(start), 3), np.array(list(map(len, start)))
    reward, at_start = exact.matches(tokens), np.array(list(start.values()))
    log_p = np.array(list(TOY.enumerate(PARAMS, 0.8).values()))
    p = np.exp(log_p)
    spread = np.sqrt(p @ (reward - p @ reward) ** 2) if kind is training.Grpo else 1

    def objective(params):
        """By the table alone. GRPO holds the spread still."""
        table, row, total = jax.nn.log_softmax(params / 0.8), np.zeros(len(p), int), 0
        for t in range(3):
            total += jnp.where(t < length, table[row, tokens[:, t]], 0)
            row = row * 4 + tokens[:, t] + 1
        return jnp.exp(total) @ (0.3 * (total - at_start) - reward / spread)

    def runs(values):
        return np.broadcast_to(values, (1, 2, *values.shape))

    parts = map(runs, (tokens, length, log_p, reward))
    batch = training.Rollouts(INPUT, *parts, log_ratio=runs(log_p - at_start))
    loss = kind(TOY, temperature=0.8, kl_weight=0.3)
    value, gradient = jax.jit(jax.value_and_grad(loss))(PARAMS, batch)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(objective))(PARAMS), atol=1e-5)
    assert value == pytest.approx(p @ (0.3 * (log_p - at_start) - reward), abs=1e-5)


def test_grpo_on_ancestral_samples_is_plain_grpo():
    beams = jax.tree.map(lambda leaf: leaf[:20, None], toys.run(Ancestral(K), temperature=0.8))
    reward = exact.matches(beams.tokens)
    batch = training.Rollouts.of(jnp.zeros((20, 4)), beams, reward)
    gap = reward - reward.mean(-1, keepdims=True)
    advantage = gap / np.maximum(reward.std(-1, keepdims=True), 1e-6)

    def plain(params):
        rollouts = batch.inputs, beams.tokens[:, 0], beams.length[:, 0]
        log_p = sequence_log_probs(TOY, params, *rollouts, Target(0.8))[0]
        return -(advantage[:, 0] * log_p).mean()

    ours, expected = jax.grad(training.Grpo(TOY))(PARAMS, batch), jax.grad(plain)(PARAMS)
    np.testing.assert_allclose(ours, expected, atol=1e-6)
    assert abs(expected).max() > 0.01


def plain_margin_loss(log_probs, reference, k, margin):
    mass = {}
    for tokens, log_prob in log_probs.items():
        for n in range(1, len(tokens) + 1):
            mass[tokens[:n]] = np.logaddexp(mass.get(tokens[:n], -np.inf), log_prob)
    beam, loss = [()], 0.0
    for n in range(1, len(reference) + 1):
        own = reference[:n]
        rivals = [
            y for y in mass if y != own and (y[:-1] in beam or (y in beam and y in log_probs))
        ]
        rivals.sort(key=lambda y: -mass[y])
        shortfall = margin + mass[rivals[0 if n == len(reference) else k - 1]] - mass[own]
        loss += max(shortfall, 0)
        beam = [own] if shortfall > 0 else [own, *rivals[: k - 1]]
    return loss


def test_the_margin_loss_is_zero_exactly_when_the_reference_stays_ahead():
    loss, zeros = jax.jit(jax.value_and_grad(training.BeamMargin(TOY, k=2, margin=0.5))), 0
    for seed in range(8):
        params = 2 * np.random.default_rng(seed).normal(size=PARAMS.shape).astype(np.float32)
        log_probs = TOY.enumerate(params)
        for reference in log_probs:
            batch = training.Pairs(INPUT, exact.padded([reference], 3), np.array([len(reference)]))
            value, gradient = loss(params, batch)
            expected = plain_margin_loss(log_probs, reference, 2, 0.5)
            assert value == pytest.approx(expected, abs=1e-4)
            assert (value == 0) == (expected == 0) == (not gradient.any())
            zeros += expected == 0
    assert zeros >= 3


def test_the_soft_beams_loss_tends_to_the_hard_beams(tiny_model):
    decoder, params = tiny_model.decoder, tiny_model.params
    # A likelier end token lets some hypotheses finish on the way.
    params = params | {"embedding": params["embedding"].at[1].set(0.9 * params["embedding"][14])}
    inputs = tiny_model.prompts(["a b c", "d e f g", "h i", "j k l a", "e b", "c"])
    tokens = exact.padded(
        [(14, 14, 5, 1), (5, 11, 1), (14, 1), (1,), (3, 14, 13, 14, 1), (7, 1)], 5
    )
    batch, keys = training.Pairs(inputs, tokens, (tokens > 0).sum(axis=1)), jax.random.key(0)
    beams = decode(
        decoder, params, inputs, jax.random.split(keys, (6, 1)), BeamSearch(3), max_new_tokens=5
    )
    best = np.where(np.arange(5) < beams.length[:, 0, :1], beams.tokens[:, 0, 0], -1)
    hard = (best != np.where(tokens > 0, tokens, -1)).sum(axis=1).mean()
    soft = jax.jit(lambda t: training.SoftBeam(decoder, 3, t)(params, batch))
    gaps = [abs(soft(t) - hard) for t in (1.0, 1e-6)]
    assert beams.finished.any() and gaps[0] > 1e-2 and gaps[1] < 1e-4


def test_the_critic_converges_to_the_exact_values_and_then_gives_the_exact_gradient():
    log_probs = TOY.enumerate(PARAMS)
    tokens, p = exact.padded(list(log_probs), 3), np.exp(list(log_probs.values()))
    parts = tokens, list(map(len, log_probs)), np.log(p), exact.matches(tokens)
    batch = training.Rollouts((INPUT, INPUT), *(jnp.array(part)[None, None] for part in parts))
    loss, params = training.ActorCritic(TOY, TOY), (PARAMS, np.zeros_like(PARAMS))
    rate = optax.cosine_decay_schedule(0.05, 500)
    optimizer = optax.partition({0: optax.set_to_zero(), 1: optax.adam(rate)}, (0, 1))
    state = optimizer.init(params)
    for _ in range(500):
        params, state, _ = training.train_step(loss, optimizer, params, state, batch)
    for first, second in [(1, 0), (1, 2), (3, 3)]:
        for row, prefix in ((0, (first,)), (first + 1, (first, second))):
            below = (tokens[:, : len(prefix)] == prefix).all(axis=1)
            value = np.average(exact.matches(tokens)[below], weights=p[below])
            assert params[1][row, prefix[-1]] == pytest.approx(value, abs=1e-3)
    found = jax.grad(loss)(params, batch)[0]
    np.testing.assert_allclose(found, gradients.exact_gradient(TOY, PARAMS, 1.0), atol=1e-4)


def test_one_example_at_a_time_gives_the_same_update_and_nan_is_reported():
    batch = training.Pairs(jnp.eye(4)[:2], jnp.array([[1, 2, 0], [3, 0, 0]]), jnp.array([3, 2]))
    loss, optimizer = training.Likelihood(TOY), optax.sgd(1.0)
    arguments = loss, optimizer, PARAMS, optimizer.init(PARAMS), batch
    together, apart = training.train_step(*arguments), training.train_step(*arguments, True)
    np.testing.assert_allclose(together[0], apart[0], atol=1e-6)
    assert loss(together[0], batch) < together[2] == pytest.approx(float(apart[2]))
    broken = np.where(np.arange(21)[:, None] == 20, np.inf, PARAMS)
    assert np.isnan(training.train_step(loss, optimizer, broken, *arguments[3:])[2])
