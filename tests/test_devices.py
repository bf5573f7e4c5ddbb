"""Several devices, and several processes, give one device's results."""

import os
import socket
import subprocess

import pytest

from tests.support import COMMAND, records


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


@pytest.mark.core
def test_more_devices_than_inputs(arguments):
    subprocess.run(arguments, env=on_cpus(8), check=True)
    assert_same_results()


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
