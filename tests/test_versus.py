"""`versus` on pairs of systems whose every output can be listed."""

import copy
import itertools
import shutil
import warnings

import jax
import numpy as np
import pytest
from scipy import special

import cpsbs_jax
from cpsbs_jax.engines.flax.group_scorer import GroupScorer
from cpsbs_jax.engines.keys import Stream
from cpsbs_jax.estimators import overlap
from cpsbs_jax.estimators.intervals.gaps import Gaps, MeanGap, Scale
from cpsbs_jax.estimators.intervals.margin import Margin
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.tasks.versus import pairing, rounds
from cpsbs_jax.tasks.versus.contender import Contender
from cpsbs_jax.tasks.versus.entries import entries
from cpsbs_jax.types import ErrorBars
from tests.enumerable import Enumerable, coverage
from tests.servers import NAME, Mock, Toy, serving
from tests.support import ROOT, assert_mean, records
from tests.vocabularies import write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DEPTH, TRIALS = 4, 1000
TOY = Enumerable([b" a", b" b", b" c", b" d"], depth=DEPTH)
TOY.params[:, :, 4] = -np.inf  # only a variant may write " d"
SCALE = Scale((-1, 1))
COMMON = {"max_new_tokens": DEPTH, "metric_range": (0, 1)}


def changed(change):
    other = copy.deepcopy(TOY)
    change(other.params)
    return other


def nudge(params):
    params += 0.15 * np.random.default_rng(1).normal(size=params.shape).astype(np.float32)


def rarely_d(params):
    params[:, 0, 4] = special.logsumexp(params[:, 0], axis=-1) + np.log(0.02)


def only_d(params):
    params[:, 0] = [-np.inf] * 4 + [0]


NUDGED = changed(nudge)


def likes_b(text, references):
    return float(" b" in text and " d" not in text)


def sources(count, kind=1):
    """Distinct prompts of one kind."""
    tails = itertools.product(range(1, 5), repeat=5)
    return [[kind, *tail] for tail in itertools.islice(tails, count)]


def listed(toy, kind=1, temperature=1.0, top_k=None, stop=None, max_new_tokens=DEPTH):
    """{(tokens, text, whether it was cut): probability}, apart from the code under test."""
    outputs, pending = {}, [((), 0, 1.0)]
    while pending:
        tokens, row, chance = pending.pop()
        text = toy.written(tokens).decode()
        ended = tokens[-1:] == (0,) or bool(stop and stop in text)
        if ended or len(tokens) == max_new_tokens:
            outputs[tokens, text.split(stop)[0] if stop else text, not ended] = chance
            continue
        logits = toy.params[kind, row].astype(float) / temperature
        logits[logits < (np.sort(logits)[-top_k] if top_k else -np.inf)] = -np.inf
        for token, p in enumerate(special.softmax(logits)):
            pending += [((*tokens, token), row * 5 + token + 1, chance * p)] * bool(p)
    return outputs


def exact(p, q):
    """The gap, the total variation and the KL."""
    every = list(p | q)
    ours, theirs = (np.array([each.get(y, 0) for y in every]) for each in (p, q))
    grades = [likes_b(text, []) for _, text, _ in every]
    return (
        (ours - theirs) @ grades,
        np.abs(ours - theirs).sum() / 2,
        special.rel_entr(ours, theirs).sum(),
    )


# By name: b's model, and the options of a and of b.
PAIRS = {
    "weights": (NUDGED, {}, {}),
    "temperature": (TOY, {}, {"temperature": 0.8}),
    "truncation": (TOY, {"top_k": 3}, {"top_k": 2}),
    "stop": (TOY, {"stop": " b c"}, {"stop": " c"}),
    "prompt": (TOY, {}, {"template": "{other}"}),
    "limit": (TOY, {}, {"max_new_tokens": 3}),
    "disjoint": (changed(only_d), {}, {}),
    "rare": (changed(rarely_d), {}, {}),
}
FAST = [("weights", "pivotal"), ("rare", "ancestral")]
CASES = [
    pytest.param(*case, marks=[] if case in FAST else pytest.mark.slow)
    for case in itertools.product(PAIRS, ("pivotal", "ancestral"))
]


def trials(pair, method, k=8):
    """Each of 1,000 independent pairs of runs: its scored sides, and its gap."""
    other, ours, theirs = PAIRS[pair]
    options = COMMON | ours | {"method": method, "k": k, "repeats": TRIALS, "metric": likes_b}
    row = {"one": " a", "other": " b"}
    first, second = entries(
        TOY.model, [row], None, {"model": other.model, **theirs}, options | {"input_field": "one"}
    )
    a = Contender(first, Stream.MAIN)
    b = Contender(second, Stream.VARIANT, a)
    drawn = [side.draw([1], k, 0)[1] for side in (a, b)]
    scored = pairing.paired(a, b, {1: drawn})[1]
    values = [each.graded.values["likes_b"] for each in drawn]

    def trial(n):
        def of_run(array):
            return array[n : n + 1] if isinstance(array, np.ndarray) else array

        sides, graded = jax.tree.map(of_run, ([scored.a, scored.b], values))
        return sides, overlap.gap(*sides, *graded, (0, 1))[0]

    return list(map(trial, range(TRIALS)))


def truth_of(pair):
    other, ours, theirs = PAIRS[pair]
    theirs = {"kind": 2} if "template" in theirs else theirs
    return exact(listed(TOY, **ours), listed(other, **(ours | theirs)))


def table_of(gaps, rng, rows, visits=1):
    """Rows taken afresh from the trials, each the mean of so many. The truth is the pool's mean."""
    taken = rng.integers(TRIALS, size=(visits, rows))
    mean = {n: getattr(gaps, n)[taken].mean(axis=0) for n in vars(gaps) if n != "is_upper_limit"}
    return Gaps(
        **mean
        | {"variance": mean["variance"] / visits, "excess": gaps.excess[taken].max(0) / visits**2}
    )


@pytest.mark.parametrize("pair, method", CASES)
def test_the_expectation_is_the_exact_gap_and_the_intervals_cover(pair, method):
    (gap, variation, kl), (sides, terms) = truth_of(pair), zip(*trials(pair, method), strict=True)
    assert_mean([term.estimate for term in terms], gap)
    assert_mean([overlap.total_variation(*both).estimate for both in sides[:300]], variation)
    divergences = [overlap.kl_divergence(*both) for both in sides[:300]]
    if np.isfinite(kl):
        assert_mean([each.estimate for each in divergences], kl)
    else:
        assert None in divergences
    gaps, rng = Gaps.of(terms), np.random.default_rng(0)
    tables = [MeanGap(table_of(gaps, rng, 16), np.arange(16), SCALE) for _ in range(TRIALS)]
    covered = (
        coverage(gaps.each_interval(SCALE), gap),
        coverage([t.interval() for t in tables], gaps.estimate.mean()),
    )
    print(pair, method, "coverage of a row, and of 16:", *covered)
    assert min(covered) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["weights", "rare", "stop"])
def test_with_the_true_gap_at_the_margin_few_trials_pass_at_any_look(pair):
    gaps = Gaps.of([term for _, term in trials(pair, "pivotal", k=4)])
    margin, rng, passes = (
        Margin(gaps.estimate.mean(), on_these_inputs=True),
        np.random.default_rng(0),
        0,
    )
    looks = rounds.planned(range(64), rounds.doubling_to(16), 0, seed=0)
    assert sum(look.risk for look in looks) == pytest.approx(0.05)
    for _ in range(TRIALS):
        seed, rows = rng.integers(2**32), 0
        for look in looks:  # with the same seed, a look holds the draws of those before it
            rows = min(rows + len(look.lines), 64)
            table = table_of(gaps, np.random.default_rng(seed), rows, 2**look.visit)
            verdict = margin.verdict_on(
                MeanGap(table, np.arange(rows), SCALE, look.risk, 64 - rows)
            )
            if verdict != "undecided":
                break
        passes += verdict == "pass"
    print(pair, "passes:", passes)
    assert passes <= 0.05 * TRIALS


def run(count=40, other=NUDGED, variant=(), **options):
    options = COMMON | {"budget": 8, "metric": likes_b} | options
    variant = {"model": other.model, **dict(variant)}
    return cpsbs_jax.versus(TOY.model, sources(count), variant=variant, **options)


def test_identical_systems_give_zero_and_keep_the_allowance():
    result = run(other=TOY)
    (mean,) = result.comparisons
    assert max(abs(record.difference) for record in result) < 1e-5
    assert mean.kl["estimate"] < 1e-9 and mean.total_variation["estimate"] < 1e-5
    # A draw of 8 on each of 40 rows weighs under 1/320, and 3.7 of them could have been missed.
    assert 0.001 < mean.interval[1] < 3.7 / 320 and -3.7 / 320 < mean.interval[0] < -0.001


def test_scoring_removes_most_of_the_variance_of_close_systems():
    result = run()
    gaps = [record.difference for record in result]
    assert_mean(gaps, truth_of("weights")[0])
    assert all(record.a - record.b == pytest.approx(record.difference) for record in result)
    variance_of_plain_gap = 4 * np.var([(record.a + record.b) / 2 for record in result])
    assert np.var(gaps) < variance_of_plain_gap / 10


@pytest.mark.slow
def test_a_method_that_needs_repeats_gets_them():
    result = run(method="sbs", budget=16)
    assert result.comparisons[0].paired_by == "outputs" and result[0].term["freedom"] == 3
    assert_mean([record.difference for record in result], truth_of("weights")[0])


def test_a_row_lists_the_outputs_that_moved():
    (record,) = run(1, changed(only_d))
    assert record.gained[0]["text"].startswith(" d") and record.gained[0]["a"] == 0
    by_text = [p for (_, text, _), p in listed(TOY).items() if text == record.lost[0]["text"]]
    assert record.lost[0]["a"] == pytest.approx(sum(by_text), rel=1e-4)
    assert record.lost[0]["b"] == 0


def test_a_mismatch_in_scoring_widens_the_interval(monkeypatch):
    """Here scoring favours the outputs that the metric does, so equal systems seem to differ."""
    log_probs = Contender.log_probs

    def skewed(self, asked):
        is_first = self._seeds.stream == 0
        errors = [0.8 * is_first * (likes_b(output.text, []) - 0.5) for _, output in asked]
        return log_probs(self, asked) + errors

    monkeypatch.setattr(Contender, "log_probs", skewed)
    (mean,) = run(other=TOY).comparisons
    assert abs(mean.difference) > 3.7 / 320  # more than the allowance
    assert mean.interval[0] < 0 < mean.interval[1]


def test_outputs_that_our_own_limit_cut_stay_in_doubt_though_both_sides_give_them():
    half = np.log([[0.5, 0.5]])
    runs = WeightedRuns(half, half, np.array([[1, 2]]), error_bars=ErrorBars.FROM_DISTINCT_DRAWS)
    side = overlap.Scored(runs, np.zeros((1, 2)))
    values = Values.known(np.array([[1.0, 0.0]]), (0, 1)).doubting(np.array([[False, True]]), 0, 1)
    term, _ = overlap.gap(side, side, values, values, (0, 1))
    assert term.estimate == 0 and term.bracket.tolist() == [-0.5, 0.5]


def test_scoring_stops_where_the_first_rows_have_nothing_in_common():
    with pytest.warns(UserWarning, match="few outputs in common"):
        result = run(other=changed(only_d))
    assert [record.paired_by for record in result] == ["outputs"] * 8 + ["rows"] * 32
    (mean,) = result.comparisons
    assert mean.paired_by == "rows" and mean.kl is None
    assert mean.interval[0] < exact(listed(TOY), listed(changed(only_d)))[0] < mean.interval[1]


RESPELT = Enumerable([b" b", b" a", b" c", b" d"], DEPTH)


@pytest.mark.slow
@pytest.mark.parametrize(
    "other, variant, reason, b",
    [
        (TOY, {"temperature": 0}, "greedy", exact(listed(TOY, top_k=1), {})[0]),
        (TOY, {"regex": ".*b.*"}, "constraint", 1),
        (RESPELT, {}, "tokenizers differ", exact(listed(RESPELT), {})[0]),
    ],
)
def test_it_pairs_by_rows_where_it_cannot_score_and_says_why(other, variant, reason, b):
    with pytest.warns(UserWarning, match=reason):
        result = run(40, other, variant)
    (mean,) = result.comparisons
    assert mean.paired_by == "rows" and mean.kl is None and not result.notes["scored_tokens"]
    assert mean.interval[0] < exact(listed(TOY), {})[0] - b < mean.interval[1]


def test_entropy_pairs_by_rows_beside_metrics_that_do_not():
    def both(text, references):
        return [likes_b(text, []), float(" a" in text)]

    first, vector, entropy = run(metric=[likes_b, both, "entropy"]).comparisons
    assert [each.paired_by for each in (first, vector, entropy)] == ["outputs", "outputs", "rows"]
    assert vector.difference[0] == pytest.approx(first.difference)
    truth = [special.entr(list(listed(toy).values())).sum() for toy in (TOY, NUDGED)]
    assert entropy.interval[0] < truth[0] - truth[1] < entropy.interval[1]


def test_a_clear_verdict_costs_a_small_part_of_the_table():
    stopped = run(TRIALS, budget=16, margin=0.2)
    (mean,) = stopped.comparisons
    assert mean.verdict == "pass" and not mean.unbiased
    assert mean.inputs == len(stopped) == TRIALS - mean.unreached <= TRIALS / 8
    assert {record.budget for record in stopped} == {4}
    assert max(record.line for record in stopped) > 900  # they are taken in a random order


def test_it_says_before_decoding_that_no_budget_could_give_a_pass(monkeypatch):
    monkeypatch.setattr(Contender, "draw", None)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="no budget can give a pass"):
        warnings.simplefilter("error")
        run(margin=0.02)


@pytest.mark.parametrize("margin", [None, 0.02])
def test_it_resumes_to_the_same_records(margin, tmp_path, monkeypatch):
    options = {"margin": margin, "batch_size": 1}
    whole = run(12, output=tmp_path / "whole", **options)
    draw, calls, most = Contender.draw, [], [4]

    def counted(self, *arguments):
        calls.append(arguments)
        if len(calls) > most[0]:
            raise KeyboardInterrupt
        return draw(self, *arguments)

    monkeypatch.setattr(Contender, "draw", counted)
    with pytest.raises(KeyboardInterrupt):
        run(12, output=tmp_path / "out", **options)
    with pytest.raises(ValueError, match="variant"):
        run(12, variant={"top_k": 3}, output=tmp_path / "out", **options)
    stopped_at, most[0] = calls[-1], np.inf
    calls.clear()
    resumed = run(12, output=tmp_path / "out", **options)
    assert calls[0] == stopped_at and resumed.comparisons == whole.comparisons
    assert records(tmp_path / "out") == records(tmp_path / "whole")
    assert resumed.notes["scored_tokens"] == whole.notes["scored_tokens"] > 0
    calls.clear()
    assert run(12, output=tmp_path / "out", **options).comparisons == whole.comparisons
    assert not calls and len(list(tmp_path.iterdir())) == 4
    assert cpsbs_jax.read_records(tmp_path / "out").comparisons[0].a == whole.comparisons[0].a


@pytest.mark.parametrize(
    "variant, complaint",
    [
        ({"metric": "f1"}, "cannot change metric"),
        ({"references_field": "x"}, "cannot change references_field"),
        ({"cut": "wrong"}, "cannot change cut"),
        ({"prefix": "x"}, "another loaded model"),
        ({"model": "a/name"}, "expected a model"),
    ],
)
def test_a_variant_that_changes_the_rows_or_the_grading_is_refused(variant, complaint):
    with pytest.raises(ValueError, match=complaint):
        run(variant=variant)


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"max_new_tokens": 4}, [(8, False)]),
        # Long outputs are taken in turn, with a call for each source.
        ({"min_new_tokens": 34, "max_new_tokens": 40, "repetition_penalty": 1.3}, [(32, True)] * 2),
    ],
)
def test_outputs_are_scored_in_groups_that_read_their_source_once(
    tiny_model, monkeypatch, options, groups
):
    shapes, score = [], GroupScorer._score_groups
    monkeypatch.setattr(
        GroupScorer, "_score_groups", lambda *given: shapes.append(given[2]) or score(*given)
    )
    sampler = cpsbs_jax.Sampler(tiny_model, k=8, temperature=0.7, **options)
    asked = ["a b c", "d e"]
    drawn = [
        (s, h) for s, run in zip(asked, sampler.draw(asked), strict=True) for h in run.hypotheses
    ]
    scores = sampler.log_prob([source for source, _ in drawn], [h.tokens for _, h in drawn])
    np.testing.assert_allclose(scores, [h.log_prob for _, h in drawn], atol=1e-4)
    assert [(shape.targets, shape.in_turn) for shape in shapes] == groups


@pytest.mark.slow
def test_the_command(cpsbs, tiny_folder, monkeypatch):
    loads, load = [], cpsbs_jax.engines.loading.load
    monkeypatch.setattr(
        cpsbs_jax.engines.loading, "load", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    flags = "versus", f"--model={tiny_folder}", "--input=src", "--references=ref", "--top_k=5"
    flags += "--max_new_tokens=4", "--budget=4"
    variant = "--variant=--prefix='a b ' --top_k="
    status, out, err = cpsbs(*flags, variant, "--margin=0.01", "--output=out")
    assert status == 4 and len(loads) == 1 and "no budget" in err and "exact_match" in out
    notes = cpsbs_jax.read_records("out").notes
    assert notes["settings"]["variant"] == ["prefix", "top_k"]
    assert [record["line"] for record in records("out")] == [1, 2, 3, 4]
    assert cpsbs("report", "--input=out", "--output=page.html")[0] == 0
    assert cpsbs(*flags, variant, "--margin=0.9", "--on_these_inputs")[0] == 0
    for wrong in ("--input=ref", "--budget=8", "--nothing=1", "'"):
        status, _, err = cpsbs(*flags, f"--variant={wrong}")
        assert status == 1 and "variant" in err and err.count("\n") == 1


@pytest.mark.slow
def test_through_a_server_it_pairs_by_rows(tmp_path):
    toy, options = Toy(), {"max_new_tokens": 3, "metric": likes_b, "metric_range": (0, 1)}
    with serving(Mock(toy)) as url, pytest.warns(UserWarning, match="a server does not give"):
        model = cpsbs_jax.load(toy.write(tmp_path), server=url, served_model=NAME)
        result = cpsbs_jax.versus(model, [[1]], variant={"temperature": 0.5}, **options)
    a, b = (toy.expected(lambda text: likes_b(text, []), temperature=t) for t in (1, 0.5))
    (mean,) = result.comparisons
    assert mean.paired_by == "rows" and mean.interval[0] < a - b < mean.interval[1]


@pytest.mark.slow
@pytest.mark.torch
def test_one_checkpoint_is_the_same_system_on_both_engines(tiny_folder, tiny_model):
    variant = {"model": cpsbs_jax.load(tiny_folder, backend="transformers")}
    options = {"max_new_tokens": 4, "budget": 4, "metric": "length"}
    result = cpsbs_jax.versus(tiny_model, ["a b c", "d e"], variant=variant, **options)
    (mean,) = result.comparisons
    assert result.notes["scored_tokens"] > 8 and mean.total_variation["estimate"] < 1e-4


@pytest.mark.slow
@pytest.mark.torch
def test_a_task_of_lm_eval(cpsbs, tmp_path):
    shutil.copytree(ROOT / "examples", "examples")
    folder = write_causal(tmp_path, "byte_level", hidden_size=16)
    flags = f"--model={folder}", "--lm_eval_task=sums", "--lm_eval_include=examples/tasks"
    flags += "--limit=2", "--max_new_tokens=3", "--temperature=1", "--budget=4", "--output=out"
    status, _, err = cpsbs("versus", *flags, "--variant=--num_fewshot=0")
    assert status == 0, err
    result = cpsbs_jax.read_records("out")
    assert {record.id for record in result} == {0, 1}
    mean = result.comparisons[0]
    assert mean.metric.startswith("exact_match,") and mean.kl["estimate"] > 0


def test_a_cut_output_cannot_count_as_the_best():
    with pytest.raises(ValueError, match="would take for the best"):
        run(cut="wrong", lower_is_better=True, margin=0.1)
