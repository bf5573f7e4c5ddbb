"""The transformers back end, on tiny random models."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cpsbs_jax
from tests.support import records

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.torch_toys import ARCHITECTURES, forced_log_prob, random_model, word_tokenizer  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

SOURCES = ["a b c d e f g h i", "j", "", "k l a b"]
SHORT = {"k": 3, "max_new_tokens": 9}


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return word_tokenizer(tiny_folder)


@pytest.fixture(scope="module")
def on_torch(tiny_folder):
    return cpsbs_jax.load(tiny_folder, backend="transformers")


def assert_teacher_forced(module, model, start=(0,)):
    samples = cpsbs_jax.sample(model, SOURCES, method="pivotal", repeats=2, temperature=2, **SHORT)
    found = [(s.source, h) for s in samples for h in s.hypotheses]
    assert len(found) == 18 and max(len(h.tokens) for _, h in found) == 9
    scores = cpsbs_jax.score(
        model, [s for s, _ in found], [h.tokens for _, h in found], end_token=False
    )
    for (source, h), score in zip(found, scores, strict=True):
        arguments = module, model.encode_source(source), h.tokens, start
        assert h.log_prob == pytest.approx(forced_log_prob(*arguments, 2), abs=1e-3)
        assert [h.model_log_prob, score.log_prob] == pytest.approx(
            [forced_log_prob(*arguments)] * 2, abs=1e-3
        )


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_log_probs_agree_with_a_teacher_forced_pass(kind, tokenizer):
    module = random_model(kind)
    assert_teacher_forced(module, cpsbs_jax.from_transformers(module, tokenizer))


# A sampler and a search. test_engines.py has every strategy.
@pytest.mark.parametrize("method", ["cpsbs", "beam"])
def test_both_back_ends_give_the_same_samples(tiny_model, on_torch, method):
    ours, theirs = (
        cpsbs_jax.sample(m, SOURCES, method=method, repeats=2, stop="c", **SHORT)
        for m in (tiny_model, on_torch)
    )
    for one, other in zip(ours, theirs, strict=True):
        assert [(h.tokens, h.text) for h in one.hypotheses] == [
            (h.tokens, h.text) for h in other.hypotheses
        ]
        for a, b in zip(one.hypotheses, other.hypotheses, strict=True):
            assert (a.log_prob, a.log_weight or 0) == pytest.approx(
                (b.log_prob, b.log_weight or 0), abs=1e-3
            )


def test_both_back_ends_give_the_same_estimates(tiny_model, on_torch):
    options = {"estimator": ["ht", "stepwise", "hindsight", "frequency"], "inclusion_runs": 2}
    ours, theirs = (
        cpsbs_jax.estimate(m, ["a b"], ["c d"], method="cpsbs", repeats=2, **options, **SHORT)
        for m in (tiny_model, on_torch)
    )
    assert [r.estimate for r in theirs] == pytest.approx([r.estimate for r in ours], rel=1e-3)


def test_the_model_is_left_as_it_was_and_its_generation_config_does_not_apply(tokenizer):
    module = random_model("gpt2", resid_pdrop=0.5)
    plain = cpsbs_jax.sample(cpsbs_jax.from_transformers(module, tokenizer), SOURCES, **SHORT)
    module.train().transformer.h[0].eval()
    module.generation_config.update(do_sample=True, top_k=2, repetition_penalty=9.0, num_beams=2)
    before = [part.training for part in module.modules()], copy.deepcopy(module.generation_config)
    assert (
        cpsbs_jax.sample(cpsbs_jax.from_transformers(module, tokenizer), SOURCES, **SHORT) == plain
    )
    assert ([part.training for part in module.modules()], module.generation_config) == before


def test_a_model_runs_in_its_own_dtype(tokenizer):
    module = random_model("llama").to(torch.bfloat16)
    model = cpsbs_jax.from_transformers(module, tokenizer)
    (sample,) = cpsbs_jax.sample(model, ["a b"], method="pivotal", **SHORT)
    assert module.dtype == torch.bfloat16
    assert sum(np.exp(h.log_weight) for h in sample.hypotheses) == pytest.approx(1, abs=1e-5)


def test_lora_adapters_apply_in_memory_and_from_files(tokenizer, tmp_path):
    import peft

    base, beside, alone = random_model("llama"), tmp_path / "beside", tmp_path / "alone"
    for folder in (beside, tmp_path / "base"):
        base.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    without = cpsbs_jax.score(cpsbs_jax.load(beside), ["a b"], [[5, 6]])[0].log_prob
    base.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(base, config).eval()
    assert_teacher_forced(adapted, cpsbs_jax.from_transformers(adapted, tokenizer))
    expected = forced_log_prob(adapted, [3, 4, 1], [5, 6, 1])
    assert abs(expected - without) > 0.01
    for folder in (beside, alone):
        adapted.save_pretrained(folder)
        (found,) = cpsbs_jax.score(cpsbs_jax.load(folder), ["a b"], [[5, 6]])
        assert found.log_prob == pytest.approx(expected, abs=1e-3)


def test_a_forced_first_token_and_a_language_tag_are_conditioning(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["fra_Latn", "deu_Latn"], special_tokens=True)
    module = random_model("m2m_100", vocab_size=17)
    model = cpsbs_jax.from_transformers(module, tokenizer, language="deu_Latn")
    assert model.forced_tokens == ["deu_Latn"]
    assert_teacher_forced(module, model, start=(0, 16))
    module.generation_config.forced_bos_token_id = 7
    assert_teacher_forced(module, cpsbs_jax.from_transformers(module, tokenizer), start=(0, 7))
    with pytest.raises(ValueError, match="no language 'fra'; it has fra_Latn"):
        cpsbs_jax.from_transformers(module, tokenizer, language="fra")


def test_marians_own_tokenizer_and_its_tag_in_the_source(tmp_path):
    import sentencepiece

    sides = {"source": ["the cat sat", "a dog ran"], "target": ["le chat dort", "un chien court"]}
    vocabulary = ["<pad>", "</s>", "<unk>", ">>fra<<"]
    for side, texts in sides.items():
        with (tmp_path / f"{side}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts * 9),
                model_writer=file,
                vocab_size=24,
                hard_vocab_limit=False,
                minloglevel=2,
            )
        pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / f"{side}.spm"))
        vocabulary += pieces.id_to_piece(list(range(3, pieces.vocab_size())))
    ids = {piece: i for i, piece in enumerate(dict.fromkeys(vocabulary))}
    (tmp_path / "vocab.json").write_text(json.dumps(ids))
    theirs = transformers.MarianTokenizer(
        *(str(tmp_path / n) for n in ("source.spm", "target.spm", "vocab.json"))
    )
    module = random_model("marian", vocab_size=len(ids), decoder_vocab_size=len(ids))
    module.save_pretrained(tmp_path / "model")
    theirs.save_pretrained(tmp_path / "model")
    model = cpsbs_jax.load(tmp_path / "model", language="fra")
    expected = theirs(">>fra<< the cat", text_target="le chat")
    (score,) = cpsbs_jax.score(model, ["the cat"], ["le chat"])
    assert score.tokens == expected["labels"] and model.text(score.tokens) == "le chat"
    assert score.log_prob == pytest.approx(
        forced_log_prob(module, expected["input_ids"], score.tokens), abs=1e-3
    )


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_custom_generate_gives_the_samples_of_the_text_level_call(kind, tokenizer):
    module, options = random_model(kind), {"method": "pivotal", "k": 3, "temperature": 2, "seed": 4}
    module.generation_config.update(do_sample=True, top_k=2, num_beams=2, no_repeat_ngram_size=1)
    module.generation_config.forced_bos_token_id = 7 if kind == "bart" else None
    side = "right" if kind == "bart" else "left"
    inputs = tokenizer(
        SOURCES[:2],
        padding=True,
        padding_side=side,
        return_tensors="pt",
        return_token_type_ids=False,
    )
    inputs = dict(inputs, max_new_tokens=9, custom_generate=cpsbs_jax.custom_generate(**options))
    output = module.generate(**inputs, return_dict_in_generate=True)
    model = cpsbs_jax.from_transformers(module, tokenizer)
    samples = cpsbs_jax.sample(model, SOURCES[:2], max_new_tokens=9 - (kind == "bart"), **options)
    expected = [h for sample in samples for h in sample.hypotheses]
    starts = (
        [[0, 7]] * 6 if kind == "bart" else inputs["input_ids"].repeat_interleave(3, 0).tolist()
    )
    width = max(len(h.tokens) for h in expected)
    rows = [s + (h.tokens + [0] * 9)[:width] for s, h in zip(starts, expected, strict=True)]
    assert output.sequences.tolist() == module.generate(**inputs).tolist() == rows
    assert output.log_probs.tolist() == pytest.approx([h.log_prob for h in expected], abs=1e-3)
    assert output.log_weights.tolist() == pytest.approx([h.log_weight for h in expected], abs=1e-3)


def test_every_command_runs_and_resumes(cpsbs, tiny_folder):
    model = f"--model={tiny_folder}", "--backend=transformers"
    decoding = *model, "--input=src", "--k=3", "--max_new_tokens=4"
    for command, *flags in (
        ("sample", *decoding),
        ("estimate", *decoding, "--references=ref", "--repeats=2"),
        ("mbr", *decoding),
        ("score", *model, "--input=src", "--targets=ref"),
        ("rescore", *model, "--samples=sample"),
    ):
        assert cpsbs(command, *flags, f"--output={command}")[0] == 0
        whole = Path(command).read_bytes()
        os.truncate(command, len(whole) // 2)
        assert cpsbs(command, *flags, f"--output={command}")[0] == 0
        assert Path(command).read_bytes() == whole
    best = records("sample")[0]["hypotheses"]
    ended = [h["tokens"] + [1] * (not h["finished"]) for h in best]
    scores = cpsbs_jax.score(cpsbs_jax.load(tiny_folder), ["a b c"] * 3, ended)
    assert records("rescore")[0]["score"] == pytest.approx(
        max(s.log_prob for s in scores), abs=1e-3
    )
    assert "its backend was" in cpsbs("sample", *decoding, "--backend=flax", "--output=sample")[2]


@pytest.mark.parametrize(
    ("arguments", "config", "cause"),
    [
        ("train --references=ref --output=run", {}, "training needs the flax back end"),
        (
            "train --references=ref --output=run --backend=auto",
            {"model_type": "umt5"},
            "training needs",
        ),
        ("sample --method=beam --coverage_penalty=1", {}, "coverage_penalty needs the flax"),
        ("sample --k=1000 --max_new_tokens=4000 --memory_gb=1", {}, "limit (memory_gb)"),
        ("sample --language=fr", {}, "no language tags"),
        (
            "sample",
            {"model_type": "bert", "architectures": ["BertModel"]},
            "no language-model head",
        ),
        ("sample", {"architectures": ["T5EncoderModel"]}, "no language-model head"),
        (
            "sample",
            {"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}},
            "needs remote code",
        ),
        ("sample", {"num_layers": 2}, "lacks the tensor"),
    ],
)
def test_what_cannot_run_gets_one_line(cpsbs, tiny_folder, arguments, config, cause):
    stored = shutil.copytree(tiny_folder, Path("model")) / "config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | config))
    command, *flags = arguments.split()
    status, _, err = cpsbs(
        command, "--model=model", "--input=src", "--backend=transformers", *flags
    )
    assert status == 1 and len(err.splitlines()) == 1 and cause in err


def test_objects_of_the_wrong_kind_are_named(tokenizer):
    module = random_model("llama")
    for call in (lambda: cpsbs_jax.load(module), lambda: cpsbs_jax.sample(module, ["a"])):
        with pytest.raises(ValueError, match="from_transformers"):
            call()
    with pytest.raises(ValueError, match="LlamaModel has no language-model head"):
        cpsbs_jax.from_transformers(module.model, tokenizer)
    with pytest.raises(ValueError, match="line 1 has 65 tokens; the model's limit is 64"):
        cpsbs_jax.sample(
            cpsbs_jax.from_transformers(random_model("bart"), tokenizer), ["a " * 64], **SHORT
        )


@pytest.mark.parametrize("change", [{"dense_act_fn": "silu"}, {"is_gated_act": True}, {}])
def test_flax_reads_t5s_variants_as_transformers_does(tmp_path, tokenizer, change):
    from safetensors.torch import load_file, save_file

    random_model("t5", **change).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if not change:
        own = {"decoder.embed_tokens.weight": torch.randn(15, 16)}
        save_file(
            load_file(tmp_path / "model.safetensors") | own,
            tmp_path / "model.safetensors",
            {"format": "pt"},
        )
    module = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    (found,) = cpsbs_jax.score(cpsbs_jax.load(tmp_path, backend="flax"), ["a b"], ["c d"])
    assert found.log_prob == pytest.approx(forced_log_prob(module, [3, 4, 1], [5, 6, 1]), abs=1e-3)
