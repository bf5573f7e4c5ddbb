"""`corpus_error`, floors and kept gold answers, against enumeration."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.strategies.floor_pivotal import FloorAndWanted, FloorPivotal
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.spending.forecast import shares
from tests import toys
from tests.enumerable import Enumerable, coverage
from tests.saved import notes, refusal
from tests.support import assert_mean, records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Inputs of the kinds 0 to 3 are peaked, and those of 4 and 5 are not.
TOY = Enumerable()
TOY.params[:4] *= 6
MODEL, KINDS = TOY.model, [0, 1, 2, 3] * 8 + [4, 5] * 4
OPTIONS = {"metric_range": (0, 1), "max_new_tokens": 5}


def ends_in_a(text, references=()):
    return text.endswith("a")


def spend(goal, **options):
    inputs = [[kind] for kind in KINDS]
    return cpsbs_jax.estimate(
        MODEL, inputs, metric=ends_in_a, corpus_error=goal, **OPTIONS | options
    )


def test_a_floor_and_wanted_sequences_leave_the_weights_unbiased():
    exact, runs = toys.TOY.enumerate(toys.PARAMS), 4 * toys.BLOCK
    wanted = np.array([[3, 3, 1], [3, 0, -1], [3, 3, 1]], np.int32)
    given = FloorAndWanted(
        np.full((1, runs), 0.3, np.float32), np.broadcast_to(wanted, (1, runs, 3, 3))
    )
    parts = [
        toys.run(FloorPivotal(8), runs=runs, given=given),
        toys.run(Pivotal(8), runs=toys.BLOCK),
    ]
    weights = toys.weights_by_sequence(parts[0], exact)
    assert_mean(weights, np.exp(list(exact.values())), rounding=1e-3)
    assert weights.sum(axis=1) == pytest.approx(1, abs=1e-5)
    for tokens in ((3, 3, 1), (3, 0)):
        assert weights[:, list(exact).index(tokens)] == pytest.approx(
            np.exp(exact[tokens]), rel=1e-4
        )
    assert parts[0].report["model_rows"].mean() < 0.8 * parts[1].report["model_rows"].mean()


def test_a_gold_answer_is_kept_for_sure():
    rare = (item for item in TOY.outputs(5).items() if len(item[0]) == 3 and item[1] < 1 / 160)
    tokens, exact = max(rare, key=lambda item: item[1])
    golds = [TOY.written(tokens).decode().strip()] * 8
    for call, name in ((cpsbs_jax.estimate, "estimate"), (cpsbs_jax.answers, "correct")):
        options = {"metric": "exact_match", "normalize": "lower", "budget": 16, "max_new_tokens": 5}
        found = [getattr(each, name) for each in call(MODEL, [[5]] * 8, golds, **options)]
        values = [each["estimate"] if name == "correct" else each for each in found]
        assert values == pytest.approx([exact] * 8, rel=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(("goal", "trials"), [(0.02, 150), (0.004, 500)])
def test_the_error_is_reached_with_no_bias_and_few_tokens(goal, trials):
    """At a small goal the interval has no room to spare, and 500 trials tell 95% from 93%."""
    chances, lengths = np.transpose(
        [TOY.expected(lambda t: [ends_in_a(t), len(t) / 2], k) for k in range(6)]
    )
    chances, truth = chances[KINDS], chances[KINDS].mean()
    runs = [spend(goal, seed=seed).notes for seed in range(trials)]
    means = [each["corpus_means"][0] for each in runs]
    assert_mean([mean.estimate for mean in means], truth)
    reach = np.array([np.abs(np.subtract(mean.interval, mean.estimate)).max() for mean in means])
    assert np.mean(reach <= goal) >= 0.8 and 0.7 * goal < np.median(reach)
    for each, own in zip(runs, reach, strict=True):
        assert any("corpus_error" in line for line in each["warnings"]) == (own > goal)
    samples = 1.96**2 * np.mean(chances * (1 - chances)) / len(KINDS) / goal**2
    assert np.mean([each["model_rows"] for each in runs]) < samples * lengths[KINDS].sum()
    assert coverage([mean.interval for mean in means], truth) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("kind", [4, 0])
def test_a_pilot_that_counts_leaves_no_bias(kind):
    """Each input's own pilot has a large say in the size of its second round here."""
    truth = TOY.expected(ends_in_a, kind)
    options = OPTIONS | {"metric": ends_in_a, "corpus_error": 0.11}
    with mock.patch.object(
        Graded, "with_pilot", autospec=True, side_effect=Graded.with_pilot
    ) as joined:
        runs = [cpsbs_jax.estimate(MODEL, [[kind]] * 4, seed=n, **options) for n in range(100)]
    assert joined.call_count == 400
    means = [each.notes["corpus_means"][0] for each in runs]
    assert_mean([mean.estimate for mean in means], truth)
    assert coverage([mean.interval for mean in means], truth) >= 0.93
    assert coverage([record.interval for each in runs for record in each], truth) >= 0.93


def test_an_error_past_the_budget_says_what_was_reached():
    with pytest.warns(UserWarning, match="only reached ±0.0.*raise the budget"):
        found = spend(1e-4, budget=16)
    assert found.notes["model_rows"] < 2 * 16 * 5 * len(KINDS)


def test_it_resumes_to_the_same_records(tmp_path):
    whole = spend(0.02, output=tmp_path / "out")
    rows, lines = (
        notes(tmp_path / "out")["model_rows"],
        (tmp_path / "out").read_text().splitlines(True),
    )
    (tmp_path / "out").write_text("".join(lines[:-5]))
    assert spend(0.02, output=tmp_path / "out") == whole
    assert rows == whole.notes["model_rows"] < notes(tmp_path / "out")["model_rows"] < 2 * rows


@pytest.mark.slow
def test_it_works_under_a_constraint_and_for_answers(cpsbs, tiny_folder):
    found = cpsbs_jax.estimate(MODEL, [[4]] * 6, regex=".*c.*", corpus_error=0.02, max_new_tokens=5)
    mean = found.notes["corpus_means"][0]
    assert (
        abs(mean.estimate - TOY.expected(lambda text: "c" in text, 4))
        < 0.03
        > np.ptp(mean.interval) / 2
    )
    flags = f"--model={tiny_folder}", "--input=src", "--references=ref", "--max_new_tokens=3"
    assert cpsbs("answers", *flags, "--corpus_error=0.2", "--output=out")[0] == 0
    assert len(records("out")) == 4 and json.loads(Path("out.run.json").read_text())["model_rows"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("estimate --corpus_error=0", "above 0"),
        ("estimate --corpus_error=nan", "above 0"),
        ("estimate --corpus_error=1 --k=3", "corpus_error and k"),
        ("estimate --corpus_error=1 --target_error=1", "corpus_error and target_error"),
        ("answers --corpus_error=0.1", "needs gold answers"),
    ],
)
def test_refusals(cpsbs, tiny_folder, command, cause):
    assert cause in refusal(cpsbs, *command.split(), f"--model={tiny_folder}", "--input=src")


def test_shares_follow_the_variance_and_leave_no_input_out():
    found = shares(np.array([0.0, 0.0, 0.0, 1.0]), np.ones(4))
    assert found[3] > 3 * found[0] > 0 and found.mean() < 1
