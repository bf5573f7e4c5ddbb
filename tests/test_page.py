"""The page, its words, and how it behaves in a real browser."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest

import cpsbs_jax
from cpsbs_jax import Estimate
from cpsbs_jax.records import words
from cpsbs_jax.records.jsonl import to_line
from tests.saved import sample_record, succeed, write_lines, write_run
from tests.support import ROOT
from tests.test_compare import save, versus_run, wrong_on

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
    assert data["headline"].startswith('"large" scores better than "small" by 0.700')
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
    assert "unfinished" in data["headline"] and data["warnings"][0] == "Odd input."


def test_a_figure_is_rounded_once_and_a_column_of_zeros_stays(tmp_path):
    cpsbs_jax.report([cpsbs_jax.Score(1, [3], -123.456, -123.456)], tmp_path / "score.html")
    assert data_of(tmp_path / "score.html")["table"]["rows"][0]["figures"][0][0] == "-123.46"
    cpsbs_jax.report(graded([("q", list("abcdefgh"), "z")]), tmp_path / "none.html")
    (row,) = data_of(tmp_path / "none.html")["table"]["rows"]
    assert row["figures"][0][:2] == ["0", "0 to 0.316"]
    assert [words.percent(share) for share in (0.9981, 1 - 1e-7)] == ["99.8%", "100%"]


@pytest.fixture(scope="module")
def chromium():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    from benchmarks.page import browser

    with browser() as launched:
        yield launched


@pytest.fixture
def show(chromium, tmp_path):
    """Opens the page of some records, which must run no user's text and load nothing."""
    tab, faults = chromium.new_page(viewport=SIZES["desktop"]), []
    tab.set_default_timeout(5000)
    tab.on("pageerror", faults.append)
    tab.on("request", lambda asked: asked.url.startswith("file:") or faults.append(asked.url))

    def opened(records, **notes):
        if notes:
            records = cpsbs_jax.Results(records)
            records.notes = notes
        cpsbs_jax.report(records, tmp_path / "page.html")
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    yield opened
    is_inert = tab.title() != "run" and not tab.locator("main img, main b").count()
    tab.close()
    assert not faults and is_inert


@pytest.fixture(params=SIZES)
def page(request, show):
    tab = show(graded(ROWS))
    tab.set_viewport_size(SIZES[request.param])
    return tab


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
    assert page.get_by_text(ARABIC).evaluate("(node) => getComputedStyle(node).direction") == "rtl"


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
        colour = page.locator(selector).first.evaluate(f"(node) => getComputedStyle(node).{part}")
        shares = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
        linear = [s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    page.emulate_media(color_scheme=scheme)
    for selector in (".muted", ".good"):
        darker, lighter = sorted(
            [luminance("body", "backgroundColor"), luminance(selector, "color")]
        )
        assert lighter / darker >= 4.5


def estimates(count, metric="exact_match", **fields):
    return [
        Estimate(
            n, "pivotal", "ht", metric, True, n / count, 0.0, variance=0.0, source=f"q{n}", **fields
        )
        for n in range(1, count + 1)
    ]


def names(page):
    return [text.split()[0] for text in page.locator(".inputs td.first").all_inner_texts()]


def whole_text(page):
    return page.locator("main").inner_text()


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["/home/ann lee/secret/", "~/secret/", "C:\\ann\\secret\\"])
def test_no_folder_reaches_a_page_or_a_comparison(show, folder):
    paths = "model", "served_model", "against", "json_schema", "length_model", "a_new_setting"
    notes = {
        "settings": {name: f"{folder}its-{name}" for name in paths} | {"regex": "/a/b/c"},
        "table": {"shots": f"{folder}shots.csv"},
        "sampled": {"language_model": [f"{folder}lm/"]},
        "warnings": [f"cannot use {folder}clip.wav (line 1)"],
    }
    run = cpsbs_jax.Results(
        dataclasses.replace(record, source=f"{folder}clip {record.line}.wav")
        for record in estimates(2)
    )
    run.notes = notes
    other = cpsbs_jax.Results(dataclasses.replace(record, estimate=0.0) for record in run)
    other.notes = notes | {"settings": {"model": f"{folder}another"}}
    (gap,) = cpsbs_jax.compare(run, other)
    assert "secret" not in to_line(gap)
    older = dataclasses.replace(
        gap,
        names=[f"{folder}one", "secret/two.jsonl"],
        settings=[{"model": f"{folder}its-model"}, {}],
    )
    for records in ([older], [gap], run):
        page = show(records)
        assert "secret" not in page.content()
        assert "its-model" in whole_text(page) and "clip 2.wav" in whole_text(page)
    assert "/a/b/c" in whole_text(page) and "Cannot use clip.wav" in whole_text(page)


def test_a_recording_loses_its_folder_and_a_question_keeps_its_path(tmp_path):
    sources = "my clips/one.wav", "How do I play /tmp/one.wav"
    cpsbs_jax.report(graded([(source, ["a"], "a") for source in sources]), tmp_path / "page.html")
    rows = data_of(tmp_path / "page.html")["table"]["rows"]
    assert [row["texts"][0] for row in rows] == ["one.wav", sources[1]]


def test_a_hub_name_keeps_its_owner_and_a_relative_folder_does_not():
    def shown(revision):
        return words.what_was_run({"settings": {"model": "ann/t5", "revision": revision}})["model"]

    assert [shown("a" * 40), shown("a" * 64)] == ["ann/t5", "t5"]


@pytest.mark.slow
def test_sure_and_wrong_answers_can_be_sorted_to_the_top(show):
    page = show(graded([("q", list(texts), "z") for texts in ("aabc", "aaaa", "aaab", "zzzz")]))
    page.get_by_role("combobox").select_option(label="Likeliest answer is wrong")
    for _ in range(2):
        page.get_by_role("button", name="likeliest answer's probability").click()
    assert names(page) == ["2", "3", "1"]


@pytest.mark.slow
def test_after_back_the_table_agrees_with_its_controls(show, tmp_path):
    page = show(graded(ROWS))
    page.get_by_role("searchbox").fill("filler 1")
    page.get_by_role("combobox").select_option(label="Likeliest answer is right")
    before = names(page)
    (tmp_path / "other.html").write_text("<p>elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert page.get_by_role("searchbox").input_value() == "filler 1"
    assert names(page) == before and 0 < len(before) < 31


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "rule"),
    [({}, "a leading “a”"), ({"normalize": "none"}, "Every character counts")],
)
def test_the_grading_rule_is_the_one_that_the_run_used(show, cpsbs, given, rule):
    flags = (f"--{name}={value}" for name, value in given.items())
    succeed(cpsbs, "answers", *write_run([("The sea", "sea")]), *flags)
    text = whole_text(show("out"))
    assert rule in text and ("spacing" in text) == ("✓ right" in text) == (not given)


@pytest.mark.slow
def test_the_bars_are_called_estimates(show):
    page = show(graded(ROWS[:1]))
    page.locator("tr.input").click()
    assert page.get_by_text("The bars are estimates").is_visible()


@pytest.mark.slow
def test_a_warning_names_an_id_and_its_rows_are_marked(show):
    records = [dataclasses.replace(record, id=f"q-{record.line}0") for record in estimates(4)]
    records[1] = dataclasses.replace(records[1], warnings=["one_repeat"])
    records[2] = dataclasses.replace(records[2], unfinished=2, unfinished_mass=0.25)
    stored = "pivotal: one repeat gives no standard error and no interval; raise repeats (line 2)"
    page = show(records, warnings=["a source is odd (line 4)", stored])
    said = page.locator("p.warning").all_inner_texts()
    assert [text[text.rindex("(") :] for text in said] == [f"(id q-{n}0)." for n in (4, 3, 2)]
    page.get_by_role("combobox").select_option(label="With a warning or cut outputs")
    assert names(page) == ["q-20", "q-30", "q-40"]
    assert page.locator(".tag").all_inner_texts() == ["warning", "25% cut", "warning"]
    page = show(estimates(1, warnings=["one_repeat"]), table={"input_field": "q"})
    assert page.locator("p.warning").inner_text().endswith("(row 1).")


@pytest.mark.slow
def test_a_search_shows_where_it_matched_in_a_closed_row(show):
    middle = "word " * 50 + "a (needle) here " + "word " * 50
    page = show(graded([(middle, ["a", "a", f"gull {HOSTILE}"], "a"), *ROWS[3:5]]))
    page.get_by_role("searchbox").fill("(NEEDLE) gull")
    assert page.locator("mark:visible").all_inner_texts() == ["(needle)", "gull"]
    assert "In an answer: gull" in page.locator("tr.input").inner_text()


@pytest.mark.slow
def test_show_more_keeps_the_readers_place(show):
    page = show(estimates(250))
    page.get_by_role("button", name="Show more").focus()
    page.keyboard.press("Enter")
    focused = page.locator(":focus")
    assert focused.inner_text().startswith("101") and is_on_screen(focused)


@pytest.mark.slow
def test_sorting_while_scrolled_shows_the_first_row(show):
    page = show(estimates(100))
    page.locator("tr.input").nth(70).scroll_into_view_if_needed()
    page.get_by_role("button", name="input", exact=True).dispatch_event("click")
    assert is_on_screen(page.locator("tr.input").first)


@pytest.mark.slow
def test_the_first_screen_has_the_model_and_the_count_of_inputs(show):
    page = show(estimates(150), settings={"model": "owner/small"})
    facts = page.locator(".facts")
    assert facts.inner_text().split() == ["Model", "owner/small", "Inputs", "150"]
    assert is_on_screen(facts)


@pytest.mark.slow
def test_an_id_is_whole_and_no_width_scrolls_sideways(show):
    long_id = "5733be28-4776-f419-0066-1182aa07c3d1"
    records = graded([(PASSAGE, ["word " * 30], "gold " * 30)])
    page = show([dataclasses.replace(records[0], id=long_id, group="history", unseen_mass=0.5)])
    assert page.get_by_text(long_id).evaluate("(node) => node.getClientRects().length") == 1
    for width in (1280, 900, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_samples_are_also_a_plain_list_that_marks_cut_ones(show, tmp_path):
    record = sample_record(1, "q", {"the cat sat": 0.75, "the cat ran": 0.25})
    record["hypotheses"][1]["finished"] = False
    write_lines(tmp_path / "samples", [record])
    page = show(tmp_path / "samples")
    page.locator("tr.input").click()
    listed = [" ".join(text.split()) for text in page.get_by_role("listitem").all_inner_texts()]
    assert listed == ["0.750 the cat sat", "0.250 the cat ran cut"]


@pytest.mark.slow
def test_groups_have_their_sizes(show):
    records = [dataclasses.replace(r, group="xyy"[r.line - 1]) for r in estimates(3)]
    text = whole_text(show(records))
    assert "x (1 input)" in text and "y (2 inputs)" in text


@pytest.mark.slow
def test_a_blank_row_says_that_it_was_skipped(show):
    page = show([*graded(ROWS[3:4]), cpsbs_jax.Answers(2, "", [])])
    blank = page.locator(".inputs tbody tr").last
    blank.click()
    assert "Skipped" in blank.inner_text() and not page.locator("h3").count()
    assert "Inputs 1, and 1 skipped" in whole_text(page)


@pytest.mark.slow
def test_a_text_is_shortened_only_to_a_shorter_one_of_whole_characters(show):
    family = "👨‍👩‍👧"
    page = show(graded([(text, ["a"], "a") for text in ("😀" * 110, family * 110, family * 300)]))
    shown = page.locator("td[data-column=input]").all_inner_texts()
    assert shown == ["😀" * 110, family * 110, f"{family * 60} … {family * 140}"]


@pytest.mark.slow
def test_an_interval_with_one_end_is_shown_and_drawn_open(show):
    mean = Estimate(None, "pivotal", "ht", "entropy", False, 177.0, interval=[159.2, None])
    assert "at least 159.20" in show([mean]).locator("table").inner_text()
    gap = cpsbs_jax.Comparison("length", 3.0, [1.0, None], [None, None], 5.0, 2.0, 9, False)
    page = show([gap])
    assert "more than noise on these inputs" in page.locator(".headline").inner_text()
    track = page.locator(".track").first.bounding_box()
    one_sided, unbounded = (mark.bounding_box() for mark in page.locator(".interval").all())
    assert one_sided["x"] > track["x"] + track["width"] / 2
    assert one_sided["x"] + one_sided["width"] == pytest.approx(track["x"] + track["width"], abs=1)
    assert unbounded["width"] == pytest.approx(track["width"], abs=1)


@pytest.mark.slow
def test_the_page_says_what_is_cut_unsettled_or_unfinished(show):
    page = show(estimates(2, unfinished=4, unfinished_mass=1.0))
    assert "cut 100% of the outputs" in page.locator(".headline").inner_text()
    page = show(graded(ROWS), complete=False)
    assert "unfinished" in page.locator(".headline").inner_text()
    assert not page.locator("table.plain, figure").count() and len(names(page)) == len(ROWS)
    page = show([Estimate(None, "answers", "ht", "majority_correct", False, 0.1, unsettled=140)])
    assert "not settled on 140 inputs" in whole_text(page)


@pytest.mark.parametrize("edition", ["1-edition-2", "1-edition-3"])
def test_a_comparison_of_an_earlier_release_makes_a_page(tmp_path, edition):
    cpsbs_jax.report(ROOT / "tests/fixtures/formats" / edition / "comparison", tmp_path / "page")
    data = data_of(tmp_path / "page")
    assert "the same chance of a right answer" in data["headline"] and data["picture"]["lines"]


LONG_NAMES = [f"SmolLM2_135M_Instruct_checkpoint_00{n}0000_int8" for n in range(4)]


def compared(folder, *wrong, **options):
    files = [folder / name for name in LONG_NAMES[: len(wrong)]]
    for file, count in zip(files, wrong, strict=True):
        save(file, wrong_on(count))
    return cpsbs_jax.compare(*files, **options)


def fits_every_width(page):
    def fits(width):
        page.set_viewport_size({"width": width, "height": 800})
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    return all(map(fits, (375, 900, 1280)))


def sides(element):
    box = element.bounding_box()
    return box["x"], box["x"] + box["width"]


@pytest.mark.slow
def test_several_runs_are_ranked_and_drawn_against_the_margin(show, tmp_path):
    page = show(compared(tmp_path, 20, 80, 0, 24, margin=0.02))
    assert page.locator(".headline").inner_text().startswith(f'Fail: "{LONG_NAMES[1]}". ')
    assert page.locator(".verdict").all_inner_texts() == ["pass", "undecided", "fail"]
    margin = sides(page.locator(".beyond").first)[0]
    passed, undecided, failed = map(sides, page.locator("figure .interval").all())
    assert passed[1] < margin < failed[0] and undecided[0] < margin < undecided[1]
    ranked = page.locator("table.plain").first.locator("td.first").all_inner_texts()
    assert ranked == [f'"{LONG_NAMES[n]}"' for n in (2, 0, 3, 1)] and fits_every_width(page)


@pytest.mark.slow
def test_the_margin_is_on_the_other_side_where_lower_is_better(show):
    page = show(cpsbs_jax.compare(*(wrong_on(n, metric="wer") for n in (40, 0)), margin=0.02))
    margin, zero = sides(page.locator(".beyond").last)[1], sides(page.locator(".zero").last)[0]
    assert sides(page.locator(".interval").last)[1] < margin < zero
    assert '←\xa0"b" is worse' in whole_text(page)


@pytest.mark.slow
def test_a_row_of_versus_opens_to_the_outputs_that_moved(show):
    page = show(versus_run([0, 0.05, 0, 0.5, 0], margin=0.02))
    assert page.locator(".headline").inner_text().startswith('Undecided: "new"')
    assert "they tie on 3. The gap is clear on 1 input" in whole_text(page)
    assert names(page) == ["4", "2", "1", "3", "5"]
    page.get_by_role("combobox").select_option(label="With a clear gap")
    page.locator("tr.input").click()
    opened = " ".join(page.locator(".details").inner_text().split())
    assert 'lost the most probability Paris grade 1.00 "old" 1.000 "new" 0.500' in opened
    assert 'gained the most probability <b>Lyon</b> grade 0 cut "old" 0 "new" 0.500' in opened
    assert fits_every_width(page)
    assert (
        "unfinished" in show(list(versus_run([0.5])), complete=False).locator("main").inner_text()
    )
