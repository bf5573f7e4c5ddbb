"""Checkpoints as they are really found, on disk and on the hub."""

import importlib.util
import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load_file, save_file

import cpsbs_jax
from experiments import tiny
from tests.vocabularies import write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def no_torch(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "torch" else find(n, *a)
    )


def log_prob(folder):
    return cpsbs_jax.score(cpsbs_jax.load(folder), ["a b"], ["c d"])[0].log_prob


def configure(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({n: v for n, v in config.items() if n not in drop})
    )


def add_tensors(folder, **tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def test_a_single_file_wins_over_old_shards(folder, tmp_path):
    expected, old = log_prob(folder), tiny.write_checkpoint(tmp_path / "old", seed=1)
    shard = (old / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert log_prob(folder) == expected


def test_t5s_own_activation_setting_wins(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    configure(folder, dense_act_fn="silu")
    configure(other, feed_forward_proj="silu")
    assert log_prob(folder) == log_prob(other)


def test_t5s_decoder_reads_its_own_embedding(folder):
    before, table = log_prob(folder), load_file(folder / "model.safetensors")["shared.weight"]
    for changed_row, is_read in ((3, False), (5, True)):  # "a" is in the source alone
        own = table.copy()
        own[changed_row] = 1
        add_tensors(folder, **{"decoder.embed_tokens.weight": own})
        assert (abs(log_prob(folder) - before) > 1e-3) == is_read


def test_llama_has_its_familys_end_token_by_default(tmp_path):
    configure(write_causal(tmp_path, "unigram"), drop=["eos_token_id"])
    assert cpsbs_jax.load(tmp_path).decoder.eos_ids == (2,)


def test_an_adapter_is_not_ignored(folder, no_torch):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        cpsbs_jax.load(folder)


def test_a_tokenizer_larger_than_the_embedding_is_named(tmp_path):
    model = cpsbs_jax.load(tiny.write_checkpoint(tmp_path, vocab_size=8))
    for source, target in (("l", "a"), ("a", "l")):
        with pytest.raises(ValueError, match=r"line 1 has token 14.*larger than the embedding"):
            cpsbs_jax.score(model, [source], [target])


def test_a_tied_checkpoint_that_stores_its_head_stays_tied(cpsbs, folder):
    add_tensors(
        folder, **{"lm_head.weight": load_file(folder / "model.safetensors")["shared.weight"]}
    )
    flags = "--input=src", "--references=ref", "--loss=likelihood", "--steps=1", "--output=run"
    assert cpsbs("train", f"--model={folder}", *flags)[0] == 0
    trained = load_file("run/model.safetensors")
    np.testing.assert_array_equal(
        trained.get("lm_head.weight", trained["shared.weight"]), trained["shared.weight"]
    )


def test_a_refused_architecture_downloads_no_weights_and_names_the_extra(
    folder, monkeypatch, no_torch
):
    configure(folder, model_type="mamba")
    hub = mock.Mock(return_value=str(folder))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    with pytest.raises(
        ValueError, match=r"'mamba' is not implemented.*pip install '\.\[transformers\]'"
    ):
        cpsbs_jax.load("someone/model")
    assert "safetensors" not in str(hub.call_args_list)


@pytest.mark.parametrize(("status", "is_wrapped"), [(404, True), (404, False), (503, True)])
@pytest.mark.core
def test_a_mirror_with_no_listing_is_asked_for_each_file(folder, monkeypatch, status, is_wrapped):
    def refusal(status):
        error = errors.LocalEntryNotFoundError("not served")
        error.__cause__ = errors.HfHubHTTPError("", response=mock.MagicMock(status_code=status))
        return error if is_wrapped else error.__cause__

    def serve(name, file, revision):
        if not (folder / file).exists():
            raise refusal(status)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=refusal(404)))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", serve)
    if status == 404:
        assert log_prob("someone/model") == log_prob(folder)
    else:
        with pytest.raises(ValueError, match="did not serve"):
            cpsbs_jax.load("someone/model")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.GatedRepoError, "it is gated"),
        (errors.RepositoryNotFoundError, "no such repository"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
    ],
)
@pytest.mark.core
def test_the_hubs_reason_is_given(cpsbs, monkeypatch, error, cause):
    hub = mock.Mock(side_effect=error("401 Client Error.\n\nMore.", response=mock.MagicMock()))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    status, _, err = cpsbs("sample", "--input=src", "--model=someone/model", "--revision=v2")
    assert status == 1 and cause in err and hub.call_args.kwargs["revision"] == "v2"


def test_another_kind_of_model_is_pointed_to_from_transformers():
    for call in (lambda: cpsbs_jax.load(object()), lambda: cpsbs_jax.sample(object(), ["a"])):
        with pytest.raises(ValueError, match="from_transformers"):
            call()


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "../flags", "../mine.py"])
def test_no_file_that_the_run_reads_is_written_over(cpsbs, folder, file):
    Path("flags").write_text("--k=3")
    Path("mine.py").write_text("def one(text, references):\n    return 1\n")
    before = (folder / file).read_bytes()
    flags = (
        "--flagfile=flags",
        f"--model={folder}",
        "--input=src",
        "--max_new_tokens=4",
        "--utility=mine:one",
    )
    for output in ("output", "text_output"):
        status, _, err = cpsbs("mbr", *flags, f"--{output}={folder / file}", "--overwrite")
        assert status == 1 and "would write over" in err and (folder / file).read_bytes() == before
