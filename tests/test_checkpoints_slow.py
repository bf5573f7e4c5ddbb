"""The two main methods on the real checkpoints. It takes minutes, so `make test` leaves it out."""

import jax
import numpy as np
import pytest

import cpsbs_jax
from tests.test_checkpoints import CAUSAL, T5S, column, load

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

METHODS = "cpsbs", "pivotal"


def assert_sound(sample, method, k):
    found = sample.hypotheses
    assert len({tuple(h.tokens) for h in found}) == len(found) == k
    assert np.isfinite([[h.log_prob, h.model_log_prob, h.log_weight] for h in found]).all()
    if method == "pivotal":
        assert sum(np.exp(h.log_weight) for h in found) == pytest.approx(1, abs=1e-4)


@pytest.mark.optimised
@pytest.mark.parametrize("method", METHODS)
def test_wide_beams_at_extreme_temperatures(method):
    for temperature in (0.01, 2.0):
        options = {"method": method, "k": 200, "temperature": temperature, "max_new_tokens": 8}
        (sample,) = cpsbs_jax.sample(load(T5S[0]), column(T5S[0], "source")[:1], **options)
        assert_sound(sample, method, 200)


@pytest.mark.parametrize(("name", "method"), list(zip(CAUSAL, METHODS, strict=True)))
def test_a_decoder_only_models_samples_have_their_teacher_forced_log_probs(name, method):
    model, sources = load(name), column(name, "source")[:1]
    (sample,) = cpsbs_jax.sample(model, sources, method=method, k=4, max_new_tokens=10)
    assert_sound(sample, method, 4)
    tokens = np.array([[[*h.tokens, *[0] * 10][:10] for h in sample.hypotheses]])
    length = np.array([[len(h.tokens) for h in sample.hypotheses]])
    arguments = model.decoder, model.params, model.prompts(sources), tokens, length
    forced = cpsbs_jax.sequence_log_probs(*arguments)[0][0]
    np.testing.assert_allclose([h.log_prob for h in sample.hypotheses], forced, atol=2e-3)


@pytest.mark.optimised
def test_two_token_entropy_against_the_exact_sum():
    model, sources = load(T5S[0]), column(T5S[0], "source")[:1]
    prompt = jax.tree.map(lambda leaf: leaf[0], model.prompts(sources))
    shared, cache, logits = jax.jit(model.decoder.prefill, static_argnums=2)(
        model.params, prompt, 2
    )

    @jax.jit
    def next_entropy(params, tokens):
        def one(token):
            log_probs = jax.nn.log_softmax(
                model.decoder.step(params, shared, cache, token, jax.numpy.int32(0))[1]
            )
            return -(jax.numpy.exp(log_probs) * log_probs).sum()

        return jax.vmap(one)(tokens)

    first = np.float64(jax.nn.log_softmax(logits))
    likely, rest = np.split(np.argsort(-first), [2048])
    second = np.concatenate([next_entropy(model.params, part) for part in np.split(likely, 8)])
    # After any other token, the entropy lies between 0 and log V. Both ends must be close enough.
    least = np.exp(first[likely]) @ np.where(likely == 1, 0, second) - np.exp(first) @ first
    exact = least + np.array([0, np.exp(first[rest]).sum() * np.log(logits.size)])
    (record,) = cpsbs_jax.estimate(model, sources, method="pivotal", max_new_tokens=2, repeats=1000)
    print(record.estimate, record.std_error, exact)
    assert (abs(record.estimate - exact) < 4 * record.std_error).all()


def test_a_prompts_trailing_space_goes_to_the_target():
    model = cpsbs_jax.load("distilbert/distilgpt2")
    found = cpsbs_jax.score(
        model, ["The train leaves at ", "The train leaves at"], ["noon", " noon"], end_token=False
    )
    assert [score.log_prob for score in found] == pytest.approx([-5.49, -5.49], abs=0.01)


def test_an_unknown_token_is_named_and_survives_rescoring():
    model = cpsbs_jax.load()
    with pytest.warns(UserWarning, match=r"writes nothing.*line 1"):
        (found,) = cpsbs_jax.sample(model, ["He is very naive."], method="beam", k=4)
    (best,) = cpsbs_jax.rescore([found], [cpsbs_jax.Scorer(model)])
    assert best.score == pytest.approx(found.hypotheses[0].log_prob, abs=1e-3)
