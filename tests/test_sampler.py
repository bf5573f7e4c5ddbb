"""A sampler that its caller keeps."""

import itertools
import re

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.engines.flax import compiled
from tests.enumerable import Enumerable
from tests.support import LEVEL, assert_mean, chi_square_p

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY = Enumerable([b" a", b" b", b" c"], depth=3)


def test_calls_are_independent_and_compile_once():
    exact, sampler = TOY.outputs(), cpsbs_jax.Sampler(TOY.model, k=1, max_new_tokens=3)
    drawn = [tuple(sampler.draw([[1]])[0].hypotheses[0].tokens)]
    programs = compiled.advance.jitted._cache_size(), compiled.admit.jitted._cache_size()
    drawn += [tuple(sampler.draw([[1]])[0].hypotheses[0].tokens) for _ in range(199)]
    assert (compiled.advance.jitted._cache_size(), compiled.admit.jitted._cache_size()) == programs
    assert chi_square_p(drawn, exact) > LEVEL
    first = {token: sum(p for y, p in exact.items() if y[0] == token) for token in range(4)}
    together = {(a, b): first[a] * first[b] for a, b in itertools.product(first, repeat=2)}
    neighbours = [(a[0], b[0]) for a, b in zip(drawn[::2], drawn[1::2], strict=True)]
    assert chi_square_p(neighbours, together) > LEVEL


@pytest.mark.slow
def test_a_seed_repeats_the_series_that_sample_gives(tiny_model):
    options, sources = {"k": 3, "max_new_tokens": 4, "seed": 5}, ["a b c", "", "d e"]
    sampler = cpsbs_jax.Sampler(tiny_model, **options)
    series = sampler.draw(sources[:1]) + sampler.draw(sources)  # the second call needs more room
    stored = cpsbs_jax.sample(tiny_model, sources, repeats=2, **options)
    expected = [stored[0], *stored[1::2]]
    tokens = [[[h.tokens for h in s.hypotheses] for s in each] for each in (series, expected)]
    assert tokens[0] == tokens[1] and [s.repeat for s in series] == [0, 1, 1, 1]


def test_a_name_fixes_a_run_in_any_call_and_place():
    sampler, names = cpsbs_jax.Sampler(TOY.model, k=1, max_new_tokens=3), list(map(str, range(200)))
    runs, reversed_runs = (sampler.draw([[1]] * 200, each) for each in (names, names[::-1]))
    drawn = [tuple(run.hypotheses[0].tokens) for run in runs]
    assert drawn == [tuple(run.hypotheses[0].tokens) for run in reversed(reversed_runs)]
    assert chi_square_p(drawn, TOY.outputs()) > LEVEL
    assert [run.line for run in sampler.draw([[1], [2]], ["same", "same"])] == [1, 2]


def every_sequence(longest=3):
    return [list(y) for n in range(longest + 2) for y in itertools.product(range(4), repeat=n)]


def test_log_prob_sums_to_one_under_a_truncation_a_stop_and_a_limit():
    sampler = cpsbs_jax.Sampler(TOY.model, k=4, top_k=3, stop=" b c", max_new_tokens=3)
    outputs = [*every_sequence(), [9], [-1]]
    log_probs = sampler.log_prob([[1]] * len(outputs), outputs)
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)
    by_tokens = dict(zip(map(tuple, outputs), log_probs, strict=True))
    assert by_tokens[2, 3, 0] == by_tokens[(1,)] == by_tokens[0, 1] == -np.inf
    runs = sampler.draw([[1]] * 200)
    for hypothesis in (h for run in runs for h in run.hypotheses):
        assert by_tokens[tuple(hypothesis.tokens)] == pytest.approx(hypothesis.log_prob, abs=1e-4)
    lengths = [sum(np.exp(h.log_weight) * len(h.tokens) for h in run.hypotheses) for run in runs]
    assert_mean(lengths, np.exp(log_probs) @ list(map(len, outputs)))


@pytest.mark.parametrize("cut", ["text", "wrong"])
def test_a_constraint_rules_outputs_out_and_divides_nothing(cut):
    sampler = cpsbs_jax.Sampler(TOY.model, k=4, regex=".*c.*", max_new_tokens=3, cut=cut)
    exact, outputs = TOY.outputs(), every_sequence()
    for tokens, log_prob in zip(
        outputs, sampler.log_prob([[1]] * len(outputs), outputs), strict=True
    ):
        counts = re.search(b"c", TOY.written(tokens)) and (cut == "text" or tokens[-1] == 0)
        assert np.exp(log_prob) == pytest.approx(
            exact.get(tuple(tokens), 0) * bool(counts), abs=1e-6
        )


def test_what_a_sampler_cannot_do_is_refused(tiny_model):
    with pytest.raises(TypeError, match="no option repeats"):
        cpsbs_jax.Sampler(tiny_model, repeats=2)
    with pytest.raises(ValueError, match="each a list of token ids"):
        cpsbs_jax.Sampler(tiny_model).log_prob(["a"], ["b"])
