"""The text-level calls, on a tiny checkpoint whose two-token outputs can be listed."""

import dataclasses
import itertools
from unittest import mock

import jax
import numpy as np
import pytest
import sacrebleu

import cpsbs_jax
from cpsbs_jax.records.kinds import Hypothesis, Sample
from cpsbs_jax.strategies import CPSBS
from cpsbs_jax.tasks.pipeline import job
from tests.support import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = {"k": 3, "max_new_tokens": 2}


@pytest.fixture(scope="module")
def truth(tiny_model):
    """Every output of at most two tokens for "a b c": (tokens, p)."""
    outputs = [(1,)] + [y for y in itertools.product(range(15), repeat=2) if y[0] != 1]
    tokens, length = np.array([(*y, 0)[:2] for y in outputs]), np.array(list(map(len, outputs)))
    arguments = tiny_model.decoder, tiny_model.params, tiny_model.prompts(["a b c"])
    log_prob = cpsbs_jax.sequence_log_probs(*arguments, tokens[None], length[None])[0][0]
    assert np.exp(log_prob).sum() == pytest.approx(1, abs=1e-5)
    return outputs, np.exp(np.float64(log_prob))


def shape(text, references):
    return [len(text), text in references]


def test_estimates_from_text_are_unbiased(tiny_model, truth):
    outputs, p = truth
    texts = list(map(tiny_model.text, outputs))
    expected = {
        "bleu": p @ [sacrebleu.sentence_bleu(text, ["l l", "k"]).score for text in texts],
        "chrf": p @ [sacrebleu.sentence_chrf(text, ["l l", "k"]).score for text in texts],
        "entropy": -p @ np.log(p),
        "length": p @ list(map(len, outputs)),
        "shape": p @ np.array([shape(text, ["l l", "k"]) for text in texts]),
    }
    options = {"metric": [*list(expected)[:4], shape], "estimator": ["ht", "stepwise"]}
    records = cpsbs_jax.estimate(
        tiny_model, ["a b c"], [["l l", "k"]], repeats=1500, **options, **SHORT
    )
    assert len(records) == 7
    for record in records:
        assert record.unbiased and record.method == "pivotal"
        assert_mean(record.values, expected[record.metric])
        np.testing.assert_allclose(record.estimate, np.mean(record.values, axis=0))


@pytest.mark.slow
def test_the_papers_estimators_approach_the_truth_as_m_grows(tiny_model):
    def total_weight(runs):
        options = {"estimator": ["hindsight", "frequency"], "inclusion_runs": runs, "top_k": 3}
        records = cpsbs_jax.estimate(
            tiny_model,
            ["a b c"],
            method="cpsbs",
            metric=lambda *_: 1,
            repeats=700,
            **options,
            **SHORT,
        )
        assert not any(record.unbiased for record in records)
        return [record.values for record in records]

    (hindsight, frequency), (_, rough) = total_weight(60), total_weight(6)
    assert np.mean(hindsight) == pytest.approx(1, abs=0.03)
    assert np.mean(rough) < np.mean(frequency) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_target_error_sizes_each_run_from_a_pilot_that_is_set_aside(tiny_model):
    options = SHORT | {"estimator": ["ht", "stepwise"], "repeats": 1500, "max_repeats": 4000}
    plain = cpsbs_jax.estimate(tiny_model, ["a b c"], **options)[0]
    goal = 0.8 * (plain.interval[1] - plain.estimate)
    sized = cpsbs_jax.estimate(tiny_model, ["a b c"], target_error=goal, **options)[0]
    assert 1500 < len(sized.values) < 4000 and sized.interval[1] - sized.estimate < goal
    np.testing.assert_allclose(sized.values[:1500], plain.values, rtol=1e-4)
    capped = cpsbs_jax.estimate(tiny_model, ["a b c"], target_error=goal / 10, **options)[0]
    assert len(capped.values) == 4000 and "target_missed" in capped.warnings


def test_no_draw_of_the_pilot_is_in_the_estimate(tiny_model):
    options = SHORT | {"repeats": 20, "target_error": 1e-4, "max_repeats": 30}
    with mock.patch.object(job, "_half_width", wraps=job._half_width) as sizing:
        (record,) = cpsbs_jax.estimate(tiny_model, ["a b c"], **options)
    pilot = np.array(sizing.call_args.args[0].values)
    assert (len(pilot), len(record.values)) == (20, 30)
    # On so small a model, two independent runs now and then agree.
    assert np.isclose(pilot[:, None], record.values, rtol=1e-6).any(axis=1).sum() < 10


def test_identical_draws_are_not_presented_as_certainty(tiny_model):
    options = {"method": "ancestral", "temperature": 0.3, "repeats": 10} | SHORT
    (record,) = cpsbs_jax.estimate(tiny_model, ["a b c"], ["z"], metric="exact_match", **options)
    assert set(record.values) == {0} and record.interval[0] == 0 < record.interval[1]


@pytest.mark.slow
def test_a_line_depends_on_its_number_and_not_on_its_batch(tiny_model):
    short, long = "a b", "c d e f " * 12
    options = {"method": "cpsbs", "k": 3, "max_new_tokens": 12, "seed": 5}
    together = cpsbs_jax.sample(tiny_model, [short, long], **options)
    keys = cpsbs_jax.run_keys(5, [1, 2], 1)
    for sample, source, key in zip(together, (short, long), keys, strict=True):
        arguments = tiny_model.decoder, tiny_model.params, tiny_model.prompts([source])
        alone = cpsbs_jax.decode(*arguments, key[None], CPSBS(3), max_new_tokens=12)
        forced = cpsbs_jax.sequence_log_probs(*arguments, alone.tokens[0], alone.length[0])[0]
        alone = jax.tree.map(lambda leaf: np.asarray(leaf[0, 0]), alone)
        for i, found in enumerate(sample.hypotheses):
            assert found.tokens == alone.tokens[i, : alone.length[i]].tolist()
            assert found.log_weight == pytest.approx(alone.log_weight[i], abs=1e-4)
            assert found.log_prob == pytest.approx(float(forced[0, i]), abs=1e-4)


def test_a_length_penalty_counts_only_generated_tokens(tiny_model):
    options = {"method": "beam", "length_penalty": 1.0, "k": 3, "max_new_tokens": 5}
    (sample,) = cpsbs_jax.sample(tiny_model, ["a " * 200], **options)
    for found in sample.hypotheses:
        assert found.score == pytest.approx(found.log_prob / len(found.tokens))


def test_coverage_and_a_length_model_enter_the_score(tiny_model):
    fitted = tiny_model.fit_length_model(["a", "a b", "a b c"], ["a", "a b", "a b c"])
    options = {"method": "beam", "length_model": fitted, "k": 3, "max_new_tokens": 5}
    for penalty in (0.0, 1.0):
        (sample,) = cpsbs_jax.sample(tiny_model, ["a b c d"], coverage_penalty=penalty, **options)
        for found in sample.hypotheses:
            rest = found.score - found.log_prob - fitted.log_probs(5, 5)[len(found.tokens)]
            assert -30 < rest < -0.01 if penalty else abs(rest) < 1e-4


def sample_of(texts, weights, log_probs):
    rows = zip(texts, log_probs, np.log(weights), strict=True)
    hypotheses = [Hypothesis(text, [i], x, x, w, True) for i, (text, x, w) in enumerate(rows)]
    return Sample(1, 0, "a b c", "cpsbs", hypotheses)


@pytest.mark.slow
@pytest.mark.parametrize("utility", ["bleu", "chrf"])
def test_mbr_over_the_whole_support_is_exact(tiny_model, truth, utility):
    outputs, p = truth
    (sample,) = cpsbs_jax.sample(tiny_model, ["a b c"], method="sbs", k=211, max_new_tokens=2)
    texts, own = list(map(tiny_model.text, outputs)), getattr(sacrebleu, f"sentence_{utility}")
    mass = {text: p[np.array(texts) == text].sum() for text in set(texts)}
    gains = {a: sum(w * own(a, [b]).score for b, w in mass.items()) for a in mass}
    (decision,) = cpsbs_jax.mbr([sample], utility=utility, top=3)
    assert [entry["text"] for entry in decision.top] == sorted(gains, key=gains.get)[:-4:-1]
    assert decision.expected_utility == pytest.approx(gains[decision.text], rel=1e-4)


def test_mbr_uses_the_weights_once_and_takes_other_references():
    def same(text, references):
        return text in references

    sample = sample_of(["likely", "heavy"], [0.4, 0.6], [-0.1, -9.0])
    (decision,) = cpsbs_jax.mbr([sample], utility=same)
    assert (decision.text, decision.expected_utility) == ("heavy", pytest.approx(0.6))
    others = sample_of(["other", "likely"], [0.9, 0.1], [-1, -2])
    assert cpsbs_jax.mbr([sample], [others], utility=same)[0].text == "likely"
    with pytest.raises(ValueError, match="same source"):
        cpsbs_jax.mbr([sample], [dataclasses.replace(others, source="x")])


def test_rescoring_is_a_weighted_sum_of_scores(tiny_model):
    texts = ["a", "l l", "b c d"]
    forward = cpsbs_jax.score(tiny_model, ["a b c"] * 3, texts)
    reverse = cpsbs_jax.score(tiny_model, texts, ["a b c"] * 3)
    totals = [f.log_prob + 2 * r.log_prob for f, r in zip(forward, reverse, strict=True)]
    scorers = [cpsbs_jax.Scorer(tiny_model), cpsbs_jax.Scorer(tiny_model, 2.0, "reverse")]
    (found,) = cpsbs_jax.rescore([sample_of(texts, [1] * 3, [-1] * 3)], scorers)
    assert (found.text, found.score) == (texts[np.argmax(totals)], pytest.approx(max(totals)))


def test_every_public_name_exists():
    assert all(getattr(cpsbs_jax, name) for name in cpsbs_jax.__all__)
    assert not hasattr(cpsbs_jax, "nothing")


def test_a_mean_probability_has_its_wider_interval_within_0_and_1():
    lines = [
        cpsbs_jax.Estimate(
            n, "pivotal", "ht", "probability", True, p, 0.0, values=[p, p], bounds=[p, p]
        )
        for n, p in enumerate((0.6, 0.01, 0.02), 1)
    ]
    low, high = cpsbs_jax.corpus_means(lines)[0].interval_over_inputs
    assert 0 <= low < 0.21 < high <= 1
