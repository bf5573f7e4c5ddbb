"""Logits processors, as part of what is sampled, scored and trained on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import cpsbs_jax
from cpsbs_jax import Target, processors, sequence_log_probs
from experiments.exact import padded
from tests import toys
from tests.enumerable import Enumerable
from tests.saved import refusal
from tests.support import assert_mean, first_is_fast
from tests.toys import PARAMS, SAMPLERS, TOY, K
from tests.vocabularies import write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def favours_the_last(logits, tokens, length):
    return logits.at[tokens[length - 1]].add(jnp.where(length > 0, 1.0, 0.0))


# Each with what it does to the logits after a prefix, in plain NumPy.
def _penalised(row, y):
    return [(x * 1.5 if x < 0 else x / 1.5) if t in y else x for t, x in enumerate(row)]


def _banned(row, is_banned):
    return [-np.inf if is_banned(t) else x for t, x in enumerate(row)]


BY_HAND = {
    processors.MinLength(2, (0,)): lambda row, y: _banned(row, lambda t: t == 0 and len(y) < 2),
    processors.NoRepeatNgram(2): lambda row, y: _banned(row, lambda t: len(y) == 2 and y == (t, t)),
    processors.RepetitionPenalty(1.5): _penalised,
    processors.MinP(0.3): lambda row, y: _banned(row, lambda t: row[t] < max(row) + np.log(0.3)),
    favours_the_last: lambda row, y: [x + (y[-1:] == (t,)) for t, x in enumerate(row)],
}
EVERY = tuple(BY_HAND)


def enumerated(chain, temperature):
    table = PARAMS.astype(float)
    prefixes = [(), *((a,) for a in range(4)), *((a, b) for a in range(4) for b in range(4))]
    for each in chain:
        table = np.array([BY_HAND[each](row, y) for row, y in zip(table, prefixes, strict=True)])
    return TOY.enumerate(table, temperature)


def check(name, chain):
    exact, own = enumerated(chain, 0.8), TOY.enumerate(PARAMS)
    beams = toys.run(
        SAMPLERS[name](K), temperature=0.8, runs=6000, truncation={"processors": chain}
    )
    chances, lengths = np.exp(list(exact.values())), np.array(list(map(len, exact)))
    groups = np.array([[y[0] == 2, y[-1] == 0, len(set(y)) < len(y), 1] for y in exact])
    assert_mean(toys.weights_by_sequence(beams, exact) @ groups, chances @ groups)
    assert_mean(beams.stepwise, [special.entr(chances).sum(), chances @ lengths])
    found = toys.sequences(beams)[0]
    assert beams.log_prob[0, : len(found)] == pytest.approx([exact[y] for y in found], abs=1e-5)
    assert beams.model_log_prob[0, : len(found)] == pytest.approx([own[y] for y in found], abs=1e-5)


@pytest.mark.parametrize(
    "name", first_is_fast(["pivotal", *(n for n in SAMPLERS if "pivotal" not in n)])
)
def test_every_sampler_is_unbiased_under_all_of_them_together(name):
    check(name, EVERY)


@pytest.mark.parametrize("chain", [*((each,) for each in EVERY), EVERY[3:1:-1]])
def test_each_one_defines_the_distribution_that_is_scored(chain):
    exact = enumerated(chain, 0.8)
    tokens, lengths = padded(list(exact), 3)[None], np.array([list(map(len, exact))])
    found = sequence_log_probs(
        TOY, PARAMS, np.zeros((1, 4)), tokens, lengths, Target(0.8, processors=chain)
    )
    assert found[0][0] == pytest.approx(list(exact.values()), abs=1e-5)


def test_mass_that_a_dead_end_loses_is_reported_and_inside_the_interval():
    toy = Enumerable()
    toy.params[1, 1 + 3] = -np.inf
    lost = special.softmax(toy.params[1, 0])[3]
    options = {"metric": "length", "budget": 16, "max_new_tokens": 5}
    with pytest.warns(UserWarning, match="no token was possible"):
        (found,) = cpsbs_jax.estimate(toy.model, [[1]], **options)
    assert found.lost_mass == pytest.approx(lost, rel=1e-4) and lost > 0.05
    assert found.interval[1] >= found.estimate + 5 * lost or found.interval[1] == 5


@pytest.mark.torch
@pytest.mark.parametrize("backend", ["flax", "transformers"])
def test_the_flags_mean_what_they_do_in_transformers(tmp_path, backend):
    import torch
    import transformers

    folder = write_causal(tmp_path, "unigram")
    model, prompt = cpsbs_jax.load(folder, backend=backend), [7, 8, 7, 9, 7]
    options = {"min_new_tokens": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.7}
    options |= {"min_p": 0.1, "temperature": 0.8}
    found = cpsbs_jax.sample(model, [prompt], k=6, max_new_tokens=6, **options)[0].hypotheses
    scores = cpsbs_jax.score(
        model, [prompt] * 6, [h.tokens for h in found], end_token=False, **options
    )
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.7),
            transformers.NoRepeatNGramLogitsProcessor(2),
            transformers.MinNewTokensLengthLogitsProcessor(len(prompt), 3, 1),
            transformers.TemperatureLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.1),
        ]
    )
    for h, score in zip(found, scores, strict=True):
        ids = torch.tensor([prompt + h.tokens])
        logits = module(ids).logits.detach()
        steps = range(len(prompt), ids.shape[1])
        total = sum(
            theirs(ids[:, :t], logits[:, t - 1]).log_softmax(-1)[0, ids[0, t]] for t in steps
        )
        assert [h.log_prob, score.log_prob] == pytest.approx([float(total)] * 2, abs=1e-4)


def test_a_processor_that_cannot_run_is_refused(cpsbs, tiny_folder):
    flags = f"--model={tiny_folder}", "--input=src", "--processors=math:sin"
    assert "processor(logits, tokens, length) must run in JAX" in refusal(cpsbs, "sample", *flags)
    with pytest.raises(ValueError, match="must give logits"):
        Target(processors=[lambda logits, tokens, length: jax.nn.logsumexp(logits)]).processed(
            jnp.zeros(4), jnp.zeros(3, int), 0
        )
