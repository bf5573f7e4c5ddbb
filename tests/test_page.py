"""The page, its words, and how it behaves in a real browser."""

import json
import re
import shutil
from pathlib import Path

import pytest

import cpsbs_jax
from cpsbs_jax.records import summary, words
from tests.saved import succeed, write_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PASSAGE = "Once upon a time. " * 80 + "Who <b>sailed</b> west?"
HOSTILE = "</script><img src=x onerror=document.title='run'>"
ARABIC = "ما هي عاصمة فرنسا؟"
NINTH = [f"wrong {n}" for n in range(8) for _ in range(2)] + ["gull"]
ROWS = [(PASSAGE, NINTH, "gull"), (ARABIC, ["paris"] * 4, "Paris"), (HOSTILE, [HOSTILE], "x")]
ROWS += [(f"filler {n}", ["a", "a", "b"], "ab"[n % 2]) for n in range(60)]
SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 640}}


def graded(rows):
    table = [{"q": question, "gold": gold} for question, _, gold in rows]
    samples = [{"texts": texts} for _, texts, _ in rows]
    return cpsbs_jax.answers(
        sources=table, samples=samples, input_field="q", references_field="gold"
    )


def data_of(file):
    return json.loads(
        re.search(r'id="data">(.*?)</script>', Path(file).read_text("utf-8"), re.S)[1]
    )


def test_a_comparison_names_its_runs_and_says_whether_the_gap_is_noise(cpsbs):
    for name, wrong in (("small", 30), ("large", 2)):
        rows = [({"no" if n < wrong else "yes": 1.0}, "yes") for n in range(40)]
        succeed(cpsbs, "answers", *write_run(rows), output=f"{name}.jsonl")
    _, out, _ = cpsbs("compare", "--a=small.jsonl", "--b=large.jsonl", "--output=gap")
    assert cpsbs("report", "--input=gap", "--output=gap.html")[0] == 0
    data = data_of("gap.html")
    assert data["headline"].startswith("large scores better than small by 0.700")
    assert "more than noise, and should hold" in data["headline"]
    assert data["headline"] == " ".join(out.split()) == cpsbs_jax.read_records("gap").summary
    assert [row["label"] for row in data["table"]["rows"]] == [str(n) for n in range(3, 31)]
    _, interval, gap = data["table"]["rows"][0]["figures"][-1]
    assert [gap, *map(float, interval.split(" to "))] == [-1, -1, -1]
    assert {words.HERE, words.ELSEWHERE} <= data["terms"].keys()
    same = cpsbs_jax.compare(graded(ROWS), graded([*ROWS[:-1], ("filler 59", ["b", "a"], "b")]))
    assert same.summary.startswith("Neither run") and "within the noise" in same.summary


def test_a_page_says_what_was_run_and_keeps_a_runs_warnings(cpsbs, tiny_folder):
    flags = f"--model={tiny_folder}", "--input=src", "--references=ref", "--max_new_tokens=3"
    succeed(cpsbs, "mbr", *flags, "--k=3", "--top_p=0.9", "--utility=bleu")
    notes = json.loads(Path("out.run.json").read_text())
    Path("out.run.json").write_text(
        json.dumps(notes | {"complete": False, "warnings": ["odd input"]})
    )
    cpsbs("report", "--input=out", "--output=command.html")
    cpsbs_jax.report(cpsbs_jax.read_records("out"), "call.html")
    data = data_of("command.html")
    assert data == data_of("call.html") and data["table"]["texts"] == [
        "input",
        "reference",
        "chosen output",
    ]
    wanted = {"data set": "src", "truncation (top-p)": "0.9", "utility": "bleu"}
    assert wanted.items() <= dict(data["settings"]).items()
    assert "did not finish" in data["warnings"][0] and data["warnings"][1] == "Odd input."


def test_a_figure_is_rounded_once_and_a_column_of_zeros_stays(tmp_path):
    cpsbs_jax.report([cpsbs_jax.Score(1, [3], -123.456, -123.456)], tmp_path / "score.html")
    assert data_of(tmp_path / "score.html")["table"]["rows"][0]["figures"][0][0] == "-123.46"
    cpsbs_jax.report(graded([("q", list("abcdefgh"), "z")]), tmp_path / "none.html")
    (row,) = data_of(tmp_path / "none.html")["table"]["rows"]
    assert row["figures"][0][:2] == ["0", "0 to 0.316"]
    assert [summary._percent(share) for share in (0.9981, 1 - 1e-7)] == ["99.8%", "100%"]


@pytest.fixture(scope="module")
def chromium():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    from benchmarks.page import browser

    with browser() as own:
        yield own


@pytest.fixture(params=SIZES)
def page(request, chromium, tmp_path):
    cpsbs_jax.report(graded(ROWS), tmp_path / "page.html")
    own, faults = chromium.new_page(viewport=SIZES[request.param]), []
    own.on("pageerror", faults.append)
    own.on("request", lambda asked: asked.url.startswith("file:") or faults.append(asked.url))
    own.goto((tmp_path / "page.html").as_uri())
    yield own
    assert not faults and own.title() == "page" and not own.locator("main img, main b").count()
    own.close()


def is_on_screen(element):
    box, size = element.bounding_box(), element.page.viewport_size
    return (
        box["x"] >= 0
        and box["x"] + box["width"] <= size["width"]
        and -1 <= box["y"] < size["height"]
    )


@pytest.mark.slow
def test_the_layout_keeps_a_question_and_its_figures_together(page):
    assert is_on_screen(page.locator(".headline")) and is_on_screen(page.locator("figure"))
    row = page.locator("tr.input").nth(40)
    row.evaluate("(row) => row.scrollIntoView({block: 'center'})")
    assert all(map(is_on_screen, [*row.locator("td").all(), page.locator(".inputs thead")]))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.get_by_text(ARABIC).evaluate("(own) => getComputedStyle(own).direction") == "rtl"


@pytest.mark.slow
def test_a_row_opens_whole_and_stays_open(page):
    row = page.locator("tr.input").first
    row.focus()
    before = page.evaluate("scrollY")
    page.keyboard.press("Space")
    assert page.evaluate("scrollY") == before and PASSAGE in page.locator(".details").inner_text()
    assert page.get_by_text("✓ right, 0.0588").is_visible()
    page.get_by_role("button", name="chance of a right answer").click()
    assert (
        page.locator("tr.input").first.inner_text().count(HOSTILE)
        and page.locator(".details").count()
    )


@pytest.mark.slow
def test_search_and_the_filter_say_how_many_rows_match(page):
    for asked, count in (("west sailed", 1), ("GULL", 1), ("nowhere", 0), ("", 63)):
        page.get_by_role("searchbox").fill(asked)
        assert page.get_by_role("status").inner_text() == f"{count} of 63 rows match"
    page.get_by_role("combobox").select_option(label="Likeliest answer is right")
    assert page.locator("tr.input").count() == 31


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_faint_text_has_enough_contrast(page, scheme):
    def luminance(selector, part):
        colour = page.locator(selector).first.evaluate(f"(own) => getComputedStyle(own).{part}")
        shares = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
        linear = [s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    page.emulate_media(color_scheme=scheme)
    for selector in (".muted", ".good"):
        darker, lighter = sorted(
            [luminance("body", "backgroundColor"), luminance(selector, "color")]
        )
        assert lighter / darker >= 4.5
