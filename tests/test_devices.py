"""Several devices, and several processes, give one device's results."""

import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from cpsbs_jax.engines.flax.devices import Devices
from tests import sharded
from tests.support import COMMAND, ROOT, records
from tests.test_families import with_words


@pytest.fixture
def arguments(cpsbs, tiny_folder):
    flags = f"--model={tiny_folder}", "--input=src", "--k=3", "--max_new_tokens=4", "--repeats=4"
    assert cpsbs("sample", *flags, "--output=one")[0] == 0
    return [*COMMAND, "sample", *flags, "--output=several"]


def on_cpus(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def assert_same_results():
    for one, other in zip(records("one"), records("several"), strict=True):
        for ours, theirs in zip(one["hypotheses"], other["hypotheses"], strict=True):
            assert ours["tokens"] == theirs["tokens"]
            assert ours["log_weight"] == pytest.approx(theirs["log_weight"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.core
def test_more_devices_than_inputs(arguments):
    subprocess.run(arguments, env=on_cpus(8), check=True)
    assert_same_results()


@pytest.mark.slow
def test_two_processes_on_loopback(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"
    runs = [
        subprocess.Popen([*arguments, *hosts, f"--process_id={i}"], env=on_cpus(1)) for i in (0, 1)
    ]
    try:
        assert [run.wait(timeout=300) for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()
    assert_same_results()


# Four devices make two teams of two shards, or one of four, which must split a key-value head.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "shards", "tuning"),
    [
        pytest.param("llama", 2, "accelerator", marks=pytest.mark.core),
        ("gemma3", 4, "accelerator"),
        ("bart", 2, "cpu"),
        ("mt5", 4, "cpu"),
    ],
)
def test_shards_give_one_devices_results(tmp_path, tiny_folder, name, shards, tuning):
    folder = with_words(tmp_path, tiny_folder, name)
    command = sys.executable, "-m", "tests.sharded", folder, str(shards)
    environment = on_cpus(4) | {"CPSBS_TUNING": tuning}
    found = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    expected = sharded.figures(folder, 1)
    assert found["shares"] == [1 / shards] and found["tokens"] == expected["tokens"]
    assert found["log_probs"] == pytest.approx(expected["log_probs"], abs=1e-3)


def test_several_teams_that_split_a_head_are_refused_on_cpus():
    with pytest.raises(ValueError, match="give model_shards = 2 or 8"):
        Devices.of(4, kv_heads=2, devices=jax.devices("cpu")[:1] * 8)
