"""With no option set, a figure is right, a setting is obeyed, and no work is lost."""

import json
import math
import os
import re
import stat
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from scipy import special

import cpsbs_jax
from tests.enumerable import Enumerable
from tests.saved import means, notes, refusal, sample_record, succeed, write_lines, write_run
from tests.support import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY = Enumerable()


@pytest.fixture
def sampling(tiny_folder):
    return "sample", f"--model={tiny_folder}", "--input=src", "--k=3", "--max_new_tokens=4"


def kill_after_first_line(name="out"):
    """Leaves the file and its notes as a killed run does."""
    Path(name).write_bytes(Path(name).read_bytes().splitlines(keepends=True)[0])
    Path(f"{name}.run.json").write_text(json.dumps(notes(name) | {"complete": False}))


@pytest.mark.parametrize("command", ["sample", "mbr"])
def test_the_default_method_is_pivotal(cpsbs, sampling, command):
    default = succeed(cpsbs, command, *sampling[1:])
    assert default == succeed(cpsbs, command, *sampling[1:], "--method=pivotal", output="named")
    assert notes()["settings"]["method"] == "pivotal"


def test_weights_that_fail_their_check_give_the_sure_bounds(cpsbs):
    flags = write_run([("x", "x")])
    runs = [sample_record(1, "question 0", {"x": 0.1, "y": 0.1}, repeat=n) for n in range(8)]
    for n, run in enumerate(runs):
        run["method"], run["hypotheses"][0]["log_weight"] = "cpsbs", math.log(0.1 + n / 1000)
    write_lines("samples", runs)
    (found,) = succeed(cpsbs, "estimate", *flags, "--metric=exact_match")
    assert found["interval"] == pytest.approx([0.1, 0.9], abs=1e-3)
    assert found["interval"][0] <= found["estimate"] <= found["interval"][1]


@pytest.mark.parametrize("cut", [{}, {"cut": "wrong"}], ids=["text", "wrong"])
def test_a_constraint_judges_a_cut_output_as_the_user_says(cut):
    outputs = [(y, p) for y, p in TOY.outputs().items() if not cut or y[-1] == 0]
    exact = sum(p for y, p in outputs if b"c" in TOY.written(y))
    options = {"regex": "(.|\n)*c(.|\n)*", "max_new_tokens": 5, "budget": 16} | cut
    assert_mean([r.estimate for r in cpsbs_jax.estimate(TOY.model, [[1]] * 200, **options)], exact)


@pytest.fixture
def cut_by_us(cpsbs):
    """Samples with 0.7 of their mass at the default limit."""
    flags = write_run([("x", "x")])
    record = sample_record(1, "question 0", {"y y": 0.7, "x": 0.3})
    record["hypotheses"][0] |= {"tokens": [2] * 256, "finished": False}
    write_lines("samples", [record])
    return flags


def test_what_our_own_limit_cut_may_have_any_value(cpsbs, cut_by_us):
    (found,) = succeed(cpsbs, "estimate", *cut_by_us, "--metric=exact_match")
    assert found["estimate"] == pytest.approx(0.3)
    for interval in (found["bounds"], found["interval"], means()["exact_match"]["interval"]):
        assert interval == pytest.approx([0.3, 1], abs=2e-3)


def test_mbr_chooses_a_finished_text_first(cpsbs, cut_by_us):
    assert succeed(cpsbs, "mbr", cut_by_us[0])[0]["text"] == "x"


def test_rescore_takes_the_model_that_sampled(cpsbs, sampling):
    sample = succeed(cpsbs, *sampling, "--prefix=k l ", output="samples")[0]
    ranked = succeed(cpsbs, "rescore", "--samples=samples")[0]
    model = cpsbs_jax.load(notes("samples")["settings"]["model"], prefix="k l ")
    (score,) = cpsbs_jax.score(model, [sample["source"]], [ranked["text"]])
    assert ranked["score"] == pytest.approx(score.log_prob, abs=1e-4)
    os.remove("samples.run.json")
    assert "--model is required" in refusal(cpsbs, "rescore", "--samples=samples")


def test_the_same_command_goes_on_after_a_kill_and_another_is_refused(cpsbs, sampling):
    whole = succeed(cpsbs, *sampling)
    whole[0]["hypotheses"][0]["text"] = "kept"
    write_lines("out", whole)
    kill_after_first_line()
    assert "seed" in refusal(cpsbs, *sampling, "--seed=1", "--output=out")
    assert succeed(cpsbs, *sampling) == whole


def test_another_file_is_replaced_only_on_request_and_keeps_its_mode(cpsbs, sampling):
    Path("out").write_text("my thesis\n")
    os.chmod("out", 0o600)
    assert "--overwrite" in refusal(cpsbs, *sampling, "--output=out")
    assert Path("out").read_text() == "my thesis\n"
    assert len(succeed(cpsbs, *sampling, "--overwrite")) == 4
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o600
    assert [cpsbs("report", "--input=out", "--output=page.html")[0] for _ in "12"] == [0, 0]
    assert "--overwrite" in refusal(cpsbs, "report", "--input=out", "--output=src")


def test_the_samples_of_an_unfinished_run_are_refused(cpsbs, sampling):
    succeed(cpsbs, *sampling, "--method=pivotal")
    kill_after_first_line()
    assert "again" in refusal(cpsbs, "answers", "--samples=out")


def test_a_repeated_flag_adds_references(cpsbs):
    samples = write_run([("x", ""), ("y", "")])[0]
    Path("a").write_text("x\nx\n")
    Path("b").write_text("y\ny\n")
    found = succeed(cpsbs, "answers", samples, "--references=a", "--references=b")
    assert [record["correct"]["estimate"] for record in found] == [1, 1]


@pytest.mark.parametrize("host", ["127.0.0.1", "node.invalid"])
def test_the_coordinator_listens_on_its_own_address_alone(cpsbs, sampling, host):
    flags = f"--coordinator={host}:1234", "--num_processes=2", "--process_id=0"
    joining = mock.patch.object(jax.distributed, "initialize", side_effect=ValueError("a mock"))
    with joining as initialize, mock.patch("socket.create_server") as listen:
        refusal(cpsbs, *sampling, *flags)
        assert initialize.call_args.kwargs["coordinator_bind_address"] == f"{host}:1234"
        listen.side_effect = OSError
        assert "JAX_COORDINATOR_BIND_ADDRESS" in refusal(cpsbs, *sampling, *flags)


def test_a_base_models_choice_may_begin_with_a_space():
    outputs = [(TOY.written(y), p) for y, p in TOY.outputs().items()]
    exact = sum(p for text, p in outputs if text in (b" a", b" b"))
    options = {"choices": ["a", "b"], "max_new_tokens": 5, "budget": 16}
    assert cpsbs_jax.estimate(TOY.model, [[1]], **options)[0].estimate == pytest.approx(exact, 1e-4)


def test_a_budget_obeys_nostratify_and_its_notes_say_what_ran(cpsbs, tiny_folder):
    flags = f"--model={tiny_folder}", "--input=src", "--max_new_tokens=3", "--budget=8"
    flags = "estimate", *flags, "--metric=length"
    plain = succeed(cpsbs, *flags, "--nostratify")
    assert plain != succeed(cpsbs, *flags, output="stratified")
    assert [notes()["settings"][name] for name in ("k", "repeats", "stratify")] == [8, 1, False]


LETTERS = Enumerable([b"a", b"1", b"{", b"}", b"\n"], depth=4)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [r"\Aa|11", r"\d{1}+", r"{\d}", "a{,3}", r"a$|1\Z", "(?i)A."])
def test_a_regex_means_what_it_does_in_python(pattern):
    outputs = [(LETTERS.written(y).decode(), p) for y, p in LETTERS.outputs().items()]
    exact = sum(p for text, p in outputs if re.fullmatch(pattern, text))
    try:
        (found,) = cpsbs_jax.sample(LETTERS.model, [[1]], regex=pattern, k=16, max_new_tokens=4)
    except ValueError as error:
        assert pattern == r"\d{1}+" and "possessive" in str(error)
    else:
        assert sum(np.exp(h.log_prob) for h in found.hypotheses) == pytest.approx(exact, rel=1e-4)


def test_rounding_does_not_change_pivotals_samples():
    def draw(toy):
        found = cpsbs_jax.sample(toy.model, [[1]] * 200, method="pivotal", k=8, max_new_tokens=5)
        return [{tuple(h.tokens) for h in sample.hypotheses} for sample in found]

    rounded = Enumerable()
    rounded.params += np.random.default_rng(0).normal(0, 1e-6, rounded.params.shape)
    assert draw(rounded) == draw(TOY)


def test_a_run_notes_the_newest_version_of_the_changelog(cpsbs, sampling):
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    succeed(cpsbs, *sampling)
    assert notes()["versions"]["cpsbs-jax"] == re.search(r"^## (\S+)", changelog, re.M)[1]


def test_each_row_has_its_own_constraint():
    rows = [{"q": " a", "form": " a( b)?"}, {"q": " a", "form": " [cd]"}]
    options = {"input_field": "q", "regex_field": "form", "k": 16, "max_new_tokens": 5}
    found = cpsbs_jax.sample(TOY.model, rows, **options)
    assert [{h.text for h in s.hypotheses} for s in found] == [{" a", " a b"}, {" c", " d"}]


@pytest.mark.slow
def test_each_row_has_its_own_schema():
    rows = [{"q": "a", "form": {"const": 1}}, {"q": "a", "form": '{"enum": [11]}'}]
    options = {"input_field": "q", "json_schema_field": "form", "k": 16, "max_new_tokens": 4}
    found = cpsbs_jax.sample(LETTERS.model, rows, **options)
    assert [{h.text for h in s.hypotheses} for s in found] == [{"1"}, {"11"}]


def test_temperature_0_grades_the_greedy_output():
    (greedy,) = cpsbs_jax.sample(TOY.model, [[1]], method="greedy", max_new_tokens=5)
    golds = [greedy.best, "e e e e"]
    found = cpsbs_jax.answers(TOY.model, [[1]] * 2, golds, temperature=0, max_new_tokens=5)
    assert [record.correct["estimate"] for record in found] == [1, 0]


def test_options_get_their_shares_of_the_probability(tiny_model):
    rows = [{"q": "a b", "options": ["c", "d e", "f"], "gold": "B"}] * 100
    fields = {"input_field": "q", "choices_field": "options", "references_field": "gold"}
    *_, found = cpsbs_jax.answers(tiny_model, rows, **fields)
    scores = cpsbs_jax.score(tiny_model, ["a b"] * 3, rows[0]["options"])
    shares = special.softmax([score.log_prob for score in scores])
    listed = {answer["answer"]: answer["probability"] for answer in found.answers}
    assert [listed[option] for option in rows[0]["options"]] == pytest.approx(shares, abs=1e-5)
    assert found.correct["interval"] == pytest.approx([shares[1]] * 2, abs=1e-3)
    assert not found.biased and all(mean.unbiased for mean in cpsbs_jax.corpus_means([found]))
    drawn = cpsbs_jax.answers(tiny_model, rows[:1], k=2, repeats=20, **fields)
    assert "correct" in drawn[0].biased  # together the runs find every option, but none does alone
    unbiased = [mean.metric for mean in cpsbs_jax.corpus_means(drawn) if mean.unbiased]
    assert unbiased == ["acc_norm"]  # which scores every option, and draws nothing
