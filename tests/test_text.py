"""Files as people save them, and metrics."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from cpsbs_jax import diversity
from cpsbs_jax.data.example import Example
from cpsbs_jax.grading.metrics import text_metric
from cpsbs_jax.grading.pairwise import aggregate_scores, pairwise_scores
from cpsbs_jax.targets.stop import stop_automaton
from cpsbs_jax.text.lines import read_lines, read_parallel, read_segments
from tests.support import shared

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
segments = st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def save(data, name="file.txt"):
        (folder / name).write_bytes(data)
        return str(folder / name)

    return save


@seeded
@given(
    st.lists(segments, min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16")]),
    st.booleans(),
)
def test_any_lines_come_back_however_they_are_saved(saved, lines, end, encodings, last_end):
    text = end.join(lines) + end * (last_end or not lines[-1])
    assert read_lines(saved(text.encode(encodings[0])), encodings[1]) == lines


def test_trailing_blanks_count_only_inside_json(saved):
    assert read_segments(saved(b" a b \t\r\n  \n")) == [" a b", ""]
    assert read_segments(saved(b'"a " \n', "in.jsonl")) == ["a "]


def test_only_a_line_feed_ends_a_line(saved):
    lines = ["a\u2028b", "c\x85d", "e\rf", "", "g\x0c"]
    assert read_lines(saved("\n".join(lines).encode())) == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\ncafé\n".encode("latin-1"), r"file.txt, line 2.*--encoding"),
        ("café\n".encode("utf-16"), r"file.txt.*--encoding"),
        ("cafe\n".encode("utf-16-le"), r"file.txt.*--encoding"),
        (b"one\rtwo\r", "only CR line ends"),
        (b"ok\n" + b"x" * 800_001, "line 2, has 800,001 characters; the limit is 800,000"),
    ],
    ids=["latin-1", "utf-16", "no-mark", "cr", "long"],
)
def test_a_file_that_cannot_be_read_says_why(saved, data, message):
    with pytest.raises(ValueError, match=message):
        read_segments(saved(data))


def test_unequal_files_are_refused_with_both_names_and_counts(saved):
    with pytest.raises(ValueError, match=r"src has 3 lines, but .*ref has 2$"):
        read_parallel([saved(b"a\nb\nc\n", "src"), saved(b"a\nb\n", "ref")])


@pytest.mark.parametrize("order", [1, -1])
def test_blank_lines_at_the_end_are_named_as_the_cause_of_unequal_counts(saved, order):
    with pytest.raises(ValueError, match="ends in blank lines"):
        read_parallel([saved(b"a\nb\n", "src"), saved(b"a\nb\n\n \n", "ref")][::order])


def test_json_lines_hold_newlines(saved):
    data = b'"a\\nb"\n\n{"prompt": "c"}\n{"text": "d", "id": 4}\n'
    assert read_segments(saved(data, "in.jsonl")) == ["a\nb", "", "c", "d"]
    with pytest.raises(ValueError, match="line 1, must be a JSON string"):
        read_segments(saved(b"[1]", "in.jsonl"))


def test_ntrex_as_published_equals_a_copy_with_line_feeds(saved):
    published = shared("data/ntrex/ntrex.en")
    copy = saved(published.read_bytes().replace(b"\r\n", b"\n"))
    assert b"\r\n" in published.read_bytes()
    assert read_segments(str(published)) == read_segments(copy)


def test_a_short_exact_match_has_a_bleu_of_100():
    assert text_metric("bleu")(["Merci bien"], Example(1, references=["Merci bien"]))[
        0
    ] == pytest.approx(100)
    assert text_metric("bleu")(["Merci bien"], Example(1, references=["Non", "Merci bien"]))[
        0
    ] == pytest.approx(100)
    assert text_metric("bleu", "zh")(["你好世界"], Example(1, references=["你好世间"]))[0] > 0
    assert text_metric("bleu")(["你好世界"], Example(1, references=["你好世间"]))[0] == 0


@seeded
@given(st.lists(st.text("ab é.,&-1\n", max_size=30), min_size=1, max_size=4))
def test_pairwise_utilities_equal_sacrebleu(texts):
    for name, own in (("bleu", sacrebleu.sentence_bleu), ("chrf", sacrebleu.sentence_chrf)):
        expected = [[own(text, [other]).score for other in texts[::-1]] for text in texts]
        np.testing.assert_allclose(pairwise_scores(name, texts, texts[::-1]), expected, atol=1e-6)


@seeded
@given(st.lists(st.text("ab é.,&-1\n", max_size=30), min_size=1, max_size=4))
def test_aggregating_one_reference_changes_nothing(texts):
    for name, own in (("bleu", sacrebleu.sentence_bleu), ("chrf", sacrebleu.sentence_chrf)):
        found = aggregate_scores(name, texts, [texts[0], "b"], np.array([1.0, 0.0]), "13a")
        np.testing.assert_allclose(found, [own(t, texts[:1]).score for t in texts], atol=1e-6)


def test_aggregated_scores_come_from_the_mean_counts():
    shares = np.array([0.75, 0.25])
    # "aa" matches 1.75 of a mean 2.25 letters, and 0.75 of a mean 1.25 pairs of letters.
    precision, recall = (1.75 / 2 + 0.75 / 1) / 2, (1.75 / 2.25 + 0.75 / 1.25) / 2
    (chrf,) = aggregate_scores("chrf", ["aa"], ["aa", "abc"], shares, "13a")
    assert chrf == pytest.approx(500 * precision * recall / (4 * precision + recall))
    (bleu,) = aggregate_scores("bleu", ["a a"], ["a a", "a b c"], shares, "13a")
    assert bleu == pytest.approx(100 * np.exp(1 - 2.25 / 2) * np.sqrt(1.75 / 2 * 0.75))
    rare, never = aggregate_scores(
        "bleu", ["a b", "b a"], ["a c b", "a b c"], np.array([0.99, 0.01]), "13a"
    )
    assert rare >= never


def test_diversity():
    assert diversity(["a b c d", "a b c e"]) == pytest.approx(5 / 8 + 4 / 6 + 3 / 4 + 2 / 2)


@seeded
@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.integers(0, 5), max_size=8),
)
def test_the_stop_automaton_stops_where_the_text_first_holds_a_string(stops, tokens):
    pieces = [b"", b"a", b"b", b"ab", b"baa", b"c"]
    table, state = stop_automaton(stops, pieces), 0
    for count, token in enumerate(tokens, 1):
        state = table[state, token]
        text = b"".join(pieces[t] for t in tokens[:count]).decode()
        assert (state < 0) == any(stop in text for stop in stops)
        if state < 0:
            break
