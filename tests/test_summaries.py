"""The opening sentence, the terminal's tables and a notebook's, where a figure could mislead."""

import dataclasses
import json
import math
from pathlib import Path

import pytest

import cpsbs_jax
from cpsbs_jax import Estimate, Results
from cpsbs_jax.cli.display import Display
from cpsbs_jax.records.flat import rows_of
from cpsbs_jax.records.notices import Notices
from tests.saved import notes, refusal, sample_record, succeed, write_lines, write_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUN = [({"yes": 0.75, "no": 0.25}, "yes")] * 3


def mean(metric="correct", estimate=0.5, **fields):
    return Estimate(None, "answers", "ht", metric, True, estimate, **fields)


def in_terminal(capsys, *means, kind=cpsbs_jax.Answers):
    Display(kind, has_rows=True).finish(list(means), sums_up=True)
    return " ".join(capsys.readouterr().out.split())


def cut_run(**fields):
    """The flags for one input, a quarter of whose outputs are cut."""
    flags = write_run(RUN[:1])
    record = sample_record(1, "question 0", RUN[0][0], **fields)
    record["hypotheses"][1]["finished"] = False
    write_lines("samples", [record])
    return flags


def test_the_sentence_gives_the_share_that_was_cut(cpsbs):
    _, out, _ = cpsbs("answers", *cut_run(), "--output=out")
    said = ", but the length limit cut 25% of the outputs."
    assert said in " ".join(out.split())
    assert all(said in cpsbs_jax.read_records(file).summary for file in ("out", "samples"))
    assert (
        'cut 25% of the outputs of "a"'
        in cpsbs_jax.compare(*[cpsbs_jax.read_records("out")] * 2).summary
    )


def test_a_tiny_cut_share_is_said_only_where_it_could_change_the_figure():
    tiny = {"unfinished": 1, "unfinished_mass": 1e-5}
    means = mean(**tiny), mean(estimate=1e-4, **tiny), mean("length", **tiny)
    assert ["cut" in Results([each]).summary for each in means] == [False, True, True]


def test_an_unfinished_run_has_no_corpus_figure(cpsbs):
    succeed(cpsbs, "answers", *write_run(RUN))
    Path("out.run.json").write_text(json.dumps(notes() | {"complete": False}))
    killed = cpsbs_jax.read_records("out")
    assert "unfinished" in killed.summary and "0.75" not in killed.summary
    assert killed.summary in killed._repr_html_()
    with pytest.raises(ValueError, match="did not finish"):
        cpsbs_jax.corpus_means(killed)


def test_joined_runs_are_refused(cpsbs):
    succeed(cpsbs, "answers", *write_run(RUN))
    Path("joined").write_text(Path("out").read_text() * 4)
    assert "occurs twice (line 1)" in refusal(cpsbs, "report", "--input=joined", "--output=page")
    joined = cpsbs_jax.read_records("joined")
    for use in (cpsbs_jax.corpus_means, Results.summary.fget):
        with pytest.raises(ValueError, match="occurs twice"):
            use(joined)
    assert "occurs twice" in joined._repr_html_() and not Path("page").exists()


def test_ids_tell_parts_of_a_data_set_from_a_second_run(cpsbs):
    succeed(cpsbs, "answers", *write_run(RUN))

    def run(ids):
        records = zip(cpsbs_jax.read_records("out"), ids, strict=True)
        return [dataclasses.replace(record, id=name) for record, name in records]

    for records in (run("abc") + run("def"), run("aab")):
        assert cpsbs_jax.corpus_means(records)[0].estimate == pytest.approx(0.75)
    with pytest.raises(ValueError, match=r"occurs twice \(id a\)"):
        cpsbs_jax.corpus_means(run("abc") + run("bca"))


def test_an_unsettled_figure_says_on_how_many_inputs_and_what_helps(capsys):
    means = mean(), mean("pass@1000", unsettled=7), mean("majority_correct", unsettled=140)
    for text in (in_terminal(capsys, *means), Results(means)._repr_html_()):
        assert "likeliest answer is not settled on 140 inputs" in text
        assert "pass@1000 is not settled on 7 inputs" in text
        assert text.count("more budget settles it") == 2


def test_pass_at_1_is_kept_and_not_shown(cpsbs):
    _, out, _ = cpsbs("answers", *write_run(RUN), "--output=out")
    records = cpsbs_jax.read_records("out")
    means = cpsbs_jax.corpus_means(records)
    _, compared, _ = cpsbs("compare", "--a=out", "--b=out")
    for text in (out, compared, records._repr_html_(), means._repr_html_()):
        assert "pass@10" in text and "pass@1" not in text.replace("pass@10", "")
    assert "pass@1" in [each.metric for each in means]


@pytest.mark.parametrize(
    ("interval", "said"),
    [([159.2, None], "at least 159.2"), ([None, 196.0], "at most 196.0")],
)
def test_an_interval_may_have_one_end(capsys, interval, said):
    means = Results([mean("entropy", 177.0, interval=interval, interval_over_inputs=[None, None])])
    assert f"with 95% confidence it is {said}0 on these inputs, and unbounded" in means.summary
    assert f"<td>{said}0</td><td>unbounded</td>" in means._repr_html_()
    assert in_terminal(capsys, *means, kind=Estimate).count(f"{said}000") == 2
    (row,) = rows_of(means[0])
    assert row["interval_high"] - row["interval_low"] == math.inf


def test_each_component_of_a_vector_may_have_one_end(capsys):
    vector = mean("reward", [2.0, 5.0], interval=[[1.0, None], [3.0, 6.0]])
    assert "[1.00 to 3.00, at most 6.00]" in Results([vector]).summary
    assert "reward[1] 5.0000 at most 6.0000" in in_terminal(capsys, vector)


def test_the_terminal_names_an_input_by_its_id(cpsbs):
    _, out, err = cpsbs("answers", *cut_run(id="q-17", warnings=["hidden_tokens"]))
    assert out.split()[0] == "id" and "q-17" in out
    assert err.count("(id q-17)") == 2


@pytest.mark.parametrize("code", ["metric_timeout", "no_texts"])
def test_a_warning_says_that_a_value_is_unknown(code):
    (message,) = Notices([cpsbs_jax.Answers(1, "q", [], warnings=[code])]).messages()
    assert "unknown, and the interval allows for that" in message
