"""The intervals on a gap and the verdicts, by simulation. With -s, each test prints its figures."""

import numpy as np
import pytest
from scipy import stats

from cpsbs_jax.estimators.intervals import pooling
from cpsbs_jax.estimators.intervals.gaps import RISK, Gaps, MeanGap, Scale
from cpsbs_jax.estimators.intervals.margin import Margin, clusters_to_pass, remedy
from cpsbs_jax.estimators.intervals.single_run import MISSED_DRAWS

TRIALS, ENOUGH, DRAWS = 1000, 0.93, 16
CHANCES = Scale((-1.0, 1.0))


def mean_gap(values, variance=0.0, allowance=0.0, clusters=None, **options):
    values = np.asarray(values, float)
    zero, both = 0 * values, np.stack([values, values], 1)
    unbounded = 0 * both + [-np.inf, np.inf]
    excess = 0 * both + allowance**2
    gaps = Gaps(values, zero + variance, zero + DRAWS - 1, zero, excess, both, unbounded, zero + 1)
    clusters = np.arange(len(values)) if clusters is None else clusters
    return MeanGap(gaps, clusters, CHANCES, **options)


def sampled(rng, chances, **options):
    """a is always right, and b's plain samples are wrong with each row's chance."""
    wrong = rng.binomial(DRAWS, chances) / DRAWS
    return mean_gap(wrong, wrong * (1 - wrong) / (DRAWS - 1), MISSED_DRAWS / DRAWS, **options)


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def shares(name, outcomes):
    means = np.mean(outcomes, axis=0)
    print(f"\n{name}: {means}")
    return means


@pytest.mark.parametrize(("rows", "broken"), [(5, 0), (40, 0), (40, 1), (40, 39), (15000, 150)])
@pytest.mark.parametrize("risk", [RISK, RISK / 99])
def test_for_values_of_0_and_1_the_upper_end_is_clopper_and_pearsons(rows, broken, risk):
    high = mean_gap(np.arange(rows) < broken, risk=risk).interval_over_inputs()[1]
    assert high == pytest.approx(stats.beta.ppf(1 - risk / 2, broken + 1, rows - broken), rel=0.006)


@pytest.mark.parametrize("breaks_by", [1.0, 0.6])
def test_both_intervals_cover_on_40_rows_of_which_3_percent_break(breaks_by):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(TRIALS):
        chances = breaks_by * (rng.random(40) < 0.03)
        gap = sampled(rng, chances)
        elsewhere = gap.interval_over_inputs()
        outcomes.append([holds(gap.interval(), chances.mean()), holds(elsewhere, 0.03 * breaks_by)])
    assert shares("3% break; here, elsewhere", outcomes).min() >= ENOUGH


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[12] * 8, [60, 20, 5, 3, 2, 2, 1, 1, 1, 1]])
def test_the_intervals_cover_on_clustered_rows(sizes):
    rng, clusters, outcomes = np.random.default_rng(1), np.repeat(range(len(sizes)), sizes), []
    for _ in range(TRIALS):
        chances = rng.beta(0.5, 1.0, len(sizes))[clusters]
        gap = sampled(rng, chances, clusters=clusters)
        of_one_run = pooling.over_inputs(gap.gaps.bracket, clusters, None, (0.0, 1.0))
        intervals = gap.interval_over_inputs(), of_one_run
        outcomes.append(
            [holds(gap.interval(), chances.mean()), *(holds(i, 1 / 3) for i in intervals)]
        )
    assert shares("clusters; here, elsewhere, one run", outcomes).min() >= ENOUGH


@pytest.mark.slow
def test_the_intervals_of_ten_runs_cover_all_at_once():
    rng, outcomes = np.random.default_rng(2), []
    for _ in range(TRIALS):
        held = []
        for chances in rng.beta(0.5, 1.0, (9, 200)):
            gap = sampled(rng, chances, risk=RISK / 9)
            here, elsewhere = gap.interval(), gap.interval_over_inputs()
            held.append([holds(here, chances.mean()), holds(elsewhere, 1 / 3)])
        outcomes.append(np.all(held, axis=0))
    assert shares("ten runs; here, elsewhere", outcomes).min() >= ENOUGH


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "breaks_by"), [(190, 1.0), (600, 1.0), (600, 0.1)])
def test_a_true_gap_at_the_margin_seldom_passes_or_fails(rows, breaks_by):
    rng, verdicts = np.random.default_rng(3), []
    for _ in range(TRIALS):
        chances = breaks_by * (rng.random(rows) < 0.02 / breaks_by)
        gap = sampled(rng, chances)
        margins = Margin(0.02), Margin(chances.mean(), on_these_inputs=True)
        verdicts.append([margin.verdict_on(gap) for margin in margins])
    wrong = np.hstack([np.array(verdicts) == verdict for verdict in ("pass", "fail")])
    assert shares("at the margin; pass elsewhere, here; fail elsewhere, here", wrong).max() <= 0.05


@pytest.mark.parametrize("reached", [40, 200, 380])
def test_rows_that_were_not_reached_count_on_these_inputs(reached):
    rng, table = np.random.default_rng(4), 0.9 * (np.arange(400) < 12)
    gaps = (
        sampled(rng, rng.permutation(table)[:reached], unreached=400 - reached)
        for _ in range(TRIALS)
    )
    assert shares("unreached", [holds(gap.interval(), table.mean()) for gap in gaps]) >= ENOUGH


def test_a_change_never_narrows_the_allowance():
    same = mean_gap(np.zeros(40)).interval_over_inputs()
    assert same == pytest.approx([-0.088, 0.088], abs=0.001)
    for change in (np.linspace(-0.03, 0.02, 40), np.arange(40) == 0):
        reach = np.abs(mean_gap(change).interval_over_inputs() - change.mean())
        assert reach.min() >= 0.97 * same[1]


def test_rows_that_all_agree_pass_from_about_3_7_over_the_margin():
    assert clusters_to_pass(0.02, (0, 1)) == clusters_to_pass(2, (0, 100)) == 183
    verdicts = [Margin(0.02).verdict_on(mean_gap(np.zeros(rows))) for rows in (182, 184)]
    assert verdicts == ["undecided", "pass"]


def test_a_forecast_says_what_settles_a_verdict():
    noisy = np.resize([0.3, -0.3], 400)
    budget, rows = remedy(mean_gap(noisy, variance=0.09), Margin(0.02))

    def with_budget(times):
        return Margin(0.02).verdict_on(mean_gap(noisy / times**0.5, variance=0.09 / times))

    def with_rows(count):
        return Margin(0.02).verdict_on(mean_gap(np.resize(noisy, count // 2 * 2), variance=0.09))

    assert [with_budget(budget - 1), with_budget(budget)] == ["undecided", "pass"]
    assert [with_rows(rows * 9 // 10), with_rows(rows + 1)] == ["undecided", "pass"]
    assert remedy(mean_gap(np.zeros(40)), Margin(0.02)) == (None, pytest.approx(184, abs=4))


def test_both_sides_may_part_on_an_output_that_no_shared_repeat_showed():
    rng, repeats, held = np.random.default_rng(4), 20, []

    def term(values):
        mean, variance = values.mean(), values.var(ddof=1) / repeats
        bracket = np.array([mean, mean])
        return pooling.Term(mean, variance, repeats - 1, np.zeros(2), bracket, by_run=values)

    for _ in range(300):
        a = rng.uniform(50, 70, repeats)
        b = a * (rng.random(repeats) > 0.05)
        gaps = Gaps.between([term(a)], [term(b)], True, (0, 100))
        held.append(holds(MeanGap(gaps, np.zeros(1), Scale((-100, 100))).interval(), 0.05 * 60))
    assert np.mean(held) >= ENOUGH
