"""What a model reads and writes is the text that its user means."""

import json
import os
import warnings
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import cpsbs_jax
from cpsbs_jax import Scorer
from tests.enumerable import Enumerable
from tests.support import records
from tests.vocabularies import KINDS, TEMPLATE, write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
words = st.lists(st.text("abtsQé,.'", min_size=1, max_size=3), min_size=1, max_size=2).map(" ".join)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_causal(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(scope="module", params=KINDS)
def model(request, folders):
    return cpsbs_jax.load(folders[request.param])


def pieces(folder, tokens):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return [next(piece for piece, i in vocabulary.items() if i == token) for token in tokens]


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return "\n".join(str(each.message) for each in caught)


@seeded
@given(prompt=words, rest=words, spaces=st.integers(1, 2))
def test_a_score_does_not_depend_on_the_side_of_the_space(model, prompt, rest, spaces):
    cuts = [(prompt + " " * n, " " * (spaces - n) + rest) for n in (0, 1, spaces)]
    first, *others = cpsbs_jax.score(model, *zip(*cuts, strict=True))
    for other in others:
        assert (other.tokens, other.log_prob) == (first.tokens, pytest.approx(first.log_prob))
    assert model.tokenizer.decode(model.encode_source(prompt) + first.tokens) == prompt + cuts[0][1]


@seeded
@given(prompt=words, rest=words, data=st.data())
def test_an_outputs_text_is_what_follows_the_prompts(model, prompt, rest, data):
    tokens = data.draw(st.lists(st.integers(6, model.decoder.vocabulary - 1), max_size=5))
    ids = model.encode_source(prompt)
    assert model.tokenizer.decode(ids + tokens) == prompt + model.text(tokens)
    assert model.text(model.encode_target(rest)) == rest


def test_a_target_gets_no_space_that_it_does_not_have(folders):
    folder = folders["sentencepiece"]
    (score,) = cpsbs_jax.score(cpsbs_jax.load(folder), ["a"], [", b"])
    assert pieces(folder, score.tokens) == [",", "▁b", "</s>"]


def test_a_first_tokens_space_is_in_the_text_and_a_stop_string_cuts_there(folders):
    folder, options = folders["sentencepiece"], {"method": "beam", "k": 45, "max_new_tokens": 1}
    (sample,) = cpsbs_jax.sample(cpsbs_jax.load(folder), ["a"], stop=" a", **options)
    found = {pieces(folder, h.tokens)[0]: (h.text, h.finished) for h in sample.hypotheses}
    assert [found[piece] for piece in ("▁b", "b", "▁a")] == [
        (" b", False),
        ("b", False),
        ("", True),
    ]


def test_the_space_before_a_text_of_its_own_stops_nothing(tiny_model):
    (sample,) = cpsbs_jax.sample(
        tiny_model, ["a"], method="beam", k=15, max_new_tokens=1, stop=" c"
    )
    assert [(h.text, h.finished) for h in sample.hypotheses if h.tokens == [5]] == [("c", False)]


def test_a_prompt_and_a_target_with_no_space_between_them_are_named(cpsbs, folders):
    Path("src").write_text("the bat\nthe bat \n")
    Path("ref").write_text(" sat\nsat\n")
    _, _, err = cpsbs("score", f"--model={folders['byte_level']}", "--input=src", "--targets=ref")
    assert "joined with no space, as 'batsat'" in err and "(line 2)" in err


def test_characters_that_the_vocabulary_lacks_are_named(cpsbs, folders):
    Path("src").write_text("a\na 你b\n", encoding="utf-8")
    Path("ref").write_text(" bï\n b\n", encoding="utf-8")
    common = f"--model={folders['unigram']}", "--input=src"
    training = "--references=ref", "--loss=likelihood", "--steps=1", "--output=run"
    for command, *flags in (
        ("score", "--targets=ref"),
        ("train", *training),
        ("sample", "--max_new_tokens=1"),
    ):
        lines = cpsbs(command, *common, *flags)[2].splitlines()
        assert any("source has '你'" in line and "(line 2)" in line for line in lines)
        assert command == "sample" or any(
            "target has 'ï'" in line and "(line 1)" in line for line in lines
        )


def test_an_unknown_token_in_an_output_is_named_and_rescoring_keeps_it(tiny_model):
    options = {"method": "beam", "k": 15, "max_new_tokens": 1}
    assert "<unk>" in said(lambda: cpsbs_jax.sample(tiny_model, ["a"], **options))
    (sample,) = cpsbs_jax.sample(tiny_model, ["a"], method="beam", k=211, max_new_tokens=2)
    sample.hypotheses[:] = [h for h in sample.hypotheses if h.tokens == [2, 1]]
    (ranked,) = cpsbs_jax.rescore([sample], [Scorer(tiny_model)])
    assert ranked.score == pytest.approx(sample.hypotheses[0].model_log_prob, abs=1e-4)


def test_a_chat_target_ends_as_the_template_ends_a_turn(tmp_path):
    model = cpsbs_jax.load(write_causal(tmp_path, "byte_level", eos_token_id=[1, 4]), chat=True)
    assert cpsbs_jax.score(model, ["a"], ["b"])[0].tokens[-1] == 4


def test_a_chat_target_gets_the_space_that_the_template_puts_first(tmp_path):
    template = (
        "{{ messages[0].content }}:{% if messages[1] %} {{ messages[1].content }}</s>{% endif %}"
    )
    model = cpsbs_jax.load(write_causal(tmp_path, "byte_level", template), chat=True)
    assert [model.text(model.encode_target(text)) for text in ("b", " b")] == [" b", " b"]


def test_a_control_token_can_be_a_stop(folders):
    options = {"method": "beam", "k": 45, "max_new_tokens": 1, "stop": "<|end|>"}
    (sample,) = cpsbs_jax.sample(cpsbs_jax.load(folders["sentencepiece"]), ["a"], **options)
    assert sorted(h.tokens for h in sample.hypotheses if h.finished) == [[1], [4]]


def test_control_tokens_pass_where_they_are_let_through(folders):
    def ids(source, **how):
        return cpsbs_jax.load(folders["byte_level"], prefix="<tag>", **how).encode_source(source)

    assert 5 not in ids("a</s>") and 1 not in ids("a</s>")
    assert ids("a</s>", control_tokens="prefix")[0] == 5 and 1 not in ids(
        "a</s>", control_tokens="prefix"
    )
    assert ids("a</s>", control_tokens="input")[::2] == [5, 1]
    assert ids("a<tag>", control_tokens="prefix", chat=True).count(5) == 3
    model = cpsbs_jax.load(folders["byte_level"], prefix="<tag>")
    assert "--control_tokens=prefix" in said(lambda: cpsbs_jax.score(model, ["a"], [" b"]))


def test_a_rendered_prompt_is_named_and_can_be_given_as_it_is(folders):
    folder, rendered = folders["byte_level"], "<tag>a b<|end|>\n<tag>"
    plain, chat = cpsbs_jax.load(folder), cpsbs_jax.load(folder, chat=True)
    assert "--control_tokens=input" in said(lambda: cpsbs_jax.score(plain, [rendered], ["b"]))
    ids = chat.encode_source("a b")
    assert cpsbs_jax.load(folder, control_tokens="input").encode_source(rendered) == ids
    by_ids, by_text = (
        cpsbs_jax.score(m, [s], ["b"], end_token=False) for m, s in ((plain, ids), (chat, "a b"))
    )
    assert (by_ids[0].tokens, by_ids[0].log_prob) == (by_text[0].tokens, by_text[0].log_prob)
    framed = cpsbs_jax.load(folders["sentencepiece"], control_tokens="input")
    assert [framed.encode_source(text).count(3) for text in ("a", "<s>a")] == [1, 1]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "é<"),
        ("{{ messages[0] | tojson(ensure_ascii=False) }}", '{"role": "user", "content": "é<"}'),
        ("{{ messages[0].content | tojson }}", '"é<"'),
        ("{% if documents is not none %}read{% endif %}a", "a"),
    ],
)
@pytest.mark.core
def test_a_chat_template_gives_the_text_that_transformers_gives(tmp_path, template, text):
    model = cpsbs_jax.load(write_causal(tmp_path, "byte_level", template), chat=True)
    assert model.tokenizer.decode(model.encode_source("é<")) == text


@pytest.mark.core
def test_a_chat_template_runs_in_the_sandbox(tmp_path):
    model = cpsbs_jax.load(write_causal(tmp_path, "byte_level", "{{ messages.pop() }}"), chat=True)
    with pytest.raises(ValueError, match="unsafe"):
        model.encode_source("a")


def test_a_resumed_run_keeps_its_date(cpsbs):
    write_causal(Path("model"), "byte_level", "{{ strftime_now('%Y') }}" + TEMPLATE)
    command = "score", "--model=model", "--chat", "--input=src", "--targets=ref"
    assert (
        cpsbs(*command, "--output=then", "--date=1999-12-31")[0]
        == cpsbs(*command, "--output=now")[0]
        == 0
    )
    whole = records("then")
    os.truncate("then", Path("then").stat().st_size - 5)
    assert cpsbs(*command, "--output=then")[0] == 0
    assert records("then") == whole != records("now")
    assert "its date was" in cpsbs(*command, "--output=then", "--date=2001-01-01")[2]


def test_several_stops_all_count(cpsbs, tiny_folder, tiny_model):
    options = {"method": "beam", "k": 15, "max_new_tokens": 1}
    flags = [f"--{name}={value}" for name, value in options.items()]
    cpsbs(
        "sample",
        f"--model={tiny_folder}",
        "--input=src",
        *flags,
        "--stop=a",
        "--stop",
        "b",
        "--output=out",
    )
    (sample,) = cpsbs_jax.sample(tiny_model, ["a b c"], stop=["a", "b"], **options)
    for found in (sample, cpsbs_jax.read_records("out")[0]):
        assert sorted(h.tokens for h in found.hypotheses if h.finished) == [[1], [3], [4]]


def test_one_broken_fallback_byte_does_not_spoil_its_neighbours():
    vocabulary = {"</s>": 0, "a": 1, "<0xC3>": 2, "<0x0A>": 3}
    toy = Enumerable([b"a", b"b", b"c"], depth=1)
    toy.tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    toy.tokenizer.decoder = tokenizers.decoders.ByteFallback()
    assert toy.model.text([1, 2, 3, 1]) == "a\ufffd\na"
