"""With JAX_ENABLE_X64=1, arrays made without a dtype are wider, and results must not change."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from cpsbs_jax import sequence_log_probs
from tests.support import records
from tests.test_engines import assert_same
from tests.toys import BLOCK, PARAMS, STRATEGIES, TOY, K, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = "--max_new_tokens=4"
EACH = """
import json, sys
from cpsbs_jax.cli import main
for arguments in json.loads(sys.argv[1]):
    main.dispatch(arguments)
"""


def run_wide(commands):
    """In one process, which is wide from its first import."""
    # JAX only warns of a 64-bit value put into a 32-bit array, but says that it will refuse it.
    strict = {"JAX_ENABLE_X64": "1", "PYTHONWARNINGS": "error:scatter inputs"}
    command = sys.executable, "-c", EACH, json.dumps(commands)
    subprocess.run(command, env=os.environ | strict, check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:scatter inputs")
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_gives_the_same_results(name):
    narrow = run(STRATEGIES[name](K), runs=BLOCK)
    with jax.enable_x64():
        assert_same(run(STRATEGIES[name](K), runs=BLOCK), narrow)


ON_FLAX = {
    f"estimate {SHORT} --k=3 --estimator=stepwise --top_p=0.9 --stop=c": "estimate",
    f"estimate {SHORT} --k=3 --method=cpsbs --estimator=hindsight --repeats=2": "estimate",
    f"estimate {SHORT} --budget=8 --references=ref --metric=bleu": "estimate",
    f"estimate {SHORT} --budget=8 --regex=[a-f\\s]+": "estimate",
    f"mbr {SHORT} --k=3 --method=beam --length_penalty=1 --prune_mass=0.9": "expected_utility",
    "score --targets=ref": "log_prob",
}
ON_TORCH = {f"estimate {SHORT} --k=3 --method=cpsbs --backend=transformers": "estimate"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "figures", [ON_FLAX, pytest.param(ON_TORCH, marks=pytest.mark.torch)], ids=["flax", "torch"]
)
def test_the_commands_give_the_same_results(cpsbs, tiny_folder, figures):
    commands = [[*line.split(), f"--model={tiny_folder}", "--input=src"] for line in figures]
    run_wide([[*command, f"--output=wide{n}"] for n, command in enumerate(commands)])
    for n, (command, figure) in enumerate(zip(commands, figures.values(), strict=True)):
        assert cpsbs(*command, "--output=narrow", "--overwrite")[0] == 0
        wide, narrow = ([r[figure] or 0 for r in records(name)] for name in (f"wide{n}", "narrow"))
        assert any(narrow) and wide == pytest.approx(narrow, rel=1e-3), command


@pytest.mark.slow
def test_every_loss_trains(cpsbs, tiny_folder):
    losses = "minimum_risk", "beam_margin", "soft_beam", "actor_critic"
    flags = f"--model={tiny_folder}", "--input=src", "--references=ref", SHORT, "--k=3", "--steps=1"
    run_wide([["train", *flags, f"--loss={loss}", f"--output={loss}"] for loss in losses])
    for loss in losses:
        assert cpsbs("score", f"--model={loss}", "--input=src", "--targets=ref")[0] == 0


def test_a_decoder_scores_64_bit_ids():
    with jax.enable_x64():
        tokens, inputs = jnp.array([[[2, 1, 3]]], jnp.int64), jnp.zeros((1, 4), jnp.float32)
        found = sequence_log_probs(TOY, PARAMS, inputs, tokens, jnp.array([[3]]))[0]
    assert float(found[0, 0]) == pytest.approx(TOY.enumerate(PARAMS)[2, 1, 3], abs=1e-5)
