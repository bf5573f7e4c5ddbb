"""Estimates under a budget, against enumeration. Each of 1,000 equal lines is one trial."""

import jiwer
import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

import cpsbs_jax
from cpsbs_jax.estimators.intervals.mean import Values, estimate_mean
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.tasks.spending.budget import split
from cpsbs_jax.types import ErrorBars
from tests.enumerable import Enumerable, coverage
from tests.support import assert_mean, records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRIALS, REFERENCE = 1000, "a b c d"
TOY = Enumerable()
TEXT_METRICS = {
    "bleu": lambda text: sacrebleu.sentence_bleu(text, [REFERENCE]).score,
    "chrf": lambda text: sacrebleu.sentence_chrf(text, [REFERENCE]).score,
    "wer": lambda text: jiwer.wer(REFERENCE, text.strip()),
}


def estimates(toy=TOY, trials=TRIALS, **options):
    lines = [[1]] * trials, [REFERENCE] * trials
    return cpsbs_jax.estimate(toy.model, *lines, max_new_tokens=5, **options)


def check(found, exact):
    assert_mean([each.estimate for each in found], exact)
    assert coverage([each.interval for each in found], exact) >= 0.93


def count_of_a(text, references):
    return text.count("a")


@pytest.mark.parametrize(
    ("budget", "temperature"), [(16, 0.3), pytest.param(64, 1.0, marks=pytest.mark.slow)]
)
def test_built_in_metrics_are_unbiased_and_covered(budget, temperature):
    outputs = TOY.outputs(temperature=temperature)
    exact = {name: TOY.expected(f, temperature=temperature) for name, f in TEXT_METRICS.items()}
    exact["entropy"] = -sum(p * np.log(p) for p in outputs.values())
    exact["length"] = sum(p * len(tokens) for tokens, p in outputs.items())
    found = estimates(metric=list(exact), budget=budget, temperature=temperature)
    for name, value in exact.items():
        own = [each for each in found if each.metric == name]
        check(own, value)
        assert own[0].estimator == ("ht" if name == "length" else "controlled") and own[0].unbiased


def test_coverage_with_half_the_mass_unseen():
    found = estimates(metric="chrf", budget=16)
    assert np.mean([np.ptp(each.bounds) / 100 for each in found]) > 0.5
    check(found, TOY.expected(TEXT_METRICS["chrf"]))


@pytest.mark.slow
@pytest.mark.parametrize("metric_range", [None, (0, 1)])
@pytest.mark.parametrize("budget", [16, 64])
def test_coverage_of_a_rare_event(budget, metric_range):
    def rare(text, references=()):
        return text.endswith("c d")

    exact = TOY.expected(rare)
    assert 0.005 < exact < 0.03
    found = estimates(metric=rare, budget=budget, metric_range=metric_range)
    check(found, exact)
    assert all(each.interval[1] > 0 and each.std_error > 0 for each in found)
    assert any(each.estimate == 0 for each in found)


def test_coverage_where_a_few_outputs_end_early():
    """As word counts of chat answers do: most lie close together, and one in 30 lies far below."""
    rng, weight = np.random.default_rng(0), np.full((1, 16), 1 / 16)
    is_short = rng.random((2000, 1, 16)) < 1 / 30
    counts = np.where(is_short, 12, 40) + rng.normal(0, 3.5, is_short.shape).round()
    kind = {"error_bars": ErrorBars.FROM_INDEPENDENT_DRAWS}
    runs = WeightedRuns(np.log(weight) - 30, np.log(weight), np.arange(16)[None], **kind)
    intervals = [estimate_mean(runs, Values.known(each, None)).bar.interval for each in counts]
    assert coverage(intervals, 40 - 28 / 30) >= 0.93


def test_a_vector_metric_has_an_interval_for_each_component():
    def counts(text, references=()):
        return [text.count("a"), 0]

    found = estimates(metric=counts, budget=16, metric_range=(0, 5))
    assert_mean([each.estimate for each in found], TOY.expected(counts))
    assert all(each.interval[0][1] == 0 < each.interval[1][1] for each in found)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 999), st.sampled_from([0.3, 1, 3, 10]), st.floats(0.05, 3))
def test_bounds_always_hold(seed, sharpness, temperature):
    toy, table = Enumerable(seed=seed, sharpness=sharpness), np.random.default_rng(seed).random(31)

    def arbitrary(text, references=()):
        return 7 * table[sum(text.encode()) % 31].round(seed % 3) - 2

    exact = toy.expected(arbitrary, temperature=temperature)
    options = {"metric": arbitrary, "metric_range": (-2, 5), "temperature": temperature}
    for spent in ({"budget": 16}, {"method": "ancestral", "k": 4, "repeats": 3}):
        found = estimates(toy, 8, seed=seed, **options, **spent)
        assert coverage([each.bounds for each in found], exact) == 1


@pytest.mark.slow
@pytest.mark.parametrize("budget", [2, 3])
def test_the_least_budget_still_gives_every_figure(budget):
    for each in estimates(trials=8, budget=budget, metric=["entropy", count_of_a]):
        assert np.isfinite([each.estimate, each.std_error, *each.interval]).all()


def test_a_budget_sizes_the_first_round_of_a_target_error():
    found = estimates(trials=32, metric="chrf", budget=16, target_error=2)
    assert all(len(each.values) > 1 for each in found)
    assert np.mean(["target_missed" not in each.warnings for each in found]) > 0.8
    assert_mean([each.estimate for each in found], TOY.expected(TEXT_METRICS["chrf"]))


@given(st.integers(2, 65_536), st.booleans())
@settings(derandomize=True, database=None)
def test_about_the_budget_is_spent(budget, constrained):
    width, runs = split(budget, constrained)
    assert budget <= width * runs < budget + runs and width <= 256


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget=1"], "at least 2"),
        (["--budget=65537"], "at most 65,536"),
        (["--budget=8", "--k=10"], "budget and k"),
        (["--budget=8", "--repeats=20"], "budget and repeats"),
        (["--budget=8", "--method=sbs"], "budget chooses"),
        (["--budget=8", "--metric_range=0,1"], "metric of your own"),
    ],
)
def test_refusals(cpsbs, tiny_folder, flags, cause):
    status, _, err = cpsbs("estimate", f"--model={tiny_folder}", "--input=src", *flags)
    assert status and cause in err and err.count("\n") == 1


def test_the_command_writes_bounds_and_resumes(cpsbs, tiny_folder, tmp_path):
    flags = f"--model={tiny_folder}", "--input=src", "--references=ref", "--max_new_tokens=6"
    command = "estimate", *flags, "--budget=8", "--output=out"
    assert cpsbs(*command)[0] == 0
    whole = records("out")
    low, high = whole[0]["bounds"]
    assert low <= whole[0]["interval"][0] < whole[0]["interval"][1] <= high
    assert whole[2]["estimate"] is None
    (tmp_path / "out").write_bytes((tmp_path / "out").read_bytes()[:-400])
    assert cpsbs(*command)[0] == 0 and records("out") == whole
