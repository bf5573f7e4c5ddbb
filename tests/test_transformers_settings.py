"""In PyTorch too, a setting or a part of a checkpoint is applied or refused, and never dropped."""

import json
import subprocess
import sys

import pytest

import cpsbs_jax

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from tests.torch_toys import forced_log_prob, random_model, word_tokenizer  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

PROMPT = [3, 4]


def generate(module, method=None, **asked):
    method = method or cpsbs_jax.custom_generate(k=3, seed=0)
    asked = {"max_new_tokens": 2, "return_dict_in_generate": True} | asked
    return module.generate(torch.tensor([PROMPT]), custom_generate=method, **asked)


def save(module, folder, tiny_folder):
    module.save_pretrained(folder)
    word_tokenizer(tiny_folder).save_pretrained(folder)
    return folder


def test_the_default_methods_weights_sum_to_1():
    assert generate(random_model("llama")).log_weights.exp().sum() == pytest.approx(1, abs=1e-5)


def test_a_temperature_applies_although_the_checkpoint_has_the_same():
    module = random_model("llama")
    module.generation_config.update(do_sample=True, temperature=0.5)
    found = generate(module, temperature=0.5, max_new_tokens=1)
    expected = forced_log_prob(module, PROMPT, found.sequences[0, 2:].tolist(), temperature=0.5)
    assert found.log_probs[0] == pytest.approx(expected, abs=1e-4)


def test_a_top_k_applies_although_it_is_transformers_default():
    module, method = random_model("llama", vocab_size=60), cpsbs_jax.custom_generate("beam", k=60)
    found = generate(module, method, do_sample=True, top_k=50, max_new_tokens=1)
    assert found.log_probs.isfinite().sum() == 50


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"logits_processor": [transformers.TopKLogitsWarper(2)], "do_sample": True}, "TopKLogits"),
        ({"stopping_criteria": [transformers.EosTokenCriteria(5)]}, "EosTokenCriteria"),
        ({"streamer": transformers.TextStreamer(None, skip_prompt=True)}, "streamer"),
        ({"num_return_sequences": 2, "do_sample": True}, r"custom_generate\(k=2\)"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"force_words_ids": [[3]]}, "force_words_ids"),
        ({"dola_layers": "high"}, "dola_layers"),
        ({"output_scores": True}, "output_scores"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id"),
        ({"do_sample": False}, "do_sample"),
        ({"generation_config": transformers.GenerationConfig(brand_new=2)}, "brand_new"),
        ({"prefix_allowed_tokens_fn": lambda *_: [3]}, "prefix_allowed_tokens_fn"),
    ],
)
def test_what_generate_cannot_apply_is_refused(asked, cause):
    with pytest.raises(ValueError, match=cause):
        generate(random_model("llama"), **asked)


def test_a_cache_that_holds_the_prompts_start_is_refused():
    module = random_model("llama")
    cache = module(torch.tensor([PROMPT[:1]]), use_cache=True).past_key_values
    with pytest.raises(ValueError, match="reads the whole prompt itself"):
        generate(module, past_key_values=cache)


def test_with_no_seed_each_call_is_fresh_and_follows_pytorchs_seed():
    module, method = random_model("llama"), cpsbs_jax.custom_generate(k=3, temperature=5)
    torch.manual_seed(1)
    first, second = (generate(module, method).sequences.tolist() for _ in "12")
    torch.manual_seed(1)
    assert generate(module, method).sequences.tolist() == first != second


@pytest.mark.parametrize("fault", ["does not fit", "aLoRA"])
def test_an_adapter_that_would_not_apply_is_refused(tmp_path, tiny_folder, fault):
    import peft
    from safetensors.torch import load_file, save_file

    base = random_model("llama")
    base.name_or_path = str(save(base, tmp_path / "base", tiny_folder))
    how = {"alora_invocation_tokens": [3]} if fault == "aLoRA" else {}
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **how)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    if fault != "aLoRA":
        file = tmp_path / "adapter" / "adapter_model.safetensors"
        save_file({n.replace("layers", "blocks"): t for n, t in load_file(file).items()}, file)
    with pytest.raises(ValueError, match=fault):
        cpsbs_jax.load(tmp_path / "adapter")


THINKING = (
    "{% for m in messages %}{{ m.content }} {% if m.role == 'user' %}k "
    "{% else %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and enable_thinking is false %}l {% endif %}"
)


def test_chat_arguments_reach_the_template(tmp_path, tiny_folder):
    (save(random_model("qwen3"), tmp_path, tiny_folder) / "chat_template.jinja").write_text(
        THINKING
    )
    plain = cpsbs_jax.load(tmp_path, chat=True).encode_source("a")
    model = cpsbs_jax.load(tmp_path, chat=True, chat_args={"enable_thinking": False})
    assert model.encode_source("a") == [*plain, 14]
    with pytest.raises(ValueError, match="does not take"):
        cpsbs_jax.sample(cpsbs_jax.load(tmp_path, chat=True, chat_args={"thinking": 0}), ["a"])


def test_a_target_follows_the_templates_empty_thought(tmp_path, tiny_folder):
    folder = save(random_model("qwen3"), tmp_path, tiny_folder)
    template = THINKING.replace("{{ m.c", "{{ '<think> </think> ' * (m.role != 'user') }}{{ m.c")
    (folder / "chat_template.jinja").write_text(template)
    (found,) = cpsbs_jax.score(cpsbs_jax.load(folder, chat=True), ["a"], ["b"])
    expected = forced_log_prob(random_model("qwen3"), [3, 13], [2, 2, 4, 1])  # 2 is each mark
    assert found.log_prob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "change", [{"architectures": ["LlamaForSequenceClassification"]}, {"is_causal": False}]
)
def test_what_is_no_causal_language_model_is_refused(tmp_path, tiny_folder, change):
    stored = save(random_model("llama", tie_word_embeddings=True), tmp_path, tiny_folder)
    stored /= "config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | change))
    with pytest.raises(ValueError, match=r"no language-model head|is_causal"):
        cpsbs_jax.load(tmp_path)


class Intruder:
    def __reduce__(self):
        return print, ("code ran",)


def test_a_pickle_gives_tensors_and_runs_no_code(tmp_path, tiny_folder, capsys):
    module = random_model("llama")
    (save(module, tmp_path, tiny_folder) / "model.safetensors").unlink()
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    (found,) = cpsbs_jax.score(cpsbs_jax.load(tmp_path), ["a b"], [[5]], end_token=False)
    assert found.log_prob == pytest.approx(forced_log_prob(module, [3, 4, 1], [5]), abs=1e-3)
    torch.save(module.state_dict() | {"extra": Intruder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="cannot"):
        cpsbs_jax.load(tmp_path)
    assert "code ran" not in capsys.readouterr().out


def test_m2m100s_own_tokenizer_scores_and_constrains(tmp_path):
    import sentencepiece

    with (tmp_path / "pieces").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat", "le chat dort"] * 9),
            model_writer=file,
            vocab_size=24,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces"))
    names = ["<s>", "<pad>", "</s>", "<unk>", *pieces.id_to_piece([*range(3, len(pieces))])]
    (tmp_path / "vocab.json").write_text(json.dumps({name: i for i, name in enumerate(names)}))
    theirs = transformers.M2M100Tokenizer(str(tmp_path / "vocab.json"), str(tmp_path / "pieces"))
    module = random_model("m2m_100", vocab_size=len(names) + 108, eos_token_id=2)
    model = cpsbs_jax.from_transformers(module, theirs)
    assert model.text(cpsbs_jax.score(model, ["the cat"], ["le chat"])[0].tokens) == "le chat"
    model = cpsbs_jax.from_transformers(module, theirs, language="fr")
    (found,) = cpsbs_jax.sample(model, ["the cat"], choices=["le"], k=3, max_new_tokens=9)
    assert {h.text for h in found.hypotheses} == {"le"}


def test_jax_leaves_a_gpus_memory_for_a_later_pytorch_model(monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.delenv(name, raising=False)
    code = f"import os; from cpsbs_jax import load; print(os.environ.get('{name}'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "false\n"
