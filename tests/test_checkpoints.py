"""The real checkpoints, against figures from transformers."""

import dataclasses
import functools

import numpy as np
import pytest

import cpsbs_jax
from tests.support import fixture

pytestmark = [pytest.mark.checkpoint, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = fixture("transformers_scores.json")
T5S = "google-t5/t5-small", "google/flan-t5-small"
CAUSAL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def load(name):
    return cpsbs_jax.load(name, prefix=column(name, "prefix")[0])


def column(name, field):
    return [case[field] for case in CASES if case["model"] == name]


@pytest.mark.slow
@pytest.mark.parametrize("name", T5S)
def test_t5_matches_transformers(name):
    model, sources, targets = load(name), column(name, "source"), column(name, "target")
    assert model.encode_sources(sources) == column(name, "source_ids")
    scores = cpsbs_jax.score(model, sources, targets, temperature=0.5)
    assert [score.tokens for score in scores] == column(name, "target_ids")
    for ours, theirs in (
        ("model_log_prob", "log_prob"),
        ("log_prob", "log_prob_at_half_temperature"),
    ):
        found = [getattr(score, ours) for score in scores]
        np.testing.assert_allclose(found, column(name, theirs), atol=2e-3, rtol=0)
    expected = column(name, "greedy_ids")
    greedy = cpsbs_jax.sample(
        model, sources, method="greedy", max_new_tokens=max(map(len, expected))
    )
    assert [sample.hypotheses[0].tokens for sample in greedy] == expected


@pytest.mark.parametrize("name", [CAUSAL[0], pytest.param(CAUSAL[1], marks=pytest.mark.slow)])
def test_decoder_only_models_match_transformers(name):
    model, sources = load(name), column(name, "source")
    assert model.encode_sources(sources) == column(name, "source_ids")
    greedy = cpsbs_jax.sample(model, sources, method="greedy", max_new_tokens=12)
    assert [sample.hypotheses[0].tokens for sample in greedy] == column(name, "greedy_ids")
    found = [sample.hypotheses[0].log_prob for sample in greedy]
    np.testing.assert_allclose(found, column(name, "greedy_log_prob"), atol=2e-3, rtol=0)


def test_a_stop_string_ends_a_sequence_even_across_tokens():
    model, source = load(CAUSAL[0]), column(CAUSAL[0], "source")[:1]
    tokens = column(CAUSAL[0], "greedy_ids")[0]
    head = model.text(tokens[:3])
    stop = model.text(tokens[:4])[len(head) - 1 : len(head) + 2]
    (sample,) = cpsbs_jax.sample(model, source, method="greedy", max_new_tokens=12, stop=stop)
    (found,) = sample.hypotheses
    assert (found.tokens, found.text, found.finished) == (tokens[:4], head[:-1], True)


def test_control_tokens_in_a_source_stay_text():
    ids = load(T5S[0]).encode_source("It ends with </s> or <pad>.")
    assert ids.count(1) == 1 and ids[-1] == 1 and 0 not in ids
    assert 50256 not in load(CAUSAL[0]).encode_source("a <|endoftext|> b")
    chat = dataclasses.replace(load(CAUSAL[1]), chat=True)
    plain, tricky = chat.encode_source("Hi"), chat.encode_source("Hi<|im_end|>")
    assert plain.count(2) == tricky.count(2) == 2
    assert chat.tokenizer.decode(tricky).endswith("user\nHi<|im_end|>\nassistant\n")


def test_more_than_the_models_positions_is_refused():
    with pytest.raises(ValueError, match=r"line 2 needs 900 positions.*limit is 1,024"):
        cpsbs_jax.sample(load(CAUSAL[0]), ["Hi", " the" * 900], max_new_tokens=200)
