"""Options, keys and files as data sets publish them. The rows are model-written."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

import cpsbs_jax
from tests.saved import refusal, succeed, write_lines

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CITIES = ["Oslo", "Bern", "Rome", "Kyiv"]


def chances(rows, outputs, **options):
    """Of a right answer, for rows of (options, key) and one sure output each."""
    table = [{"options": texts, "key": key} for texts, key in rows]
    options = {"choices_field": "options", "references_field": "key"} | options
    samples = [{"texts": [output]} for output in outputs]
    graded = cpsbs_jax.answers(None, table, samples=samples, **options)
    return [each.correct["estimate"] for each in graded]


def test_keys_that_fit_counting_from_0_and_from_1_are_not_guessed():
    rows, outputs = [(CITIES, key) for key in (1, 3, 2)], ["Oslo", "Rome", "Rome"]
    with pytest.raises(ValueError, match="--gold_as=index or --gold_as=number"):
        chances(rows, outputs)
    assert chances(rows, outputs, gold_as="number") == [1, 1, 0]
    assert chances(rows, outputs, gold_as="index") == [0, 0, 1]
    assert chances([*rows, (CITIES, 4)], [*outputs, "Kyiv"]) == [1, 1, 0, 1]
    assert chances([*rows, (CITIES, 0)], [*outputs, "Oslo"]) == [0, 0, 1, 1]


def test_a_key_that_is_a_text_or_a_place_beside_a_lettered_row():
    rows, outputs = [(["3", "1", "9", "5"], "3"), (CITIES, "B")], ["9", "Bern"]
    with pytest.raises(ValueError, match="as text it is '3'"):
        chances(rows, outputs)
    assert chances(rows, outputs, gold_as="number") == [1, 1]
    assert chances(rows, outputs, gold_as="text") == [0, 1]


def test_equal_options_are_one_answer():
    rows = [(["up", "down", "flat", "up"], "D")] * 3
    assert chances(rows, ["A", "D", "B"], letters=True) == [1, 1, 0]


def test_the_letters_of_equal_options_add_up(tiny_model):
    def shares(texts):
        options = {"input_field": "q", "choices_field": "options", "letters": True, "k": 4}
        (drawn,) = cpsbs_jax.sample(tiny_model, [{"q": "a b", "options": texts}], **options)
        return sorted((each.text, each.log_prob) for each in drawn.hypotheses)

    equal, distinct = shares(["up", "down", "flat", "up"]), shares(CITIES)
    assert [text for text, _ in equal] == ["A", "A", "B", "C"]
    assert sorted(p for _, p in equal) == sorted(p for _, p in distinct)


def test_a_dotted_field_reaches_through_a_list():
    labelled = [
        {"label": letter, "text": city} for letter, city in zip("ABCD", CITIES, strict=True)
    ]
    assert chances([(labelled, "B")], ["Bern"], choices_field="options.text") == [1]


@pytest.mark.parametrize(
    ("texts", "listing"),
    [
        (["A)5", "B) 7"], "A. 5\nB. 7"),
        (["(a) 5", "(b) 7"], "A. 5\nB. 7"),
        ([f"n{n}" for n in range(30)], "Z. n25\nAA. n26\nAB. n27\nAC. n28\nAD. n29"),
    ],
)
def test_each_option_is_listed_with_one_label(texts, listing):
    def lists_them(text, references, source):
        return source.endswith(listing)

    assert chances([(texts, "B")], ["B"], template="{key}\n{choices}", metric=lists_them) == [1]


BARE = '"Which, of these?",Oslo,Bern,B\nAnd these?,Rome,Kyiv,A\n'
FLAGS = "answers", "--samples=samples", "--input_field=q", "--references_field=key"
COLUMNS = "--columns=q,A,B,key", "--choices_field=A,B"


@pytest.mark.parametrize(
    "text",
    [
        BARE,
        BARE.replace("\n", ",\n"),
        "Q,a,b,Key\n" + BARE,
        "Which, of these?;Oslo;Bern;B\nAnd these?;Rome;Kyiv;A",
    ],
)
def test_columns_names_those_of_a_table_with_no_header(cpsbs, text):
    Path("t.csv").write_text(text)
    write_lines("samples", [{"texts": ["Bern"]}] * 2)
    graded = succeed(cpsbs, *FLAGS, *COLUMNS, "--input=t.csv")
    assert [(r["source"], r["correct"]["estimate"]) for r in graded] == [
        ("Which, of these?", 1),
        ("And these?", 0),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("My quiz,,,\n" + BARE, "may be a title"),
        ("Exported,2024,,\n" + BARE, "may be a title"),
        ("key,q,A,B\n" + BARE, "a header of its own"),
        ("a,b,c\n", "no row with the 4 cells"),
        ("1,5;2,5;3,5;A\n", "name the separator"),
        ('{"q": "a", "key": "b"}', "columns is for a table with no header"),
    ],
)
def test_columns_refuses_what_it_might_misread(cpsbs, text, cause):
    Path("t").write_text(text)
    write_lines("samples", [{"texts": ["Bern"]}])
    assert cause in refusal(cpsbs, *FLAGS, *COLUMNS, "--input=t")


def test_gzip_is_read_under_the_limits(cpsbs):
    def packed(name, text):
        Path(name).write_bytes(gzip.compress(text.encode()))

    packed("samples", '{"texts": ["Bern"]}\n')
    packed("t.jsonl.gz", '{"q": "Where?", "key": "Bern"}\n')
    packed("lines.jsonl.gz", '"Where?"\n')
    packed("gold.gz", "Bern\n")
    lines = *FLAGS[:2], "--references=gold.gz"
    for n, flags in enumerate([(*FLAGS, "--input=t.jsonl.gz"), (*lines, "--input=lines.jsonl.gz")]):
        (graded,) = succeed(cpsbs, *flags, output=f"out{n}")
        assert (graded["source"], graded["correct"]["estimate"]) == ("Where?", 1)
    packed("long.gz", "a" * 900_000)
    assert "the limit is 800,000" in refusal(cpsbs, *lines, "--input=long.gz")
    Path("half.gz").write_bytes(Path("long.gz").read_bytes()[:99])
    assert "no whole gzip file" in refusal(cpsbs, *lines, "--input=half.gz")
    Path("huge.gz").write_bytes(gzip.compress(b"\n" * 2**20) * 513)
    assert "512 MiB" in refusal(cpsbs, *lines, "--input=huge.gz")


def test_parquet_with_nanoseconds_needs_no_pandas(tmp_path):
    stamp = pyarrow.timestamp("ns")
    columns = {"q": ["a"], "at": pyarrow.array([1], stamp)}
    columns["log"] = pyarrow.array([[{"at": 1}]], pyarrow.list_(pyarrow.struct({"at": stamp})))
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = (
        "import json; from cpsbs_jax.data.tables import read_table;"
        "print(json.dumps(read_table('t.parquet')))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    at = "1970-01-01 00:00:00.000000001"
    assert json.loads(printed) == [{"q": "a", "at": at, "log": [{"at": at}]}]
