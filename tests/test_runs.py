"""Runs that are doubled, killed, resumed, large, or given what they cannot use."""

import dataclasses
import gc
import json
import lzma
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.engines.flax.engine import FlaxEngine
from tests.support import COMMAND, records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def small(tiny_folder):
    return f"--model={tiny_folder}", "--input=src", "--k=3", "--max_new_tokens=4"


def notes(name):
    return json.loads(Path(f"{name}.run.json").read_text())


def cut(name):
    whole = Path(name).read_bytes()
    os.truncate(name, len(whole) // 2)
    return whole


def write_samples(texts):
    figures = dict.fromkeys(
        ["log_prob", "model_log_prob", "log_weight"], -float(np.log(len(texts)))
    )
    hypotheses = [{"text": text, "tokens": [1], "finished": True} | figures for text in texts]
    sample = {"format": 1, "line": 1, "repeat": 0, "source": "x", "method": "cpsbs"}
    Path("samples").write_text(json.dumps(sample | {"hypotheses": hypotheses}))


def peak_bytes(call):
    tracemalloc.start()
    try:
        assert call()[0] == 0
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_second_run_is_refused_and_a_killed_one_is_not_in_the_way(cpsbs, small):
    Path("src").write_text("a b c\n" * 1000)
    command = "sample", *small, "--batch_size=4", "--output=out"
    with subprocess.Popen([*COMMAND, *command]) as first:
        try:
            while first.poll() is None and not any(p.stat().st_size for p in Path().glob("out")):
                time.sleep(0.001)
            first.send_signal(signal.SIGSTOP)
            status, _, err = cpsbs(*command)
        finally:
            first.kill()
    assert status == 1 and "another run is writing" in err
    assert cpsbs(*command)[0] == 0
    assert [record["line"] for record in records("out")] == list(range(1, 1001))
    assert not list(Path().glob(".*lock"))


@pytest.mark.parametrize("edited", ["measure.py", "measure_parts.py"])
def test_an_edited_metric_does_not_resume(cpsbs, small, edited):
    Path("measure_parts.py").write_text("def size(text):\n    return len(text)\n")
    Path("measure.py").write_text(
        "from measure_parts import size\ndef f(text, _):\n    return size(text)\n"
    )
    command = "estimate", *small, "--repeats=4", "--metric=measure:f", "--output=out"
    assert cpsbs(*command)[0] == 0
    cut("out")
    Path(edited).write_text(Path(edited).read_text().replace("return", "return 2 *"))
    assert "its metric has changed" in cpsbs(*command)[2]


def test_an_option_that_the_stored_run_predates_must_be_as_it_behaved(cpsbs, small):
    command = "sample", *small, "--method=pivotal", "--output=out"
    cpsbs(*command)
    old = notes("out")
    del old["edition"], old["settings"]["stratify"], old["settings"]["cut"]
    Path("out.run.json").write_text(json.dumps(old))
    for flag in ("--nostratify", "--cut=wrong"):
        assert "cannot go on" in cpsbs(*command, flag)[2]
    assert cpsbs(*command)[0] == 0


def test_a_run_resumes_in_less_memory(cpsbs, small):
    cpsbs("sample", *small, "--output=out")
    before = [[h["tokens"] for h in record["hypotheses"]] for record in records("out")]
    cut("out")
    assert cpsbs("sample", *small, "--output=out", "--batch_size=1", "--memory_gb=2")[0] == 0
    assert [[h["tokens"] for h in record["hypotheses"]] for record in records("out")] == before


@pytest.mark.slow
def test_unusable_weights_are_named_everywhere(cpsbs, small):
    flags = *small, "--method=cpsbs", "--max_new_tokens=250", "--temperature=0.3"
    for command in ("sample", "mbr", "estimate"):
        _, _, err = cpsbs(command, *flags, f"--output={command}")
        assert "unusable; use the method pivotal" in err
    (mean,) = notes("estimate")["corpus_means"]
    assert "unusable_weights" in mean["warnings"]
    assert mean["unfinished"] == sum(record["unfinished"] for record in records("estimate")) > 0


def test_each_component_of_a_vector_is_treated_as_a_scalar(tiny_model):
    def length(text, _):
        return len(text)

    def both(text, _):
        return [len(text), 0]

    alone, vector = cpsbs_jax.estimate(
        tiny_model, ["a b c"], metric=[length, both], k=3, max_new_tokens=4
    )
    for record in (vector, *cpsbs_jax.corpus_means([vector])):
        (low, other_low), (high, other_high) = record.interval
        assert [low, high] == pytest.approx(alone.interval) and other_low < other_high


def test_a_vector_whose_length_changes_fails_at_that_line(cpsbs, small):
    Path("ragged.py").write_text("def f(text, references, source):\n    return [1] * len(source)\n")
    status, _, err = cpsbs("estimate", *small, "--repeats=4", "--metric=ragged:f", "--output=out")
    assert status == 1 and "line 3" in err and [r["line"] for r in records("out")] == [1, 2]


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("fails", "1 / 0"),
        ("number", "f = 3"),
        ("mapping", "def f(text, references):\n    return {'a': 1}"),
        ("nothing", "def f(text, references):\n    pass"),
    ],
)
@pytest.mark.parametrize("command", ["estimate --repeats=4 --metric", "mbr --utility"])
def test_a_broken_metric_gets_one_line(cpsbs, small, command, module, code):
    Path(f"{module}.py").write_text(code)
    name, *flags = f"{command}={module}:f".split()
    status, _, err = cpsbs(name, *small, *flags)
    assert status == 1 and len(err.splitlines()) == 1


def test_deep_json_and_compressed_files_are_named(cpsbs, small):
    Path("deep").write_text("[" * 100_000)
    Path("src.xz").write_bytes(lzma.compress(b"a b\n"))
    assert "nested too deeply" in cpsbs("mbr", "--samples=deep")[2]
    assert "is compressed" in cpsbs("sample", *small, "--input=src.xz")[2]


@pytest.mark.parametrize("flag", ["--text_output=/dev/stdout", "--output=-"])
def test_standard_output_gets_no_steering_characters(cpsbs, flag):
    write_samples(["a\x1b[2J\u202eb"])
    _, out, _ = cpsbs("mbr", "--samples=samples", flag)
    assert "\\u202eb" in out and not {"\x1b", "\u202e"} & set(out)


@pytest.mark.optimised
@pytest.mark.slow
def test_memory_does_not_grow_with_the_repeats(cpsbs, small):
    Path("src").write_text("a b c\n")

    def sample(repeats):
        return cpsbs(
            "sample",
            *small,
            "--method=ancestral",
            "--k=1",
            "--max_new_tokens=128",
            "--top_k=2",
            "--stop=l",
            "--stop=k",
            f"--repeats={repeats}",
            f"--output=out{repeats}",
        )

    sample(4096)
    fewer, more = (peak_bytes(lambda n=n: sample(n)) for n in (8192, 24_576))
    assert more < 1.5 * fewer
    assert [record["repeat"] for record in records("out24576")] == list(range(24_576))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("estimate", {"k": 3, "method": "cpsbs", "estimator": "hindsight", "repeats": 2}),
        ("estimate", {"budget": 8, "references": ["b c"], "metric": "bleu", "target_error": 9.0}),
        ("answers", {"budget": 8}),
        ("answers", {"budget": 8, "references": ["b"], "corpus_error": 0.5}),
    ],
)
def test_a_call_frees_its_cache_without_the_garbage_collector(tiny_model, call, options):
    def runners():
        return [each for each in gc.get_objects() if type(each) is FlaxEngine]

    gc.collect()
    before = runners()
    gc.disable()
    try:
        getattr(cpsbs_jax, call)(model=tiny_model, sources=["a b c"], max_new_tokens=4, **options)
        assert runners() == before
    finally:
        gc.enable()


def test_the_memory_of_mbr_grows_linearly(cpsbs):
    write_samples([f"text {i}" for i in range(2000)])
    # One float64 for each pair and n-gram order would be 190 MB.
    assert peak_bytes(lambda: cpsbs("mbr", "--samples=samples")) < 100e6


def test_long_prompts_are_read_one_at_a_time(tiny_model):
    import jax

    from cpsbs_jax.strategies import BeamSearch

    prompts, keys = (
        tiny_model.prompts(["a " * 4000] * 4),
        jax.random.split(jax.random.key(0), (4, 1)),
    )
    program = cpsbs_jax.decode.lower(
        tiny_model.decoder, tiny_model.params, prompts, keys, BeamSearch(2), max_new_tokens=2
    )
    assert (
        program.compile().memory_analysis().temp_size_in_bytes
        < 2 * tiny_model.network.attention_bytes(4096)
    )


def test_training_past_the_memory_setting_is_refused(cpsbs, small):
    status, _, err = cpsbs("train", *small, "--references=ref", "--output=run", "--memory_gb=0.6")
    assert status == 1 and "training on sequences" in err and "limit (memory_gb)" in err


@pytest.mark.parametrize("file", ["a/memory.max", "memory/a/b/memory.limit_in_bytes"])
def test_a_containers_memory_limit_holds(cpsbs, small, monkeypatch, tmp_path, file):
    Path("own").write_text("0::/a/b\n")
    Path("memory.max").write_text("max\n")
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("500000000\n")
    monkeypatch.setattr("cpsbs_jax.engines.memory._OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("cpsbs_jax.engines.memory._GROUPS", tmp_path)
    assert "the limit (memory_gb) is 0.4 GB" in cpsbs("sample", *small)[2]


@pytest.mark.slow
def test_a_damaged_compilation_cache_mends_itself(cpsbs, small):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [*COMMAND, "score", *small[:2], "--targets=ref"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    (entry,) = Path("cache").glob("jit__log_probs*-cache")
    os.truncate(entry, 100)
    again = subprocess.run(command, env=environment, check=True, capture_output=True)
    assert b"Warning" not in again.stderr and entry.stat().st_size > 100


@pytest.mark.slow
def test_the_compilation_cache_is_bounded_and_outlives_an_undated_entry(tmp_path):
    folder = tmp_path / "cpsbs_jax"
    folder.mkdir()
    (folder / "older-cache").write_bytes(b"x")
    environment = {n: v for n, v in os.environ.items() if n != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    code = (
        "import jax; from cpsbs_jax.cli import compile_cache as cache; cache.MAX_BYTES = 20_000;"
        "cache.set_up(); [jax.jit(jax.numpy.cumsum)(jax.numpy.ones(n)) for n in range(1, 12)]"
    )
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    sizes = [entry.stat().st_size for entry in folder.glob("jit*-cache")]
    assert done.returncode == 0 and b"Warning" not in done.stderr
    assert 0 < len(sizes) < 11 and sum(sizes) <= 20_000


@pytest.mark.slow
def test_a_long_input_is_read_in_blocks_to_the_same_effect(tiny_model, monkeypatch):
    pair = ["a b c " * 400], ["b c d " * 400]
    (in_blocks,) = cpsbs_jax.score(tiny_model, *pair)
    monkeypatch.setattr("cpsbs_jax.models.transformer.QUERY_BLOCK", 4096)
    other = dataclasses.replace(tiny_model.decoder, eos_ids=(*tiny_model.eos_ids, 0))  # compiles
    (whole,) = cpsbs_jax.score(dataclasses.replace(tiny_model, decoder=other), *pair)
    assert in_blocks.log_prob == pytest.approx(whole.log_prob, rel=1e-5)


def test_a_call_from_python_resumes_the_commands_run_and_no_other(cpsbs, small, tiny_model):
    cpsbs("sample", *small, "--output=out")
    sources, whole = Path("src").read_text().splitlines(), cut("out")
    options = {"k": 3, "max_new_tokens": 4, "output": Path("out")}
    found = cpsbs_jax.sample(tiny_model, sources, **options)
    assert Path("out").read_bytes() == whole and found == cpsbs_jax.read_records("out")
    with pytest.raises(ValueError, match="its seed was 0 and is now 1"):
        cpsbs_jax.sample(tiny_model, sources, seed=1, **options)


def test_other_weights_in_memory_do_not_resume(tiny_model, tmp_path):
    def sample(scale):
        params = tiny_model.params | {"embedding": scale * tiny_model.params["embedding"]}
        model = cpsbs_jax.from_flax(tiny_model.decoder, params, tiny_model.tokenizer)
        options = {"k": 3, "max_new_tokens": 4, "output": tmp_path / "out"}
        return cpsbs_jax.sample(model, ["a b c", "", "d e f g", "h i"], **options)

    assert sample(1) == sample(1)
    with pytest.raises(ValueError, match="its revision was"):
        sample(2)


def test_a_repeated_flag_names_the_value_that_is_lost(cpsbs, small):
    assert "--seed=2 replaces --seed=1" in cpsbs("sample", *small, "--seed=1", "--seed=2")[2]
    Path("flags").write_text("--seed=1\n--stop=a")
    flags = "--flagfile=flags", "--seed=2", "--stop=b", "--output=out"
    assert "replaces" not in cpsbs("sample", *small, *flags)[2]
    assert notes("out")["settings"]["stop"] == "b"
