"""Thoughts: what is graded, where a stop string counts, and chats that the model goes on from."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpsbs_jax
from cpsbs_jax.records.corpus import scores_of
from tests.enumerable import Enumerable
from tests.saved import refusal, succeed, write_run
from tests.vocabularies import write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MARKS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize(("opening", "closing"), MARKS[1:])
def test_only_the_answer_is_graded(cpsbs, opening, closing):
    outputs = f"{opening}Oslo? No.{closing}Bergen", f"Oslo? No.{closing}Bergen", f"{opening}Bergen"
    graded = succeed(cpsbs, "answers", *write_run([(output, "Bergen") for output in outputs]))
    assert [record["correct"]["estimate"] for record in graded] == [1, 1, 0]
    assert [record["no_answer_mass"] for record in graded] == [0, 0, 1]


def test_thought_end_names_another_mark(cpsbs):
    rows = [(output, "Bergen") for output in ("Oslo? @@ No. @@ Bergen", "Bergen @@ Oslo", "Bergen")]
    graded = succeed(cpsbs, "answers", *write_run(rows), "--thought_end=@@")
    assert [record["correct"]["estimate"] for record in graded] == [1, 0, 0]


def test_thought_end_reaches_samples_with_no_table_and_mbr_and_is_a_setting(cpsbs):
    flags = write_run([("Oslo? @@ Bergen", "Bergen")])
    (alone,) = succeed(cpsbs, "answers", flags[0], "--thought_end=@@", output="alone")
    assert alone["answers"][0]["answer"] == "bergen"
    assert "thought_end" in refusal(cpsbs, "answers", flags[0], "--thought_end=?", "--output=alone")
    succeed(cpsbs, "mbr", *flags, "--thought_end=@@")
    assert cpsbs_jax.mbr("samples", thought_end="@@")[0].thought_end == "@@"
    assert scores_of(list(cpsbs_jax.read_records("out")))["chrf"].score == pytest.approx(100)


def scripted(words, controls=()):
    """A model that is sure to write these tokens."""
    pieces = list(dict.fromkeys(words))
    toy = Enumerable([piece.encode() for piece in pieces], len(words))
    toy.tokenizer.add_special_tokens(list(controls))
    toy.params[:], row = -np.inf, 0
    toy.params[..., 0] = -100
    for token in (pieces.index(word) + 1 for word in words):
        toy.params[:, row, token] = 0
        row = row * (len(pieces) + 1) + token + 1
    return toy.model


@pytest.mark.parametrize(
    ("words", "controls", "options"),
    [
        (["[THINK]", ";", "[/THINK]", "c", ";"], ["[THINK]", "[/THINK]"], {}),
        (["<thi", "nk>;</thi", "nk>\n\nc", ";"], [], {"stop": [";", "\n"]}),
        (["<|channel|>", ";<|channel|>final", "<|message|>", "c", ";"], ["<|message|>"], {}),
        (["x", ";", "<eot>", "c", ";"], ["<eot>"], {"thought_end": "<eot>"}),
    ],
)
def test_a_stop_counts_after_the_thought_whatever_its_tokens(words, controls, options):
    model, options = scripted(words, controls), {"stop": ";", "max_new_tokens": 5} | options
    samples = cpsbs_jax.sample(model, [[len(set(words))]], **options)
    best = samples[0].hypotheses[0]
    assert best.text == "".join(words[:-1]) and best.finished
    (graded,) = cpsbs_jax.answers(None, None, ["c"], samples=samples)
    assert graded.correct["estimate"] == pytest.approx(1)


TOY = Enumerable([b"<think>", b"</think>", b"a", b";"], depth=4)
TOY.tokenizer.add_special_tokens(["<think>", "</think>"])


def texts_of_toy(kind, is_open):
    """{text: probability}, with the stop string ; and the tokens read one by one."""
    chances = {}
    for tokens, chance in TOY.outputs(kind).items():
        text, inside = "", is_open
        for piece in (TOY.pieces[token].decode() for token in tokens):
            if piece == ";" and not inside:
                break
            text, inside = text + piece, {"<think>": True, "</think>": False}.get(piece, inside)
        chances[text] = chances.get(text, 0) + chance
    return chances


@pytest.mark.parametrize("regex", [None, ".*;.*a"])
def test_stops_against_enumeration_where_one_prompt_opens_a_thought(regex):
    options = {"method": "pivotal", "k": 400, "stop": ";", "max_new_tokens": 4, "regex": regex}
    samples = cpsbs_jax.sample(TOY.model, [[3], [1]], **options)
    for sample, exact in zip(samples, (texts_of_toy(3, False), texts_of_toy(1, True)), strict=True):
        drawn = {}
        for each in sample.hypotheses:
            drawn[each.text] = drawn.get(each.text, 0) + np.exp(each.log_weight)
        exact = {
            text: chance for text, chance in exact.items() if re.fullmatch(regex or ".*", text)
        }
        assert drawn == pytest.approx(exact, rel=1e-3)


PIECES = ["", "a", " a", "\n", "<", ">", "think>", "</", "<think>", "</think>\n", "[THINK]a"]
PIECES += ["<|channel|>", "final", "<|message|>", "a<"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from(["a", "\n", "<", ">", "a<", "k>a", "</think>", " "]), min_size=1),
    st.lists(st.lists(st.integers(0, len(PIECES) - 1), max_size=9), min_size=30, max_size=30),
    st.booleans(),
    st.sampled_from([None, None, "><"]),
    st.booleans(),
)
def test_the_automaton_stops_where_the_function_does(stops, outputs, is_open, end, has_space):
    from cpsbs_jax.targets.stop import stop_at, stop_automaton
    from cpsbs_jax.text.thoughts import Thought

    thought, stops = Thought.of(is_open, end), stops[:3]
    table = stop_automaton(stops, [piece.encode() for piece in PIECES], (), has_space, thought)
    for tokens in outputs:
        state, text = 0, ""
        for token in tokens:
            state, text = table[state, token], text + PIECES[token]
            shown = text if has_space else text.removeprefix(" ")
            assert (state < 0) == (stop_at(shown, stops, thought) is not None)
            if state < 0:
                break


def test_the_model_goes_on_from_the_assistants_turn(tmp_path):
    model = cpsbs_jax.load(write_causal(tmp_path, "byte_level"), control_tokens="input")
    options = {"method": "beam", "k": 2, "max_new_tokens": 2}

    def chat(begun):
        return [{"role": "user", "content": "a boat?"}, {"role": "assistant", "content": begun}]

    plain, thinking = cpsbs_jax.sample(model, [chat("the bat"), chat("<think>the")], **options)
    (spelled,) = cpsbs_jax.sample(model, ["<tag>a boat?<|end|>\n<tag>the bat"], **options)
    assert [each.log_prob for each in plain.hypotheses] == pytest.approx(
        [each.log_prob for each in spelled.hypotheses]
    )
    (scored,) = cpsbs_jax.score(model, [chat("the bat ")], ["sat"], end_token=False)
    (whole,) = cpsbs_jax.score(
        model, ["<tag>a boat?<|end|>\n<tag>the bat"], [" sat"], end_token=False
    )
    assert scored.log_prob == pytest.approx(whole.log_prob)
    assert plain.source == "a boat?" and thinking.in_thought and not plain.in_thought
