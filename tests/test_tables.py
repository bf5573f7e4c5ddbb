"""Tables as input, and the commands of an evaluation."""

import json
import re
from pathlib import Path

import pandas
import pytest

import cpsbs_jax
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.data.tables import read_table
from tests.support import records

ROWS = [{"id": "x1", "q": "a b, c", "gold": ["b", "c"]}, {"id": "x2", "q": "d e", "gold": ["7"]}]
FIELDS = "--input_field=q", "--references_field=gold", "--id_field=id"
SAVED_AS = {
    "t.json": json.dumps([ROWS[0], ROWS[1] | {"gold": 7.0}], indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "t.jsonl": "".join(json.dumps(row) + "\r\n" for row in ROWS) + "\n",
    "t.csv": '\ufeffid,q,gold\r\nx1,"a b, c","[""b"", ""c""]"\r\nx2,d e,7\r\n,,\r\n',
    "semicolons.csv": "id;q;gold\nx1;a b, c;['b', 'c']\nx2;d e;7",
    "t.tsv": 'id\tq\tgold\nx1\ta b, c\t["b", "c"]\nx2\td e\t7\n',
}


@pytest.fixture
def answers(cpsbs, tiny_folder):
    Path("t.json").write_text(json.dumps(ROWS))
    flags = f"--model={tiny_folder}", "--max_new_tokens=3", "--budget=8"
    return lambda *more: cpsbs("answers", *flags, *more)


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_to_save_a_table_gives_the_same_records(answers, name):
    assert answers("--input=t.json", *FIELDS, "--output=clean")[0] == 0
    Path(name).write_bytes(SAVED_AS[name].encode())
    assert answers(f"--input={name}", *FIELDS, "--output=other")[0] == 0
    assert records("other") == records("clean")
    found = [(r["line"], r["id"], r["references"]) for r in records("other")]
    assert found == [(1, "x1", ["b", "c"]), (2, "x2", ["7"])]


def test_excels_sep_line_is_no_header_and_bad_json_is_not_read_as_csv(tmp_path):
    (tmp_path / "t.csv").write_text("sep=;\nq;gold\na, b;c\n")
    assert read_table(str(tmp_path / "t.csv")) == [{"q": "a, b", "gold": "c"}]
    (tmp_path / "t.json").write_text('// exported\n[{"q": "a"}]')
    with pytest.raises(ValueError, match="is not JSON: Expecting value: line 1"):
        read_table(str(tmp_path / "t.json"))


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("id,q,gold\n1,a,b\n2,a\n", FIELDS, "row 2, has 2 cells"),
        ('id,q,gold\n1,"a,b\n', FIELDS, "quote"),
        ('{"id": 1, "q": "a", "gold": "b"}\n{"id": 2, "gold": "b"}', FIELDS, "row 2 has no field"),
        ('[{"q": null, "gold": "b"}]', FIELDS[:1], "row 1 has nothing"),
        ("q\na\n", ["--template={q} {r}"], "has no field 'r'"),
        ("q\na\n", [FIELDS[0], "--extract=("], "extract is not a regex"),
        ("q\na\n", [FIELDS[0], "--pass_at=0"], "pass_at"),
        ("q\na\n", [FIELDS[0], "--references=ref"], "1 rows, but ref has 4"),
    ],
)
def test_a_bad_table_gets_one_line(answers, text, flags, cause):
    Path("bad").write_text(text)
    status, _, err = answers("--input=bad", *flags)
    assert status and cause in err and err.count("\n") == 1


def test_a_system_message_and_examples_come_first():
    shots = [{"q": "1+1", "gold": 2}]
    options = TableOptions(template="Q: {q}\nA:", references_field="gold", system="S", shots=shots)
    assert examples_of(ROWS, None, options)[1].prompt == "S\n\nQ: 1+1\nA: 2\n\nQ: d e\nA:"
    turns = [(m["role"], m["content"]) for m in examples_of(ROWS, None, options, True)[1].prompt]
    assert turns == [
        ("system", "S"),
        ("user", "Q: 1+1\nA:"),
        ("assistant", "2"),
        ("user", "Q: d e\nA:"),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_python_takes_a_dataframe_and_gives_one(tiny_model):
    options = {"input_field": "q", "references_field": "gold", "id_field": "id"}
    options |= {"max_new_tokens": 3, "budget": 8}
    found = cpsbs_jax.answers(tiny_model, pandas.DataFrame(ROWS, index=[7, 3]), **options)
    assert found == cpsbs_jax.answers(tiny_model, ROWS, **options)
    frame = found.to_pandas()
    assert list(frame["id"]) == ["x1", "x2"]
    assert list(frame["correct"]) == [each.correct["estimate"] for each in found]


def test_compare_pairs_by_id_and_refuses_what_does_not_pair(answers, cpsbs):
    Path("turned.json").write_text(json.dumps(ROWS[::-1]))
    Path("short.json").write_text(json.dumps(ROWS[:1]))
    for name in ("t", "turned", "short"):
        answers(f"--input={name}.json", *FIELDS, "--metric=contains", f"--output={name}")
    assert cpsbs("compare", "--a=t", "--b=turned", "--output=out")[0] == 0
    totals = [sum(r["correct"]["estimate"] for r in records(name)) for name in ("t", "turned")]
    first = records("out")[0]
    assert first["difference"] == pytest.approx((totals[0] - totals[1]) / 2)
    assert first["interval_over_inputs"][0] <= first["interval"][0] < first["difference"]
    status, _, err = cpsbs("compare", "--a=t", "--b=short")
    assert status == 1 and "a has id x2, and b lacks it" in err


def test_answers_resume(answers):
    command = "--input=t.json", *FIELDS, "--output=out"
    answers(*command)
    whole = Path("out").read_bytes()
    Path("out").write_bytes(whole[:-9])
    assert answers(*command)[0] == 0 and Path("out").read_bytes() == whole


@pytest.mark.parametrize("command", ["answers", "estimate", "sample", "mbr", "score"])
def test_a_page_keeps_users_text_as_data(cpsbs, tiny_folder, command):
    hostile = "</script><img src=x onerror=alert(1)><!-- a"
    Path("t.json").write_text(json.dumps([{"id": hostile, "q": hostile, "gold": "b"}, ROWS[1]]))
    flags = FIELDS[::2] if command in ("sample", "mbr") else FIELDS
    flags += ("--max_new_tokens=3", "--k=8") * (command != "score")
    assert cpsbs(command, f"--model={tiny_folder}", "--input=t.json", *flags, "--output=o")[0] == 0
    assert cpsbs("report", "--input=o", "--output=page.html")[0] == 0
    page = Path("page.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'id="data">(.*?)</script>', page, re.S)[1])
    assert (
        hostile in json.dumps(data) and "<img" not in page and "http" not in page.split("<body")[1]
    )
    assert "<img" not in cpsbs_jax.Results(cpsbs_jax.read_records("o"))._repr_html_()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", [cpsbs_jax.answers, cpsbs_jax.estimate])
def test_a_column_that_no_option_names_reaches_the_metric(tiny_model, call):
    def is_hard(text, references, row):
        return row["level"] == "hard"

    rows = [ROWS[0] | {"level": "hard"}, ROWS[1] | {"level": "easy"}]
    options = {"input_field": "q", "references_field": "gold", "metric": is_hard}
    found = call(tiny_model, rows, budget=8, max_new_tokens=3, **options)
    values = [vars(each).get("correct") or vars(each) for each in found]
    assert [each["estimate"] for each in values] == pytest.approx([1, 0], abs=1e-4)
