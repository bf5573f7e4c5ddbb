"""What counts as a right answer, on samples whose probabilities are known."""

import itertools
import random
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import sacrebleu

from cpsbs_jax.grading.normal_forms import plain
from tests.saved import means, notes, refusal, succeed, write_lines, write_run


@pytest.fixture
def chances(cpsbs):
    """The chance of a right answer, for each row of (outputs, gold answer)."""

    def run(rows, *flags):
        found = succeed(cpsbs, "answers", *write_run(rows), *flags)
        return pytest.approx([record["correct"]["estimate"] for record in found], abs=1e-6)

    return run


DIFFERENT = [
    *[("3/4", "-3/4"), ("x=2", "x=-2"), ("25", "2^5"), ("23", "2-3"), ("1.2", "(1,2)")],
    *[("5", "–5"), ("2", "√2"), ("€5", "£5"), ("5kg", ".5kg"), (r"\frac{1}{12}", r"\frac{11}{2}")],
    *[("C", "C++"), ("5", "5!"), ("50", "50%"), ("[1,2)", "(1,2)"), ("vitamin A", "vitamin")],
]
ALIKE = [
    *[("长江", "长江。"), ("Nile", "“Nile”"), (0.00001, "0.00001"), ("1200", "$1,200.")],
    *[("Eiffel Tower", "The  eiffel tower!"), ("51", "51.0"), ("-4", "−4"), ("Paris", "**Paris**")],
]


def test_different_answers_are_not_merged(chances):
    assert chances([(output, gold) for gold, output in DIFFERENT]) == [0] * len(DIFFERENT)


def test_marks_that_no_reader_counts_are_dropped(chances):
    assert chances([(output, gold) for gold, output in ALIKE]) == [1] * len(ALIKE)


def _quantity(rng):
    """A text, and what it means."""
    sign, (a, b) = (
        rng.choice(["", "+", "-", "−", "–"]),
        rng.choices([1, 2, 5, 11, 12, 25, 125], k=2),
    )
    text, value = rng.choice(
        [
            *[(f"{a}", a), (f"{a}{b}", int(f"{a}{b}")), (f"{a}.0", a), (f"{a}0", 10 * a)],
            *[(f"{a}.{b}", Fraction(f"{a}.{b}")), (f".{b}", Fraction(f"0.{b}"))],
            *[(f"{a}/{b}", Fraction(a, b)), (rf"\frac{{{a}}}{{{b}}}", Fraction(a, b))],
            *[(f"{a},{b:03}", 1000 * a + b), (f"{a}.{b:03}", a + Fraction(b, 1000))],
            *[
                (f"{a}{mark}{b}", (a, mark, b))
                for mark in ("^", "-", "+", "*", ":", " ", "e", ", ")
            ],
            *[(f"√{a}", ("root", a)), (f"{a}!", ("factorial", a)), (f"{a}²", (a, "^", 2))],
        ]
    )
    before, after = rng.choice([("", ""), ("€", ""), ("£", ""), ("", "kg"), ("", "%"), ("", "°")])
    frame = rng.choice(["{}", "{}.", '"{}"', "**{}**", " {}\n"])
    return frame.format(sign + before + text + after), (sign in "+", before, after, value)


def test_no_two_quantities_share_an_answer():
    rng = random.Random(0)
    meanings = dict(_quantity(rng) for _ in range(20_000))
    merged = {}
    for text, meaning in meanings.items():
        assert merged.setdefault(plain(text), meaning) == meaning, text
    assert len(merged) < 0.8 * len(meanings)  # it does merge the ways to write one quantity


def test_an_answer_that_is_only_an_article_is_kept(cpsbs):
    (found,) = succeed(cpsbs, "answers", *write_run([({"A": 0.6, "": 0.4}, "A")]))
    assert (found["correct"]["estimate"], found["majority"]) == (pytest.approx(0.6), "a")


def test_contains_needs_a_whole_number_and_no_spaces(chances):
    rows = [("答案是5", "5"), ("answer:5", "5"), ("15個", "5個"), ("51, -5, 5/8 or 5.5", "5")]
    assert chances(rows, "--metric=contains") == [1, 1, 0, 0]


def test_f1_takes_the_gold_answer_that_suits_best(cpsbs):
    flags = write_run([("big red dog", ["red cat", "fish"])])
    assert succeed(cpsbs, "estimate", *flags, "--metric=f1")[0]["estimate"] == pytest.approx(0.4)


def test_a_worked_gold_answer_is_extracted_too(chances):
    assert chances([("#### 42", "6*7=42\n#### 42")], r"--extract=#### (\S+)") == [1]


def test_extract_takes_the_first_group_that_took_part_in_the_last_match(chances):
    rows = [("The total is 9", "9"), ("#### 3, so #### 12", "12"), ("9", "9")]
    assert chances(rows, r"--extract=#### (\d+)|total is (\d+)") == [1, 1, 0]


def test_no_extract_hangs(cpsbs, chances):
    rows = [("a" * 59, "1")]
    assert chances(rows, r"--extract=((?:\w+\s*)+)\.") == [0]
    flags = *write_run([("a" * 59 + "!.", "1")]), r"--extract=(a|aa)+\."
    assert "extract took more" in refusal(cpsbs, "answers", *flags)


def test_only_what_follows_a_thought_is_graded(chances):
    outputs = "<think>Oslo? No.</think> Bergen", "Oslo? No.</think> Bergen", "<think>Oslo, or"
    rows = [(output, "Oslo") for output in (*outputs, "<think>Bergen?</think> Oslo")]
    assert chances(rows, "--metric=contains") == [0, 0, 0, 1]


def test_saying_nothing_is_right_where_there_is_no_gold_answer(chances):
    assert chances([({"": 0.7, "tin": 0.3}, []), ("tin", ["tin"])]) == [0.7, 1]


def test_the_word_error_rate_is_also_pooled(cpsbs):
    nine = "one two three four five six seven eight nine"
    succeed(cpsbs, "estimate", *write_run([("no", "yes"), (nine, nine)]), "--metric=wer")
    assert [means()[name]["estimate"] for name in ("wer", "pooled_wer")] == pytest.approx(
        [0.5, 0.1]
    )


@pytest.mark.parametrize("metric", ["bleu", "wer", "f1"])
def test_a_script_without_spaces_gets_partial_credit(cpsbs, metric):
    rows = [("我今天去学校上课了", "我今天去学校上班了"), ("ฉันไปโรงเรียนวันนี้", "ฉันไปโรงงานวันนี้")]
    found = succeed(cpsbs, "estimate", *write_run(rows), f"--metric={metric}")
    top = 100 if metric == "bleu" else 1
    assert all(0.05 * top < record["estimate"] < 0.95 * top for record in found)
    assert metric != "bleu" or "tok:13a" not in str(notes())


def test_blank_references_are_left_out_and_accents_are_composed(cpsbs):
    rows = [("un caf\u00e9 noir", "un cafe\u0301 noir"), ("un th\u00e9", "")]
    succeed(cpsbs, "estimate", *write_run(rows), "--metric=chrf")
    assert means()["chrf"]["estimate"] == pytest.approx(100)


def test_a_metric_needs_no_references(cpsbs):
    Path("mine.py").write_text("def flagged(text, references):\n    return 'x' in text\n")
    samples = write_run([({"x": 0.25, "y": 0.75}, "")])[0]
    (found,) = succeed(cpsbs, "answers", samples, "--metric=mine:flagged")
    assert found["correct"]["estimate"] == pytest.approx(0.25)


@pytest.mark.parametrize("command", ["answers", "estimate"])
def test_a_metrics_source_is_the_input_without_the_system_message(cpsbs, tiny_folder, command):
    Path("mine.py").write_text("def f(text, references, source):\n    return source == 'a b'\n")
    Path("one").write_text("a b\n")
    flags = "--input=one", "--references=one", "--system=c", "--budget=8", "--max_new_tokens=3"
    (found,) = succeed(cpsbs, command, f"--model={tiny_folder}", *flags, "--metric=mine:f")
    assert found.get("correct", found)["estimate"] == pytest.approx(1, abs=1e-4)


def test_mathematics_is_compared_by_value(cpsbs):
    outputs = {r"So it is \boxed{\frac{3}{4}}.": 0.3, "The answer is 0.75": 0.3, "-3/4": 0.4}
    (found,) = succeed(cpsbs, "answers", *write_run([(outputs, "3/4")]), "--normalize=math")
    assert [a["probability"] for a in found["answers"]] == pytest.approx([0.6, 0.4])
    assert found["correct"]["estimate"] == pytest.approx(0.6)


def test_mathematics_without_its_extra_names_the_command(cpsbs, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpmath", None)
    flags = write_run([("1", "1")])
    assert "pip install '.[math]'" in refusal(cpsbs, "answers", *flags, "--normalize=math")


def test_a_users_equivalence_groups_answers(cpsbs):
    Path("mine.py").write_text("def same(a, b):\n    return a[0] == b[0]\n")
    flags = write_run([({"dog": 0.4, "cat": 0.35, "cow": 0.25}, "calf")])
    (found,) = succeed(cpsbs, "answers", *flags, "--same_answer=mine:same")
    assert (found["majority"], found["correct"]["estimate"]) == ("cat", pytest.approx(0.6))
    assert found["entropy"] == pytest.approx(-0.6 * np.log(0.6) - 0.4 * np.log(0.4))


def test_the_majority_of_k_is_that_of_every_possible_vote(cpsbs):
    outputs, exact = {"x": 0.45, "y": 0.35, "z": 0.2}, 0.0
    for votes in itertools.product(outputs, repeat=5):
        leaders = [a for a in outputs if votes.count(a) == max(map(votes.count, outputs))]
        exact += np.prod([outputs[vote] for vote in votes]) * ("y" in leaders) / len(leaders)
    flags = write_run([(outputs, "y"), (outputs, "x")])
    found = succeed(cpsbs, "answers", *flags, "--majority_at=1,5")[0]["majority_at"]
    assert [found[k]["estimate"] for k in "15"] == pytest.approx([0.35, exact], abs=1e-5)
    assert means()["majority_correct"]["estimate"] == 0.5 and "maj@5" in means()


RUNS_TESTS = """
def passes(text, references, row):
    scope = {}
    try:
        exec(text + "\\n" + row["tests"], scope)
    except Exception:
        return 0
    return 1
"""


def test_workers_run_a_rows_tests_on_plain_samples_and_end_a_call_that_hangs(cpsbs):
    Path("mine.py").write_text(RUNS_TESTS)
    tests = [{"id": n, "tests": f"assert x == {n}", "level": f"L{n}"} for n in (1, 2)]
    write_lines("table.jsonl", tests)
    texts = ["x = 1", "x = 1", "x = 2", "while True: pass"]
    write_lines("plain", [{"id": 2, "texts": texts[:3] + texts[:1]}, {"id": 1, "texts": texts}])
    flags = "--input=table.jsonl", "--id_field=id", "--group_field=level", "--pass_at=2"
    running = "--metric=mine:passes", "--workers=2", "--metric_timeout=1"
    found = succeed(cpsbs, "answers", "--samples=plain", *flags, *running)
    assert [r["correct"]["estimate"] for r in found] == pytest.approx([0.5, 0.25])
    assert [r["pass_at"]["2"]["estimate"] for r in found] == pytest.approx([5 / 6, 0.5])
    assert [r.get("timed_out") for r in found] == [1, None]
    grouped = [m for m in notes()["corpus_means"] if m["metric"] == "correct" and "group" in m]
    assert {m["group"]: m["estimate"] for m in grouped} == pytest.approx({"L1": 0.5, "L2": 0.25})


def test_mbr_gives_sacrebleus_corpus_scores_and_compares_them(cpsbs):
    golds = ["the cat sat on the mat today", "a dog ran over the old bridge"]
    sides = {"a": [golds[0], "a dog ran over a bridge"], "b": ["the cat sat on a mat", "a dog"]}
    for name, texts in sides.items():
        succeed(cpsbs, "mbr", *write_run(list(zip(texts, golds, strict=True))), output=name)
    bleu = [sacrebleu.corpus_bleu(texts, [golds]).score for texts in sides.values()]
    assert means("a")["bleu"]["estimate"] == pytest.approx(bleu[0])
    chrf = sacrebleu.corpus_chrf(sides["a"], [golds]).score
    assert means("a")["chrf"]["estimate"] == pytest.approx(chrf)
    assert "tok:13a" in means("a")["bleu"]["signature"]
    found = succeed(cpsbs, "compare", "--a=a", "--b=b")[0]
    assert found["difference"] == pytest.approx(bleu[0] - bleu[1])
