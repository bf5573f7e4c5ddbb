"""What `--normalize=math` takes for the same answer, and what it does not."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest

from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.answers import AnswerReader
from cpsbs_jax.grading.options import GradingOptions
from tests.saved import succeed, write_lines, write_run
from tests.support import shared

WORKED = "Take the answer from step 1 and double it: 4*2=<<4*2=8>>8\n#### 8"
# Pairs of a gold answer and an output, by kind.
WRONG = {
    "small": [
        (r"3\times10^{-20}", r"\boxed{8\times10^{-20}}"),
        (r"\frac{1}{2^{60}}", r"\frac{1}{2^{99}}"),
        *[("0", "1e-30"), (r"\sqrt{2}\times10^{-20}", r"\sqrt{3}\times10^{-20}")],
    ],
    "no_arithmetic": [("4:30", "2:15"), ("on", "no"), ("2020-11-12", "2020-12-11")],
    "part": [
        *[("5", "It is 5 and a half."), ("2", "It is 2 thirds."), ("3-5", "10-12")],
        *[("16 and 81", "81"), ("6", "6√5"), ("3", "The area is 3π."), ("5", "6√5")],
        *[("81", "They are 16 and 81."), ("2", r"\boxed{1} or \boxed{2}"), ("5", "It is 5x.")],
        *[("5", "The answer is not 5."), ("5", "It is negative 5."), ("5", r"\boxed{5!}")],
        *[("2", r"\boxed{2 \unknown 3}"), ("5", "x < 5"), (r"2\pi", r"2\pi h"), ("52", "52_8")],
        *[("9", "It is the square root of 9."), ("5", r"\boxed{5\text{ or more}}")],
    ],
    "unit": [
        *[("5 km", "5 m"), ("2", "2 million"), (r"\$5", "It costs 5 cents."), ("€5", "£5")],
        *[("5 apples", "5 pears"), (r"5\text{ cm}^2", "5 cm"), ("4:30 am", "4:30 p.m.")],
    ],
    "structure": [
        *[("(1,2)", "(2,1)"), ("[1,2)", "(1,2)"), ("x=5", "y=5"), ("x<3", "x>3"), ("|x|", "x")],
        *[("x+y<1", "x+y>1"), ("1, 2", "1, 2, 3"), ("(1,200)", "1200"), ("x^2", "x^3")],
    ],
}
RIGHT = {
    "last_box": [("12", r"\boxed{10}. Wait: \boxed{12}"), ("12", r"\boxed{10} \boxed{12}")],
    "number": [
        *[("5.5", "It is 5 and a half."), ("2/3", "2 thirds"), ("5", r"\boxed{**5**}")],
        *[(r"\$18", r"\boxed{18}"), ("4e5", r"\boxed{4\times10^{5}}"), ("5", "5 km")],
        *[("2000000", "It is $2 million."), ("1/3", "0.333333"), ("1/3", r"0.\overline{3}")],
        *[("1.5", r"1\frac12"), ("1.5", "1½"), ("25", r"\boxed{25\%}"), ("0.25", "25%")],
        *[("90", r"90^\circ"), ("5 km", r"\boxed{5\text{ kilometres}}"), ("3:4", "3/4")],
        *[("4:30", "It ends at 4:30 p.m."), ("5 m", r"5\,\mathrm{m}"), ("1000", "10³")],
    ],
    "prose": [
        *[(WORKED, r"\boxed{8}"), ("8", WORKED), ("18", "She makes 9 * 2 = $18 a day.")],
        *[("18", "The answer is **18** eggs in 2 days."), ("18", "#### Step 1\nSo 18 are left.")],
        *[("1200", "He pays $5 and then $1,200."), ("1/2", r"So it is $\frac{1}{2}$, I think.")],
        *[("Paris", "The answer is Paris."), ("Evelyn", r"\boxed{\text{Evelyn}}")],
        *[("5", "Therefore, x = 5."), ("5", "答案是5。"), ("7", "#### 7\n\nQuestion: 3 hens")],
        *[("2xy+1", "We get 1 + 2xy."), ("3", "Final answer:\n\\[\n3\n\\]"), ("-4", "It is −4")],
        *[("18", "Janet's total (in dollars) is 18"), ("B", "The answer is (B). It has 3 sides.")],
    ],
    "expression": [
        *[("(x+1)^2", "x^2+2x+1"), (r"\frac{\sqrt2}{2}", "1/sqrt(2)"), ("6√5", r"\sqrt{180}")],
        *[(r"3\pi", "The area is 3π."), (r"\pi", "3.1415927"), ("2i", r"\sqrt{-4}")],
        *[("1", r"\sin^2 x+\cos^2 x"), ("3", r"\log_2 8"), ("0", r"\sin\pi"), ("120", "5!")],
        *[("10", r"\binom{5}{2}"), ("-2", r"\sqrt[3]{-8}"), ("1/2", r"\sin 30^\circ")],
        *[("y=2x+1", "2x-y+1=0"), ("x+y<1", "2>2x+2y"), ("10^{10^{10}}", "10^{10^{10}}")],
    ],
    "collection": [
        *[(r"\{1,2\}", "2, 1"), ("16 and 81", "81, 16"), ("1, 2", r"$\boxed{2}$ and $\boxed{1}$")],
        *[(r"1\pm\sqrt{2}", "1-√2, 1+√2"), (r"\left(3,\frac{\pi}{2}\right)", "(3, π/2)")],
        *[("[1,2)", r"1\le x<2"), (r"(-\infty,0)\cup(1,\infty)", "(1,∞) ∪ (-∞,0)")],
        (
            r"\begin{pmatrix}1&2\\3&4\end{pmatrix}",
            r"\begin{bmatrix} 1 & 2 \\ 3 & 8/2 \end{bmatrix}",
        ),
        *[("1, 2", "x = 1 or x = 2"), (r"x\in[1,2]", "[1, 2]")],
    ],
}


def graded(cpsbs, pairs):
    flags = write_run([(output, gold) for gold, output in pairs])
    return succeed(cpsbs, "answers", *flags, "--normalize=math")


def taken_as_right(cpsbs, pairs):
    records = zip(pairs, graded(cpsbs, pairs), strict=True)
    return [pair for pair, record in records if record["correct"]["estimate"] > 0.5]


@pytest.mark.parametrize("kind", WRONG)
def test_another_value_is_wrong(cpsbs, kind):
    assert taken_as_right(cpsbs, WRONG[kind]) == []


@pytest.mark.parametrize("kind", RIGHT)
def test_the_same_value_is_right(cpsbs, kind):
    assert taken_as_right(cpsbs, RIGHT[kind]) == RIGHT[kind]


def test_a_last_box_that_never_closes_is_no_answer(cpsbs):
    (record,) = graded(cpsbs, [("3", r"First \boxed{3}. Recheck. Final: \boxed{4")])
    assert (record["correct"]["estimate"], record["no_answer_mass"]) == (0, pytest.approx(1))


def test_answers_have_readable_names_and_two_units_never_share_one(cpsbs):
    outputs = {"5": 0.3, "5 km": 0.2, r"5\text{ m}": 0.25, r"\boxed{\dfrac{6}{8}}": 0.15}
    (record,) = graded(cpsbs, [("5 km", outputs | {r"So $6\sqrt{5}$.": 0.1})])
    assert [entry["answer"] for entry in record["answers"]] == ["5", "5 km", "3/4", "6√{5}"]


def test_a_boxed_letter_names_its_option(cpsbs):
    write_lines("table.jsonl", [{"q": "?", "options": ["7", "9", "11"], "gold": "B"}])
    texts = [r"\boxed{\text{B}}", r"\boxed{\textbf{(B)}\ 9}", r"\boxed{9}", r"\boxed{\text{C}}"]
    write_lines("plain", [{"texts": texts}])
    table = "--input=table.jsonl", "--input_field=q", "--references_field=gold"
    flags = "--samples=plain", "--choices_field=options", "--letters", "--normalize=math"
    (record,) = succeed(cpsbs, "answers", *table, *flags)
    assert record["correct"]["estimate"] == pytest.approx(0.75)


def test_a_callers_alarm_stands(cpsbs):
    signal.alarm(1000)
    try:
        graded(cpsbs, [("1/2", r"\boxed{0.5}")])
    finally:
        seconds_left = signal.alarm(0)
    assert seconds_left > 0


def is_right(gold, output, normalize="math"):
    reader = AnswerReader(GradingOptions(normalize=normalize))
    return reader.scores("exact_match", [output], Example(1, references=[gold])) == [1]


def test_no_value_is_too_large_to_grade_in_any_thread():
    huge = ["10^{10^{10}}", "9^9^9^9", "1e999999999", "(10^9)!", r"\binom{10^{99}}{10^{50}}", "1/0"]
    huge += [r"\exp(\exp(\exp(99)))", "(" * 400 + "1" + ")" * 399, "9" * 5000, r"\sqrt{2}^{9^{99}}"]
    with ThreadPoolExecutor(2) as threads:
        assert not any(threads.map(lambda output: is_right("1", rf"\boxed{{{output}}}"), huge))


@pytest.mark.parametrize("normalize", ["plain", "squad", "math"])
def test_a_long_run_of_one_mark_is_graded(normalize):
    """In quadratic time, each of these would take many minutes."""
    for mark in ("$", " 'a", r"\boxed{", r"\(", "#### ", " "):
        assert not is_right("1", "x" + mark * (300_000 // len(mark)) + "x", normalize)


def test_every_gold_of_gsm8k_is_what_follows_its_hashes():
    lines = shared("data/gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()
    golds = [json.loads(line)["answer"] for line in lines]
    read = AnswerReader(GradingOptions(normalize="math")).golds(Example(1, references=golds))
    assert len(golds) == 1319
    assert read == [gold.rpartition("####")[2].strip().replace(",", "") for gold in golds]


def exact_forms(number):
    sign, (top, bottom) = "-" * (number < 0), abs(number).as_integer_ratio()
    forms = [f"{top}/{bottom}", rf"\frac{{{3 * top}}}{{{3 * bottom}}}"]
    forms += [rf"\dfrac{{{top}}}{{{bottom}}}", rf"{top}\times{bottom}^{{-1}}"]
    if bottom == 1:
        grouped = f"{top:,}"
        forms += [f"{top}", f"{top}.00", f"{top}0e-1", grouped, rf"\${grouped}", f"{top} dollars"]
        forms += [grouped.replace(",", mark) for mark in ("{,}", r",\!", r"\,")]
    else:
        forms += [rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}"]
    return [sign + form for form in forms]


def decimal_forms(number):
    """To eight digits, of which the last is never 0, so that it cannot be a whole number."""
    digits, exponent = f"{Decimal(number.numerator) / number.denominator:.7e}".split("e")
    digits += "1"
    forms = [f"{digits}e{exponent}", rf"{digits} \times 10^{{{int(exponent)}}}"]
    return [*forms, f"{Decimal(forms[0]):f}"] if int(exponent) < 8 else forms


def test_a_number_equals_itself_in_every_form_and_never_another():
    rng = random.Random(0)
    frames = ["{}", r"\boxed{{{}}}", "The answer is {}.", "So we get ${}$.", "1 + 1 = 2\n#### {}"]

    def written(forms):
        return rng.choice(frames).format(rng.choice(forms))

    for _ in range(300):
        top = rng.choice([-1, 1]) * rng.randrange(1, 10 ** rng.choice([1, 4, 9, 30]))
        number = Fraction(top, rng.choice([1, 1, 3, 8, 2**60, 10**25]))
        exact, decimal = exact_forms(number), decimal_forms(number)
        neighbour = number + Fraction(1, number.denominator * rng.choice([1, 10**12]))
        far = number * rng.choice([-1, 10, 1 + Fraction(12, 10**7)])
        near = number * (1 + Fraction(8, 10**7))
        for one, other, expected in [
            (exact, exact, True),
            (exact + decimal, decimal, True),
            (exact, decimal_forms(near), True),
            (exact, exact_forms(neighbour), False),
            (exact + decimal, decimal_forms(far), False),
        ]:
            pair = rng.sample([written(one), written(other)], 2)
            assert is_right(*pair) == expected, pair
