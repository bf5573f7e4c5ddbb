from pathlib import Path

import pytest

import cpsbs_jax
from tests.support import records


@pytest.fixture
def train(cpsbs, tiny_folder):
    common = f"--model={tiny_folder}", "--input=src", "--references=ref", "--max_new_tokens=4"
    return lambda *flags: cpsbs("train", *common, "--learning_rate=0.01", *flags)


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one_and_the_reward_rises(train):
    flags = "--checkpoint_every=20", "--eval_input=src", "--eval_references=ref"
    status, _, err = train(*flags, "--output=whole", "--steps=40")
    assert status == 0 and "1 pairs with a blank side" in err
    assert train(*flags, "--output=broken", "--steps=20")[0] == 0
    assert "its k was 4" in train(*flags, "--output=broken", "--k=2")[2]
    assert train(*flags, "--output=broken", "--steps=40")[0] == 0
    for name in ("model.safetensors", "log.jsonl"):
        assert Path("whole", name).read_bytes() == Path("broken", name).read_bytes()
    before, *_, after = (e["held_out"] for e in records("whole/log.jsonl") if "held_out" in e)
    assert after > before + 1


def test_likelihood_exports_a_model_that_loads_with_its_prefix(train, tiny_model):
    assert train("--loss=likelihood", "--output=run", "--steps=40", "--prefix=l ")[0] == 0
    trained = cpsbs_jax.load("run")
    before, after = (
        cpsbs_jax.score(m, ["h i"], ["i j"])[0].log_prob for m in (tiny_model, trained)
    )
    assert trained.prefix == "l " and before < -5 < -1 < after


def test_a_loss_that_turns_nan_leaves_the_last_good_checkpoint(train):
    Path("reward.py").write_text(
        "import pathlib\n"
        "def until_step_2(text, references):\n"
        "    return float('nan') if pathlib.Path('run/checkpoints/2').exists() else len(text)\n"
    )
    status, _, err = train("--metric=reward:until_step_2", "--output=run", "--checkpoint_every=1")
    assert status == 1 and "not finite" in err and "holds step 2" in err
    assert cpsbs_jax.score(cpsbs_jax.load("run"), ["h i"], ["i j"])[0].log_prob < 0


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["beam_margin", "soft_beam", "actor_critic"])
def test_the_other_losses_move_the_model(train, tiny_model, loss):
    assert train(f"--loss={loss}", "--output=run", "--steps=3", "--critic_warmup=1")[0] == 0
    moved = cpsbs_jax.load("run").params["embedding"] - tiny_model.params["embedding"]
    assert 0.001 < abs(moved).max() < 0.1
