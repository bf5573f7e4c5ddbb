"""`estimate` and `answers` make their figures in one way, and every doubt is in the interval."""

import json
import time

import jax.numpy as jnp
import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.records.jsonl import from_line
from tests.enumerable import Enumerable
from tests.saved import means, sample_record, succeed, write_lines

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY = Enumerable(depth=3)
LINES = [[1], [2], [3]], ["a", "b c", "e"]


def assert_same_figures(estimates, answers):
    for estimate, answer in zip(estimates, answers, strict=True):
        for name in ("estimate", "interval", "bounds"):
            assert getattr(estimate, name) == pytest.approx(answer.correct[name], abs=1e-12)
    ours, theirs = (cpsbs_jax.corpus_means(each)[0] for each in (estimates, answers))
    assert ours.interval + ours.interval_over_inputs == pytest.approx(
        theirs.interval + theirs.interval_over_inputs, abs=1e-12
    )


@pytest.mark.parametrize(
    "options",
    [
        {"k": 4, "repeats": 1},
        {"k": 4, "repeats": 3},
        pytest.param({"budget": 8}, marks=pytest.mark.slow),
        pytest.param({"budget": 16, "regex": ".*[ab].*"}, marks=pytest.mark.slow),
        pytest.param({"temperature": 0}, marks=pytest.mark.slow),
    ],
)
def test_both_commands_give_the_same_figures(options):
    options = options | {"metric": "contains", "max_new_tokens": 3}
    calls = cpsbs_jax.estimate, cpsbs_jax.answers
    assert_same_figures(*(call(TOY.model, *LINES, **options) for call in calls))


@pytest.mark.parametrize("method", ["pivotal", pytest.param("sbs", marks=pytest.mark.slow)])
def test_saved_samples_give_the_figures_of_drawn_ones(method):
    drawing = {"method": method, "k": 4, "repeats": 3, "max_new_tokens": 3}
    grading = {"references": LINES[1], "metric": "contains"}
    saved = grading | {"samples": cpsbs_jax.sample(TOY.model, LINES[0], **drawing)}
    assert_same_figures(cpsbs_jax.estimate(**saved), cpsbs_jax.answers(**saved))
    if method == "pivotal":  # the others' uneven weights are mended when they are saved
        drawn = cpsbs_jax.estimate(TOY.model, LINES[0], **drawing, **grading)
        assert_same_figures(drawn, cpsbs_jax.answers(**saved))


@pytest.mark.slow
def test_at_temperature_zero_the_greedy_output_is_certain():
    (greedy,) = cpsbs_jax.sample(TOY.model, [[1]], method="greedy", max_new_tokens=3)
    options = {"metric": ["length", "entropy"], "temperature": 0, "max_new_tokens": 3}
    length, entropy = cpsbs_jax.estimate(TOY.model, [[1]], **options)
    assert length.interval == pytest.approx([len(greedy.hypotheses[0].tokens)] * 2, abs=1e-3)
    assert entropy.estimate == 0 and length.unbiased


def flips(params, prompt, tokens, length):
    """600 fair coins, and then the end."""

    return jnp.where((length >= 600) == (jnp.arange(3) == 0), 0.0, -jnp.inf)


def test_what_our_own_limit_cut_leaves_a_side_open():
    decoder = cpsbs_jax.models.FunctionDecoder(flips, (0,))
    model = cpsbs_jax.from_flax(decoder, None, Enumerable([b"h", b"t"], depth=1).tokenizer)

    def heads(text, references):
        return text.count("h")

    metrics = ["entropy", "length", heads]
    records = cpsbs_jax.estimate(model, [[1], [2]], metric=metrics, k=2, repeats=2)
    for entropy, length, own in (records[:3], cpsbs_jax.corpus_means(records)):
        assert 0 < entropy.interval[0] <= 256 * np.log(2) and entropy.interval[1] is None
        assert 0 < length.interval[0] <= 256 and length.interval[1] is None
        assert own.interval is None and own.bounds is None and length.bounds is None
        assert not (entropy.unbiased or length.unbiased or own.unbiased)
    assert "at least" in records.summary and "100%" in records.summary


@pytest.mark.parametrize("command", ["answers", "estimate"])
def test_a_row_with_no_texts_is_unknown(cpsbs, command):
    write_lines("samples", [{"texts": ["a"] * 200}] * 2 + [{"texts": []}] * 3)
    write_lines("table.jsonl", [{"gold": "a"}] * 4 + [{"gold": ""}])
    flags = "--samples=samples", "--input=table.jsonl", "--references_field=gold"
    records = succeed(cpsbs, command, *flags, "--metric=exact_match")
    assert [record["warnings"] for record in records] == [[], [], ["no_texts"], ["no_texts"], []]
    low, high = next(iter(means().values()))["interval"]
    assert 0.45 < low <= 0.5 and high == 1  # two of the four rows that count could be anything


def cost(text, references):
    if text == "slow":
        time.sleep(60)
    return [-1.0, -2.0]


@pytest.mark.parametrize("metric_range", [None, (-4, 0)])
def test_a_call_that_timed_out_has_an_unknown_value(metric_range):
    outputs = [{"quick": 1.0}, {"slow": 1.0}, {"quick": 0.5, "slow": 0.5}]
    write = [json.dumps(sample_record(n, f"q{n}", each)) for n, each in enumerate(outputs, 1)]
    samples = [from_line(line, cpsbs_jax.Sample) for line in write]
    options = {"metric": cost, "metric_timeout": 1, "metric_range": metric_range}
    records = cpsbs_jax.estimate(samples=samples, **options)
    half, (mean,) = records[2], cpsbs_jax.corpus_means(records)
    assert half.timed_out == 1 and "metric_timeout" in mean.warnings
    if metric_range is None:
        assert half.estimate == mean.estimate == pytest.approx([-1, -2])
        assert half.interval is mean.interval is None and not mean.unbiased
    else:
        assert np.array(half.interval) == pytest.approx(
            np.array([[-2.5, -3], [-0.5, -1]]), abs=0.01
        )
        assert np.array(mean.interval) == pytest.approx(
            np.array([[-2.5, -3], [-0.5, -1]]), abs=0.01
        )


def test_exact_multiple_choice_figures_are_not_called_biased(tiny_model):
    rows = [{"q": "a b", "options": ["c", "d", "e f"], "gold": "d"}] * 2
    fields = {"input_field": "q", "choices_field": "options", "references_field": "gold"}
    samples = cpsbs_jax.sample(tiny_model, rows, **fields)
    for model, more in ((tiny_model, {"budget": 8}), (None, {"samples": samples})):
        estimates = cpsbs_jax.estimate(model, rows, metric="exact_match", **fields, **more)
        answers = cpsbs_jax.answers(model, rows, **fields, **more)
        every = [*estimates, *cpsbs_jax.corpus_means(estimates), *cpsbs_jax.corpus_means(answers)]
        assert all(record.unbiased and np.ptp(record.interval) < 1e-3 for record in every)


def test_a_mean_counts_the_inputs_whose_likeliest_answer_is_not_settled():
    samples = [{"texts": ["a"] * 40}, {"texts": ["a", "a", "b"]}, {"texts": ["b", "b", "a"]}]
    records = cpsbs_jax.answers(references=["a"] * 3, samples=samples)
    by_metric = {mean.metric: mean for mean in cpsbs_jax.corpus_means(records)}
    assert by_metric["majority_correct"].unsettled == 2 and by_metric["correct"].unsettled is None
