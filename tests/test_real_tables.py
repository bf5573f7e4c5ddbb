"""Tables as people save them, and how their rows pair up with samples and with other runs."""

import json
from pathlib import Path

import pandas
import pytest

from tests.saved import means, refusal, sample_record, succeed, write_lines, write_run

FIELDS = "--input_field=q", "--references_field=a"


@pytest.fixture
def answers(cpsbs, tiny_folder):
    model = "answers", f"--model={tiny_folder}", "--max_new_tokens=3", "--budget=8"
    return lambda *flags, **how: succeed(cpsbs, *model, *flags, **how)


SAVED = {
    "quote.tsv": ('q\ta\n"Ember" has how many?\t5\n', [('"Ember" has how many?', ["5"])]),
    "open_quote.tsv": ('q\ta\n"b\tc\nd\te"\n', [('"b', ["c"]), ("d", ['e"'])]),
    "spreadsheet.tsv": ('q\ta\n"b ""c""\nd"\te\n', [('b "c"\nd', ["e"])]),
    "numpy.csv": ("q,a\nb,['Paris' 'City of Light']\n", [("b", ["Paris", "City of Light"])]),
    "thousand.csv": ('q,a\nb,"[1,000]"\n', [("b", ["1,000"])]),
    "columns.json": ('{"q": ["b", "c"], "a": ["d", "e"]}', [("b", ["d"]), ("c", ["e"])]),
    "sep.csv": ("sep=;\nq;a;x,y,z,w\nb, c;d;e\n", [("b, c", ["d"])]),
    "comma.tsv": ("q\ta\tnote, if any\nb\tc\td\n", [("b", ["c"])]),
    "broken_header.csv": ('"two\nlines";q;a\nx;b;c\n', [("b", ["c"])]),
    "long_cell.csv": (f"q,a,unused\nb,c,{'x' * 140_000}\n", [("b", ["c"])]),
    "capitals.csv": ("Q,A\nb,c\n", [("b", ["c"])]),
    "title.csv": ("My test set\n\nq,a\nb,c\n", [("b", ["c"])]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_read_as_its_author_meant(answers, name):
    text, expected = SAVED[name]
    Path(name).write_text(text)
    assert [(r["source"], r["references"]) for r in answers(f"--input={name}", *FIELDS)] == expected


@pytest.mark.core
def test_parquet_is_read(answers):
    pandas.DataFrame({"q": ["b"], "a": [["c", "d"]]}).to_parquet("t.parquet")
    assert answers("--input=t.parquet", *FIELDS)[0]["references"] == ["c", "d"]


def test_a_blank_row_keeps_its_line(answers):
    Path("t.csv").write_text("q\nb\n\nc\n")
    assert [r["source"] for r in answers("--input=t.csv", FIELDS[0])] == ["b", "", "c"]


def test_a_blank_row_is_outside_the_means_under_a_template(answers):
    Path("mine.py").write_text("def right(text, references):\n    return bool(references)\n")
    Path("t.csv").write_text("q,a\nb,c\n,\nd,e\n")
    found = answers("--input=t.csv", "--template=k {q}", FIELDS[1], "--metric=mine:right")
    assert [bool(record["answers"]) for record in found] == [True, False, True]
    assert means()["correct"]["estimate"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "text"), [("t.json", "5"), ("t.csv", '"a,' * 100_001)], ids=["number", "quotes"]
)
def test_what_is_no_table_gets_one_line_and_no_output(cpsbs, tiny_folder, name, text):
    Path(name).write_text(text)
    flags = f"--model={tiny_folder}", f"--input={name}", *FIELDS, "--output=out"
    assert len(refusal(cpsbs, "answers", *flags)) < 1000 and not list(Path().glob("out*"))


def test_a_table_with_no_field_flag_is_refused_with_its_columns(cpsbs, tiny_folder):
    Path("t.csv").write_text("question,gold\na,b\n")
    flags = f"--model={tiny_folder}", "--input=t.csv", "--max_new_tokens=3"
    assert "question, gold" in refusal(cpsbs, "sample", *flags).replace("'", "")


def test_score_does_not_drop_targets(cpsbs, tiny_folder):
    Path("t.csv").write_text("q,A,B\na,b,c\n")
    flags = f"--model={tiny_folder}", "--input=t.csv", FIELDS[0], "--references_field=A,B"
    assert "has 2 references" in refusal(cpsbs, "score", *flags)


def test_no_shot_gives_a_row_its_own_answer(cpsbs, tiny_folder):
    Path("t.csv").write_text("q,a\nb,c\nd,e\n")
    flags = "--input=t.csv", "--shots=t.csv", *FIELDS, "--max_new_tokens=3"
    found = succeed(cpsbs, "sample", f"--model={tiny_folder}", *flags)
    assert [record["source"].split() for record in found] == [list("deb"), list("bcd")]


def test_a_choice_keeps_its_first_space(cpsbs, tiny_folder):
    flags = f"--model={tiny_folder}", "--input=src", "--choices= a, a b", "--max_new_tokens=3"
    succeed(cpsbs, "sample", *flags)
    assert json.loads(Path("out.run.json").read_text())["settings"]["choices"] == [" a", " a b"]


@pytest.mark.parametrize("questions", [["question 1", "question 0"], ["question 0", "what else"]])
def test_samples_are_not_graded_against_other_rows(cpsbs, questions):
    flags = write_run([("x", "x"), ("y", "y")])
    write_lines("table.jsonl", [{"q": q, "gold": "x"} for q in questions])
    row = 1 + (questions[0] == "question 0")
    assert f"row {row} asks" in refusal(cpsbs, "answers", *flags)


ROWS = [{"q": "a b", "a": "c"}, {"q": "d e", "a": "c"}]


@pytest.mark.parametrize(
    ("rows", "flag", "cause"),
    [
        (ROWS[::-1], "--seed=1", "inputs differ at line 1"),
        ([ROWS[0], {"q": "f g", "a": "c"}], "--seed=1", "inputs differ at line 2"),
        (ROWS, "--metric=contains", "judged by exact_match, and b by contains"),
    ],
)
def test_compare_refuses_runs_that_are_not_alike(answers, cpsbs, rows, flag, cause):
    write_lines("a.jsonl", ROWS)
    write_lines("b.jsonl", rows)
    answers("--input=a.jsonl", *FIELDS, output="a")
    answers("--input=b.jsonl", *FIELDS, flag, output="b")
    assert cause in refusal(cpsbs, "compare", "--a=a", "--b=b")


def test_compare_pairs_two_prompts_and_gives_the_mass_that_was_cut(answers, cpsbs):
    write_lines("t.jsonl", ROWS)
    plain = answers("--input=t.jsonl", *FIELDS, output="a")
    answers("--input=t.jsonl", "--template=k {q} l", FIELDS[1], output="b")
    cut = sum(record["unfinished_mass"] for record in plain) / 2
    found = succeed(cpsbs, "compare", "--a=a", "--b=b")[0]
    assert cut > 0.1 and found["a_unfinished_mass"] == pytest.approx(cut)


def test_saved_outputs_name_an_option_by_its_text_or_its_letter(cpsbs):
    rows = [{"q": "q", "options": ["Oslo", "Bern", "Rome"], "a": gold} for gold in ("Bern", "B")]
    write_lines("t.jsonl", rows)
    outputs = {"bern.": 0.3, "(B)": 0.3, "Rome": 0.4}
    write_lines("samples", [sample_record(line, "q", outputs) for line in (1, 2)])
    flags = "--samples=samples", "--input=t.jsonl", *FIELDS, "--choices_field=options"
    found = succeed(cpsbs, "answers", *flags)
    assert [r["correct"]["estimate"] for r in found] == pytest.approx([0.6, 0.6])


def test_a_gold_answer_that_names_two_options_is_refused_until_it_is_settled(cpsbs):
    write_lines("t.jsonl", [{"q": "q", "options": ["1", "2"], "a": 1}])
    write_lines("samples", [sample_record(1, "q", {"1": 0.25, "2": 0.75})])
    flags = "answers", "--samples=samples", "--input=t.jsonl", *FIELDS, "--choices_field=options"
    assert "--gold_as=text or --gold_as=index" in refusal(cpsbs, *flags)
    (found,) = succeed(cpsbs, *flags, "--gold_as=index")
    assert found["correct"]["estimate"] == pytest.approx(0.75)
