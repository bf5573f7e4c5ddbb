"""Intervals that must hold, and stay inside what is possible."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax import Estimate
from cpsbs_jax.estimators.intervals.single_run import Draws, variance_of
from tests.enumerable import Enumerable, coverage
from tests.support import assert_mean, first_is_fast

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY, STEPS = Enumerable(), {"max_new_tokens": 5}
DIGITS = Enumerable([b"1", b"2", b"-", b"a", b"b", b" ", b"c"], depth=5, seed=7)


def count_of_2(text, references=()):
    return text.count("2")


def plain(*texts):
    return [{"texts": list(own)} for own in texts]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [".*ab.*", "-?[12]{3,5}"])
def test_intervals_under_a_constraint_cover_and_are_not_too_wide(pattern):
    texts = ((DIGITS.written(y).decode(), p) for y, p in DIGITS.outputs().items())
    inside = np.array([(p, count_of_2(text)) for text, p in texts if re.fullmatch(pattern, text)])
    truths = inside[:, 0].sum(), np.average(inside[:, 1], weights=inside[:, 0])
    options = {"metric": ["probability", count_of_2], "metric_range": (0, 5), "budget": 64} | STEPS
    found = cpsbs_jax.estimate(DIGITS.model, [[1]] * 1000, regex=pattern, **options)
    for own, truth, mean in zip(
        (found[::2], found[1::2]), truths, cpsbs_jax.corpus_means(found), strict=True
    ):
        intervals, estimates = (
            np.array([e.interval for e in own]),
            np.array([e.estimate for e in own]),
        )
        assert coverage(intervals, truth) >= 0.9 and coverage(intervals, estimates) == 1
        needed = 2 * 1.96 * np.sqrt(np.mean((estimates - truth) ** 2))
        assert np.median(np.ptp(intervals, axis=1)) <= 2 * needed
        assert mean.bounds[0] <= mean.interval[0]
    assert_mean([each.estimate / truths[0] for each in found[::2]], 1)
    assert mean.interval[0] <= truths[1] <= mean.interval[1]  # so it allows for the ratio's bias


@pytest.mark.slow
def test_each_answers_interval_covers_under_a_constraint():
    pattern, exact = "-?[12]{3,5}", {}
    for text, p in ((DIGITS.written(y).decode(), p) for y, p in DIGITS.outputs().items()):
        exact |= {text: exact.get(text, 0) + p} if re.fullmatch(pattern, text) else {}
    found = cpsbs_jax.answers(DIGITS.model, [[1]] * 300, regex=pattern, normalize="none", **STEPS)
    for text in sorted(exact, key=exact.get)[-30:]:
        intervals = [a["interval"] for each in found for a in each.answers if a["answer"] == text]
        assert coverage(intervals, exact[text] / sum(exact.values())) >= 0.9


def test_nothing_right_gives_zero_and_pass_at_k_never_falls():
    found = cpsbs_jax.answers(
        references=["b"] * 50, samples=plain(*["aacdefgh"] * 50), pass_at=[10, 1, 3]
    )
    assert found[0].correct["interval"][0] == 0 and 0.3 < found[0].correct["interval"][1] <= 0.37
    means = {mean.metric: mean for mean in cpsbs_jax.corpus_means(found)}
    for fewer, more in itertools.pairwise(means[f"pass@{k}"] for k in (1, 3, 10)):
        assert more.estimate == 0 and more.interval[1] >= fewer.interval[1]
        assert more.interval_over_inputs[1] >= fewer.interval_over_inputs[1]


def test_an_interval_stays_inside_its_metrics_range():
    metrics = ["entropy", "exact_match", "bleu"]
    options = {"metric": metrics, "k": 4, "repeats": 2, "temperature": 0.2} | STEPS
    found = cpsbs_jax.estimate(TOY.model, [[1], [2], [3]], ["a b", "c", "d d"], **options)
    for record in (*found, *cpsbs_jax.corpus_means(found)):
        ends = [*record.interval, *(record.interval_over_inputs or ())]
        assert min(ends) >= 0 and max(ends) <= {"exact_match": 1}.get(record.metric, 100)


def test_a_line_with_no_survivor_counts_at_the_whole_range():
    known = Estimate(1, "pivotal", "ht", "bleu", False, 40.0, 0.1, [39.8, 40.2], variance=0.01)
    unknown = Estimate(2, "pivotal", "ht", "bleu", False, warnings=["no_survivor"])
    (mean,) = cpsbs_jax.corpus_means([known, unknown])
    assert mean.estimate == 40 and mean.interval[0] < 20 and mean.interval[1] > 70
    (difference,) = cpsbs_jax.compare([known, unknown], [known, dataclasses.replace(known, line=2)])
    assert difference.interval[0] <= -20 and difference.interval[1] >= 30


@pytest.mark.parametrize("method", first_is_fast(["ancestral", "cpsbs"]))
def test_repeats_that_agree_or_lack_weight_still_cover(method):
    def rare(text, references=()):
        return text.endswith("c d")

    options = {"metric": rare, "metric_range": (0, 1), "method": method, "k": 4, "repeats": 5}
    found = cpsbs_jax.estimate(TOY.model, [[1]] * 1000, **options, **STEPS)
    agreeing = [each for each in found if not any(each.values)]
    assert len(agreeing) > 100 and all(each.std_error > 0 for each in agreeing)
    assert coverage([each.interval for each in found], TOY.expected(rare)) >= 0.93


@pytest.mark.slow
def test_a_comparison_is_right_for_shared_keys_and_gains_from_them():
    def run(sign, seed):
        def score(text, references=()):
            return sign * text.count("a")

        return cpsbs_jax.estimate(
            TOY.model, [[1]] * 3000, metric=score, budget=16, seed=seed, **STEPS
        )

    a, against, parts = run(1, 0), run(-1, 0), [slice(n, n + 10) for n in range(0, 3000, 10)]
    intervals = [cpsbs_jax.compare(a[part], against[part])[0].interval for part in parts]
    assert coverage(intervals, 2 * TOY.expected(lambda text: text.count("a"))) >= 0.93
    alike, apart = (np.ptp(cpsbs_jax.compare(a, run(1, seed))[0].interval) for seed in (0, 1))
    assert alike < apart / 2


def test_a_heavy_draw_does_not_hide_its_own_variance():
    weight = np.array([[0.7, 0.1, 0.1, 0.1]])
    every = np.array(list(itertools.product([-1.0, 1.0], repeat=4)))
    found = [variance_of(Draws(weight, weight), values[None]) for values in every]
    assert np.mean(found) == pytest.approx((every @ weight[0]).var())
