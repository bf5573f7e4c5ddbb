"""Each family on Flax, from text: beside the transformers back end, and through training."""

import json
import shutil

import pytest

import cpsbs_jax
from tests.test_models import variant
from tests.variants import TOKENS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_words(folder, tiny_folder, name, **change):
    variant(folder, name, change)
    shutil.copy(tiny_folder / "tokenizer.json", folder)
    return folder


# With T5, which the other tests train, these two have every kind of layer with parameters.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "bart"])
def test_a_family_trains_and_its_export_loads(cpsbs, tmp_path, tiny_folder, name):
    folder = with_words(tmp_path / "model", tiny_folder, name)
    (tmp_path / "one").write_text("a b c\n")
    flags = "--input=one", "--references=one", "--loss=likelihood", "--max_new_tokens=4"
    own = f"--model={folder}", "--output=run", "--steps=5", "--learning_rate=0.01"
    assert cpsbs("train", *flags, *own)[0] == 0
    before, after = (
        cpsbs_jax.score(cpsbs_jax.load(each, backend="flax"), ["a b c"], ["a b c"])[0].log_prob
        for each in (folder, "run")
    )
    assert after > before + 0.5


def test_each_side_of_bart_has_positions_of_its_own(tmp_path, tiny_folder):
    model = cpsbs_jax.load(with_words(tmp_path, tiny_folder, "bart", forced_bos_token_id=3))
    assert model.forced_tokens == ["a"]
    assert cpsbs_jax.score(model, [[4] * 20], [[5] * 17])[0].log_prob < 0
    for source, target in ((21, 1), (1, 18)):
        with pytest.raises(ValueError, match="the model's limit is 20"):
            cpsbs_jax.score(model, [[4] * source], [[5] * target])


def test_a_source_gets_its_language_tag_whatever_the_file_was_saved_with(tmp_path, tiny_folder):
    file = with_words(tmp_path, tiny_folder, "m2m_100") / "tokenizer.json"
    definition = json.loads(
        file.read_text().replace('"h"', '"eng_Latn"').replace('"i"', '"fra_Latn"')
    )
    plain = definition["added_tokens"][0]
    definition["added_tokens"] += [
        plain | {"id": i, "content": tag} for i, tag in ((10, "eng_Latn"), (11, "fra_Latn"))
    ]
    file.write_text(json.dumps(definition))
    model = cpsbs_jax.load(tmp_path, language="fra_Latn")
    assert model.encode_source("a") == [10, 3, 1] and model.decoder.start_ids == (2, 11)
    (tmp_path / "tokenizer_config.json").write_text('{"legacy_behaviour": true}')
    assert cpsbs_jax.load(tmp_path, source_language="fra_Latn").encode_source("a") == [3, 1, 11]
    with pytest.raises(ValueError, match="no language 'fra'; it has fra_Latn"):
        cpsbs_jax.load(tmp_path, language="fra")


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma3_text", "mt5", "bart", "m2m_100"])
def test_what_transformers_saves_has_its_log_probs(tmp_path, tiny_folder, kind):
    from tests.torch_toys import forced_log_prob, random_model

    module = random_model(kind)
    module.generation_config.forced_bos_token_id = 7 if kind == "bart" else None
    module.save_pretrained(tmp_path)
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    model, sources = cpsbs_jax.load(tmp_path, backend="flax"), [[3, 4, 5, 6, 7, 8, 9], [9, 4]]
    if kind in ("gemma3_text", "bart"):  # The loop, for windows and for an encoder.
        samples = cpsbs_jax.sample(model, sources, method="beam", k=3, max_new_tokens=12)
        results = [sample.hypotheses for sample in samples]
    else:
        results = [[score] for score in cpsbs_jax.score(model, sources, [TOKENS, TOKENS[:3]])]
    for source, own in zip(sources, results, strict=True):
        for found in own:
            start = (0, 7) if kind == "bart" else (0,)
            expected = forced_log_prob(module, source, found.tokens, start)
            assert found.log_prob == pytest.approx(expected, abs=2e-3)
