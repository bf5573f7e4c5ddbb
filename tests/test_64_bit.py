"""With JAX_ENABLE_X64=1, arrays made without a dtype are wider, and results must not change."""

import os
import subprocess

import jax
import jax.numpy as jnp
import pytest

from cpsbs_jax import sequence_log_probs
from tests.support import COMMAND, records
from tests.toys import PARAMS, TOY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAMPLERS = "--method=cpsbs,calibrated,pivotal,sbs,sum_and_sample,ancestral,arithmetic"
SHORT = "--max_new_tokens=4"


def run_wide(*arguments):
    # JAX only warns of a 64-bit value put into a 32-bit array, but says that it will refuse it.
    strict = {"JAX_ENABLE_X64": "1", "PYTHONWARNINGS": "error:scatter inputs"}
    subprocess.run([*COMMAND, *arguments], env=os.environ | strict, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "figure"),
    [
        (
            f"estimate {SHORT} --k=3 {SAMPLERS} --estimator=stepwise --top_p=0.9 --stop=c",
            "estimate",
        ),
        (f"estimate {SHORT} --k=3 --method=cpsbs --estimator=hindsight --repeats=2", "estimate"),
        (f"estimate {SHORT} --budget=8 --references=ref --metric=bleu", "estimate"),
        (f"estimate {SHORT} --budget=8 --regex=[a-f\\s]+", "estimate"),
        (f"mbr {SHORT} --k=3 --method=diverse_beam", "expected_utility"),
        (
            f"mbr {SHORT} --k=3 --method=beam --length_penalty=1 --prune_mass=0.9",
            "expected_utility",
        ),
        ("score --targets=ref", "log_prob"),
        pytest.param(
            f"estimate {SHORT} --k=3 --method=cpsbs --backend=transformers",
            "estimate",
            marks=pytest.mark.torch,
        ),
    ],
)
def test_a_command_gives_the_same_results(cpsbs, tiny_folder, command, figure):
    arguments = *command.split(), f"--model={tiny_folder}", "--input=src"
    run_wide(*arguments, "--output=wide")
    assert cpsbs(*arguments, "--output=narrow")[0] == 0
    wide, narrow = ([record[figure] or 0 for record in records(n)] for n in ("wide", "narrow"))
    assert any(narrow) and wide == pytest.approx(narrow, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["minimum_risk", "beam_margin", "soft_beam", "actor_critic"])
def test_every_loss_trains(cpsbs, tiny_folder, loss):
    files = f"--model={tiny_folder}", "--input=src", "--references=ref", "--output=run"
    run_wide("train", *files, SHORT, "--k=3", f"--loss={loss}", "--steps=1")
    assert cpsbs("score", "--model=run", "--input=src", "--targets=ref")[0] == 0


def test_a_decoder_scores_64_bit_ids():
    with jax.enable_x64():
        tokens, inputs = jnp.array([[[2, 1, 3]]], jnp.int64), jnp.zeros((1, 4), jnp.float32)
        found = sequence_log_probs(TOY, PARAMS, inputs, tokens, jnp.array([[3]]))[0]
    assert float(found[0, 0]) == pytest.approx(TOY.enumerate(PARAMS)[2, 1, 3], abs=1e-5)
