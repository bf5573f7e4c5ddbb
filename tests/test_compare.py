"""`compare`, on records and samples that need no model."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax import Estimate
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.records.jsonl import to_line
from cpsbs_jax.records.kinds import Gap
from cpsbs_jax.records.terms import restored, stored
from cpsbs_jax.tasks.differences import comparisons_of_gaps
from cpsbs_jax.tasks.verdicts import VerdictOptions
from tests.saved import means, refusal, sample_record, succeed, write_lines, write_run
from tests.support import records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def exact(values, metric="exact_match", **fields):
    return [
        Estimate(n, "pivotal", "ht", metric, True, x, 0.0, [x, x], variance=0.0, **fields)
        for n, x in enumerate(map(float, values), 1)
    ]


def wrong_on(count, rows=400, **fields):
    return exact(np.arange(rows) >= count, **fields)


def save(name, run):
    Path(name).write_text("".join(map(to_line, run)))


@pytest.mark.parametrize(
    ("runs", "verdicts", "status"),
    [
        (["same"], ["pass"], 0),
        (["near,ly", "same"], ["undecided", "pass"], 4),
        (["same", "broken", "near,ly"], ["pass", "fail", "undecided"], 3),
    ],
)
def test_each_run_gets_a_verdict_and_the_worst_is_the_status(cpsbs, runs, verdicts, status):
    for name, wrong in {"base": 0, "same": 0, "near,ly": 5, "broken": 40}.items():
        save(name, wrong_on(wrong))
    flags = "--a=base", *(f"--b={name}" for name in runs), "--margin=0.02"
    ended, out, err = cpsbs("compare", *flags, "--output=gap")
    assert (ended, err) == (status, "")
    told = [(gap["names"], gap["verdict"]) for gap in records("gap")]
    assert told == [(["base", name], each) for name, each in zip(runs, verdicts, strict=True)]
    assert cpsbs_jax.read_records("gap").summary in " ".join(out.split())
    assert ("inputs would settle it" in out) == ("undecided" in verdicts)


def test_several_runs_widen_both_intervals_and_their_allowances():
    unsure = [dataclasses.replace(each, interval=[0.8, 1.0]) for each in wrong_on(0, 40)]
    (alone,), (first, *others) = (cpsbs_jax.compare(*[unsure] * count) for count in (2, 11))
    assert len(others) == 9 and first.level == 0.995 and others[-1].names == ["a", "b10"]
    assert first.interval[1] / alone.interval[1] == pytest.approx(np.log(400) / np.log(40))
    assert first.interval_over_inputs[1] == pytest.approx(1 - 400 ** (-1 / 40), rel=0.01)
    with pytest.raises(ValueError, match="at most 100 runs"):
        cpsbs_jax.compare(*[unsure] * 101)


def test_the_first_metric_decides_by_its_better_side():
    def run(wrong):
        return [*wrong_on(wrong), *wrong_on(wrong, metric="wer"), *wrong_on(wrong, metric="x,y")]

    def verdicts(**options):
        return [(g.metric, g.verdict) for g in cpsbs_jax.compare(run(0), run(40), **options)]

    assert verdicts(margin=0.02) == [("exact_match", "fail"), ("wer", None), ("x,y", None)]
    assert verdicts(margin=0.02, metric="wer")[0] == ("wer", "pass")
    assert verdicts(margin=0.02, metric="x,y")[0] == ("x,y", "fail")
    assert verdicts(margin=0.02, metric="x,y", lower_is_better=True)[0] == ("x,y", "pass")
    assert verdicts(margin=0.101)[0][1] == "undecided"
    assert verdicts(margin=0.101, on_these_inputs=True)[0][1] == "pass"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--metric=bleu", "--metric can be exact_match"),
        ("--on_these_inputs", "needs --margin"),
        ("--lower_is_better", "more of exact_match is better"),
        ("--margin=-1", "at least 0"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(cpsbs, flag, cause):
    save("run", wrong_on(0, 4))
    assert cause in refusal(cpsbs, "compare", "--a=run", "--b=run", flag)


def test_a_vector_has_an_interval_for_each_number_and_no_verdict():
    def run(wrong):
        pairs = [(each, [each.estimate, 1.0]) for each in wrong_on(wrong, 40, metric="mine")]
        return [
            dataclasses.replace(each, estimate=x, variance=[0, 0], interval=[x, x])
            for each, x in pairs
        ]

    (gap,) = cpsbs_jax.compare(run(0), run(4))
    plain = [cpsbs_jax.compare(wrong_on(0, 40), wrong_on(n, 40))[0] for n in (4, 0)]
    assert np.allclose(
        np.transpose(gap.interval_over_inputs), [g.interval_over_inputs for g in plain]
    )
    with pytest.raises(ValueError, match="one number"):
        cpsbs_jax.compare(run(0), run(4), margin=0.1)


def test_what_is_not_known_never_passes():
    run = wrong_on(0, metric="length")
    cut = [dataclasses.replace(run[0], bracket=[1.0, None], interval=[1.0, None]), *run[1:]]
    (gap,) = cpsbs_jax.compare(run, cut, margin=0.1, lower_is_better=True)
    assert gap.interval == [None, 0] and gap.interval_over_inputs[0] is None
    assert (gap.verdict, gap.budget_needed, gap.inputs_needed) == ("undecided", None, None)
    run = wrong_on(0)
    late = [
        Estimate(n, "pivotal", "ht", "exact_match", True, warnings=["no_texts"]) for n in (1, 2)
    ]
    (gap,) = cpsbs_jax.compare(run, late + run[2:])
    assert gap.interval == pytest.approx([0, 2 / 400]) and (gap.inputs, gap.unknown) == (400, 2)


def test_rows_of_one_plain_sample_still_have_an_interval_on_other_inputs():
    def plain(wrong):
        unsure = {"interval": None, "variance": None, "std_error": None}
        return [dataclasses.replace(each, **unsure) for each in wrong_on(wrong)]

    (gap,) = cpsbs_jax.compare(plain(0), plain(40), margin=0.02)
    assert gap.interval is None and gap.verdict == "fail" and gap.clearly_higher == [0, 0]
    here = cpsbs_jax.compare(plain(0), plain(40), margin=0.02, on_these_inputs=True)
    assert here[0].verdict == "undecided" and "no interval" in here.summary


def graded(questions, texts, **options):
    table = [
        {"q": question, "gold": "yes", "passage": f"{n // 12}" * 99}
        for n, question in enumerate(questions)
    ]
    options |= {"input_field": "q", "references_field": "gold"}
    return cpsbs_jax.answers(sources=table, samples=[{"texts": [t] * 64} for t in texts], **options)


def elsewhere(run, other):
    mean = cpsbs_jax.corpus_means(run)[0]
    return mean.interval_over_inputs + cpsbs_jax.compare(run, other)[0].interval_over_inputs


def test_equal_prompts_are_one_cluster():
    ten, texts = [f"q{n}" for n in range(10)], ["yes", "no"] * 5
    once = elsewhere(graded(ten, texts), graded(ten, ["yes"] * 10))
    assert elsewhere(graded(ten * 5, texts * 5), graded(ten * 5, ["yes"] * 50)) == pytest.approx(
        once
    )
    assert once[:2] == pytest.approx([0.12, 0.88], abs=0.01)


def test_cluster_field_names_the_others():
    questions, texts = [f"q{n}" for n in range(96)], ["yes", "no"] * 4
    run = graded(questions, np.repeat(texts, 12).tolist(), cluster_field="passage")
    other = graded(questions, ["yes"] * 96)
    eight = elsewhere(graded(questions[:8], texts), graded(questions[:8], ["yes"] * 8))
    assert elsewhere(run, other) == pytest.approx(eight) and len(run[0].cluster) == 64
    assert cpsbs_jax.compare(other, run)[0].clusters == 8


def test_chats_that_only_end_alike_are_not_one_cluster():
    def chat(opening):
        turns = ("user", opening), ("assistant", "Yes."), ("user", "Are you sure?")
        return [{"role": role, "content": content} for role, content in turns]

    run = graded([chat("one"), chat("two"), chat("two")], ["yes"] * 3)
    assert cpsbs_jax.compare(run, run)[0].clusters == 2


def test_the_corpus_score_of_choices_goes_by_clusters_and_allows_for_unseen_rows(cpsbs):
    rows = [(f"the cat sat on mat {n} " + "so " * n, f"the cat sat on mat {n}") for n in range(6)]
    flags = write_run(rows)
    succeed(cpsbs, "mbr", *flags, output="once")
    table = records("table.jsonl")
    write_lines("table.jsonl", table * 4)
    write_lines(
        "samples", [sample_record(n + 1, table[n % 6]["q"], rows[n % 6][0]) for n in range(24)]
    )
    succeed(cpsbs, "mbr", *flags, output="often")
    once, often = (means(name)["bleu"]["interval_over_inputs"] for name in ("once", "often"))
    assert often == pytest.approx(once)
    gap = cpsbs_jax.compare("often", "often", margin=1)[0]
    assert gap.verdict == "undecided"
    assert gap.interval_over_inputs[1] == pytest.approx(100 * (1 - 40 ** (-1 / 6)), rel=0.01)


@pytest.mark.parametrize("option", [{"normalize": "none"}, {"extract": "(y)"}, {"cut": "wrong"}])
def test_runs_under_other_graders_are_refused(cpsbs, option):
    ((name, value),) = option.items()
    flags = write_run([("Yes", "yes"), ("no", "yes")])
    succeed(cpsbs, "answers", *flags, output="a")
    succeed(cpsbs, "answers", *flags, f"--{name}={value}", output="b")
    assert f"and b with --{name}={value}" in refusal(cpsbs, "compare", "--a=a", "--b=b")
    with pytest.raises(ValueError, match=f"and b with --{name}"):
        cpsbs_jax.compare(graded("pq", ["Yes", "no"]), graded("pq", ["Yes", "no"], **option))


def test_an_edited_metric_is_refused_in_files_and_in_memory(tmp_path):
    def run(wanted, output=None):
        def mine(text, references):
            return float(text == wanted)

        samples = [{"texts": ["yes", "yes"]}] * 2
        return cpsbs_jax.estimate(
            references=["x", "y"], samples=samples, metric=mine, output=output
        )

    run("yes", tmp_path / "a")
    run("no", tmp_path / "b")
    assert cpsbs_jax.compare(tmp_path / "a", run("yes"))[0].difference == 0
    for pair in ((tmp_path / "a", tmp_path / "b"), (run("yes"), run("no"))):
        with pytest.raises(ValueError, match=r"a is graded with --metric=mine \(.*\), and b with"):
            cpsbs_jax.compare(*pair)


def test_a_parent_folder_is_no_name(tmp_path):
    for folder in ("secret1", "secret2"):
        (tmp_path / folder).mkdir()
        save(tmp_path / folder / "out.jsonl", wrong_on(0, 2))
    assert cpsbs_jax.compare(*tmp_path.glob("*/out.jsonl"))[0].names == ["a", "b"]


def test_a_cut_output_is_marked_among_the_samples(cpsbs):
    flags = write_run([({"yes": 0.75, "no": 0.25}, "yes")])
    (sample,) = records("samples")
    sample["hypotheses"][1]["finished"] = False
    write_lines("samples", [sample])
    (record,) = succeed(cpsbs, "answers", *flags)
    assert [each.get("cut") for each in record["samples"]] == [None, True]


def test_a_term_is_stored_whole():
    pairs = np.array([[0.1, 0.2], [-np.inf, 0.6], [-1.0, np.inf]])
    term = Term(np.array(0.5), np.array(np.nan), 3.0, *pairs, weight=7.0, bias=np.array(0.01))
    np.testing.assert_equal(restored(json.loads(json.dumps(stored(term)))), term)


def versus_run(gaps, **options):
    """What `versus` would give, if a were always right."""

    def term(value):
        return stored(
            Term(np.array(value), np.array(0.0), np.inf, np.full(2, 0.01), np.full(2, value))
        )

    def record(line, gap):
        figures = gap, [gap - 0.1, min(gap + 0.1, 1)], 1.0, 1 - gap
        return Gap(
            line,
            "exact_match",
            *figures,
            term=term(gap),
            source=f"question {line}",
            paired_by="outputs",
            kl=term(2 * abs(gap)),
            total_variation=term(abs(gap)),
            gained=[{"text": "<b>Lyon</b>", "a": 0.0, "b": gap, "grade": 0.0, "cut": True}],
            lost=[{"text": "Paris", "a": 1.0, "b": 1 - gap, "grade": 1.0}],
        )

    run = cpsbs_jax.Results(record(line, float(gap)) for line, gap in enumerate(gaps, 1))
    run.notes = {
        "comparisons": comparisons_of_gaps(run, ["old", "new"], [{}, {}], VerdictOptions(**options))
    }
    return run


def test_the_records_of_versus_sum_up_as_those_of_compare_do(tmp_path):
    run = versus_run(np.arange(400) < 40, margin=0.02)
    (ours,), (theirs,) = run.comparisons, cpsbs_jax.compare(wrong_on(0), wrong_on(40))
    assert ours.interval_over_inputs == pytest.approx(theirs.interval_over_inputs)
    assert (ours.paired_by, ours.kl["estimate"]) == ("outputs", pytest.approx(0.2))
    save(tmp_path / "out", run)
    assert cpsbs_jax.read_records(tmp_path / "out") == run and run.summary.startswith("Fail: ")


def test_a_pass_says_when_it_rests_on_an_assumed_range():
    told = "With no known range, a pass assumes"
    for metric, is_told in {"wer": True, "exact_match": False}.items():
        run = exact([0.5] * 400, metric)
        result = cpsbs_jax.compare(run, run, margin=0.1)
        assert result[0].verdict == "pass" and (told in result.summary) == is_told
