"""A user's metric that hangs, crashes, prints, loads slowly or takes other arguments."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.saved import refusal, succeed, write_run
from tests.support import COMMAND, ROOT


def metric(body, top=""):
    """Writes f(text, references), and gives the flag that names it."""
    imports = "import ctypes, functools, os, subprocess, sys, time"
    Path("mine.py").write_text(f"{imports}\n{top}\ndef f(text, references):\n    {body}\n")
    return "--metric=mine:f"


@pytest.mark.parametrize("crash", ["os._exit(0)", "os.kill(os.getpid(), 9)", "sys.exit()"])
def test_an_output_that_crashes_a_worker_counts_as_a_timeout(cpsbs, crash):
    flags = write_run([("a", "a"), ({"a": 0.5, "bad": 0.5}, "a"), ("a", "a")])
    crashing = metric(f"return {crash} if text == 'bad' else 1")
    records = succeed(cpsbs, "answers", *flags, crashing, "--workers=2")
    assert [record.get("timed_out") for record in records] == [None, 1, None]


@pytest.mark.parametrize("flag", ["--workers=1", "--metric_timeout=60"])
def test_with_either_flag_a_metric_runs_in_another_process(cpsbs, flag):
    elsewhere = metric(f"return os.getpid() != {os.getpid()}")
    (record,) = succeed(cpsbs, "answers", *write_run([("a", "a")]), elsewhere, flag)
    assert record["correct"]["estimate"] == pytest.approx(1)


@pytest.mark.parametrize("failure", ["os._exit(3)", "1 / 0"])
def test_a_metric_that_cannot_load_in_a_worker_is_an_error(cpsbs, failure):
    failing = metric("return 1", top=f"os.getpid() == {os.getpid()} or {failure}")
    flags = *write_run([("a", "a")]), failing, "--workers=2"
    assert "cannot be loaded in a worker" in refusal(cpsbs, "answers", *flags)


@pytest.mark.parametrize("top", ["load()", ""], ids=["on_import", "on_the_first_call"])
def test_loading_is_not_timed(cpsbs, top):
    load = "load = functools.cache(lambda: time.sleep(1.5))"
    slow = metric("return load() or 1", top=f"{load}\n{top}")
    flags = write_run([("a", "a"), ("b", "b")])
    records = succeed(cpsbs, "answers", *flags, slow, "--metric_timeout=1")
    assert [record.get("timed_out") for record in records] == [None, None]


def test_a_vector_metric_goes_on_after_a_timeout(cpsbs):
    hanging = metric("return time.sleep(600) if text == 'slow' else [1, 2]")
    flags = write_run([("a", "a"), ("slow", "a"), ({"a": 0.5, "slow": 0.5}, "a"), ("a", "a")])
    records = succeed(cpsbs, "estimate", *flags, hanging, "--metric_timeout=0.5")
    assert [record.get("timed_out") for record in records] == [None, 1, 1, None]
    assert records[-1]["estimate"] == pytest.approx([1, 2])


@pytest.mark.parametrize("flags", [(), ("--workers=1",)])
def test_what_a_metric_prints_is_not_among_the_records(cpsbs, flags):
    ways = "print('one')", "os.write(1, b'two')", "os.system('echo three')"
    printing = metric(f"{'; '.join(ways)}; return 1", top="print('four')")
    status, out, err = cpsbs("answers", *write_run([("a", "a")]), printing, "--output=-", *flags)
    assert status == 0 and [json.loads(line)["line"] for line in out.splitlines()] == [1]
    assert all(word in err for word in ("one", "two", "three", "four"))


@pytest.mark.parametrize("parameters", ["text", "a, b, c", "prompts, completions, **more"])
def test_another_signature_is_told_the_one_that_is_needed(cpsbs, parameters):
    Path("mine.py").write_text(f"def f({parameters}):\n    return [1.0]\n")
    message = refusal(cpsbs, "estimate", *write_run([("a", "a")]), "--metric=mine:f")
    assert f"takes ({parameters})" in message and "must take (text, references)" in message


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ctrl_c_ends_the_workers_and_their_children(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    child = "subprocess.Popen(['sleep', '100'], start_new_session=True)"
    # This sleep keeps the interpreter's lock, as a regex that hangs does.
    hanging = metric(f"{child}; open('begun', 'w'); ctypes.PyDLL(None).sleep(100)")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    command = subprocess.Popen(
        [*COMMAND, "answers", *write_run([("a", "a")]), hanging, "--workers=2"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    signal.signal(signal.SIGINT, handler)
    started = []
    try:
        assert eventually(Path("begun").exists)
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(signal.SIGINT)
        assert command.wait() == -signal.SIGINT and len(started) >= 2
        assert eventually(lambda: all(map(has_ended, started)))
    finally:
        command.kill()
        for process in (process for process in started if not has_ended(process)):
            process.kill()
