"""The command, as a user runs it."""

import importlib
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cpsbs_jax
from cpsbs_jax.cli import flags as cli_flags
from cpsbs_jax.cli.common import ModelFlags
from cpsbs_jax.cli.main import COMMANDS
from cpsbs_jax.engines.flax import compiled
from tests.support import COMMAND, records


@pytest.fixture
def small(tiny_folder):
    return f"--model={tiny_folder}", "--input=src", "--k=3", "--max_new_tokens=4"


def test_help_lists_every_commands_flags(cpsbs):
    status, out, _ = cpsbs("--help")
    assert status == 0 and all(f"cpsbs {name}:" in out for name in COMMANDS)
    status, out, _ = cpsbs("score", "--help")
    assert status == 0 and "--targets" in out and "--method" not in out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_an_example_that_parses_and_the_common_flags(cpsbs, name):
    command, out = importlib.import_module(f"cpsbs_jax.cli.{name}"), cpsbs(name, "--help")[1]
    _, example, common, *groups = out.split("\n\n")
    assert command.EXAMPLE in example and len(command.COMMON) <= 8 and groups
    assert re.findall(r"^  --(\w+)", common, re.M) == list(command.COMMON)
    every = {flag for kind in command.FLAGS for flag in kind.options()}
    assert sorted(re.findall(r"^  --(\w+)", out, re.M)) == sorted(every)
    cli_flags.parse(command.FLAGS, shlex.split(command.EXAMPLE.replace("\\\n", ""))[2:])


@pytest.mark.core
def test_sample_writes_the_librarys_records(cpsbs, small, tiny_model):
    status, out, err = cpsbs("sample", *small, "--output=out", "--text_output=best")
    found = records("out")
    assert (status, out) == (0, "") and err.count("cut at the limit of max_new_tokens") == 1
    assert [(r["format"], r["line"], r["repeat"]) for r in found] == [
        (1, n, 0) for n in (1, 2, 3, 4)
    ]
    assert [len(r["hypotheses"]) for r in found] == [3, 0, 3, 3]
    with pytest.warns(UserWarning, match="cut at the limit"):
        expected = cpsbs_jax.sample(tiny_model, [r["source"] for r in found], k=3, max_new_tokens=4)
    assert cpsbs_jax.read_records("out") == expected
    assert Path("best").read_text().split("\n") == [sample.best for sample in expected] + [""]
    notes = json.loads(Path("out.run.json").read_text())
    assert notes["complete"] and notes["settings"]["k"] == 3 and "jax" in notes["versions"]


def test_score_reads_standard_input(cpsbs, tiny_folder, tiny_model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\r\n\r\nb\r\nc")))
    _, out, _ = cpsbs("score", f"--model={tiny_folder}", "--input=-", "--targets=ref", "--output=-")
    expected = cpsbs_jax.score(tiny_model, ["a", "", "b", "c"], ["b c d", "", "e f g h", "i j"])
    assert [json.loads(line)["log_prob"] for line in out.splitlines()] == [
        s.log_prob for s in expected
    ]


def test_estimate_keeps_blank_lines_out_of_the_corpus_mean(cpsbs, small):
    Path("mine.py").write_text("def words(text, references):\n    return [len(references), 2]\n")
    flags = "--references=ref,src", "--metric=bleu,mine:words", "--repeats=4"
    assert cpsbs("estimate", *small, *flags, "--output=out")[0] == 0
    bleu = [r["estimate"] for r in records("out") if r["metric"] == "bleu"]
    notes = json.loads(Path("out.run.json").read_text())
    assert bleu.pop(1) is None and notes["signatures"]["bleu"].startswith("nrefs:2|")
    means = [mean["estimate"] for mean in notes["corpus_means"]]
    assert means == [pytest.approx(np.mean(bleu)), pytest.approx([2, 2], abs=1e-4)]
    table = cpsbs("estimate", *small, *flags)[1].splitlines()
    assert table[-3].split()[:5] == ["mean", "pivotal", "ht", "bleu", f"{means[0]:.4f}"]
    assert "one repeat gives no" in cpsbs("estimate", *small, "--method=sbs", "--repeats=1")[2]


def test_mbr_from_a_saved_file_equals_mbr_from_the_input(cpsbs, small):
    cpsbs("sample", *small, "--output=samples")
    cpsbs("mbr", "--samples=samples", "--output=saved", "--top=2")
    _, out, _ = cpsbs("mbr", *small, "--output=fresh", "--top=2", "--text_output=-")
    assert records("saved") == records("fresh") and records("saved")[1]["expected_utility"] is None
    assert out.split("\n") == [record["text"] for record in records("saved")] + [""]
    assert cpsbs("rescore", "--samples=samples", small[0], "--output=ranked")[0] == 0
    assert [record["line"] for record in records("ranked")] == [1, 2, 3, 4]


def test_beam_results_are_candidates_and_not_pseudo_references(cpsbs, small):
    search = ["--method=beam", "--k=3", "--length_penalty=1", "--repeats=1"]
    choosing = ["--top=99", "--aggregate"]
    cpsbs("sample", *small, "--temperature=2", "--output=samples")
    cpsbs("sample", *small, *search, "--output=beams")
    Path("both").write_text(Path("samples").read_text() + Path("beams").read_text())
    cpsbs("mbr", "--samples=both", "--pseudo_references=samples", *choosing, "--output=saved")
    cpsbs("mbr", "--samples=samples", *choosing, "--output=alone")
    cpsbs("mbr", *small, "--temperature=2", "--beam_candidates=3", *choosing, "--output=fresh")
    assert records("fresh") == records("saved") != records("alone")
    assert "nothing with --samples" in cpsbs("mbr", "--samples=samples", "--beam_candidates=3")[2]
    assert "chrf or bleu" in cpsbs("mbr", "--samples=samples", "--aggregate", "--utility=f1")[2]


def test_text_cannot_steer_the_terminal_or_add_a_line(cpsbs):
    hypothesis = {"text": "a\x1b[2J\nb\u2028c", "tokens": [1], "finished": True}
    hypothesis |= dict.fromkeys(["log_prob", "model_log_prob", "log_weight"], 0.0)
    sample = {"format": 1, "line": 2, "repeat": 0, "source": "x", "method": "cpsbs"}
    Path("samples").write_text(json.dumps(sample | {"hypotheses": [hypothesis]}))
    _, out, _ = cpsbs("mbr", "--samples=samples", "--text_output=best")
    assert out.splitlines()[1].endswith(r"a\x1b[2J\nb\u2028c")
    assert Path("best").read_text() == "\na\x1b[2J b c\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sample --input=missing", "missing"),
        ("sample --model=./no/such/folder", "no/such/folder"),
        ("sample --k=0", "k must be"),
        ("sample --k=many", "--k"),
        ("sample --temperature=0", "temperature must be"),
        ("sample --temperature=nan", "temperature must be"),
        ("sample --temprature=1", "temprature"),
        ("sample extra", "'extra' is not a flag"),
        ("sample --method=best", "no method 'best'"),
        ("sample --length_penalty=1", "void a sampler's weights"),
        ("sample --method=sbs --prune_mass=0.9", "void a sampler's weights"),
        ("sample --max_new_tokens=40000", "at most 32,768"),
        ("sample --k=1000 --max_new_tokens=4000 --memory_gb=0.6", "limit (memory_gb)"),
        ("sample --input=long", "line 2 has 40,001 tokens; the limit is 32,768"),
        ("sample --model_shards=3", "must divide the number of devices"),
        ("sample --output=./src", "would write over src"),
        ("sample --output=link", "would write over src"),
        ("sample --output=no/out", "folder does not exist"),
        ("estimate --references=long", "src has 4 lines, but long has 2"),
        ("estimate --metric=bleu", "needs references"),
        ("estimate --metric=absent:f", "cannot import absent:f"),
        ("estimate --method=beam", "gives no estimate"),
        ("estimate --estimator=hindsight", "for cpsbs alone"),
        ("mbr --input= --samples=src", "does nothing with --samples"),
        ("train --references=ref", "is a file"),
        ("decode", "expected a command"),
    ],
)
def test_bad_input_gets_one_line_and_harms_nothing(cpsbs, small, arguments, cause):
    Path("out").write_text("precious")
    Path("long").write_text("a\n" + "b " * 40_000)
    Path("link").symlink_to("src")
    command, *flags = arguments.split()
    status, _, err = cpsbs(command, *small, "--output=out", *flags)
    assert status == 1 and len(err.splitlines()) == 1 and cause in err
    assert Path("out").read_text() == "precious" and Path("src").read_text().startswith("a b c")


@pytest.mark.parametrize("command", ["sample", "estimate", "mbr"])
def test_an_empty_input_gives_no_records_and_a_warning(cpsbs, small, command):
    Path("src").write_text("")
    assert cpsbs(command, *small, "--output=out") == (0, "", "warning: the input is empty\n")
    assert records("out") == []


def test_a_flag_file_reads_as_any_text_file(tmp_path):
    outer, inner = tmp_path / "outer", tmp_path / "inner"
    inner.write_bytes("\ufeff--prefix=é \r\n".encode())
    outer.write_bytes(f"\ufeff# note\r\n\r\n--model=a\r\n--flagfile={inner}".encode())
    (found,) = cli_flags.parse([ModelFlags], ["--flagfile", str(outer), "--model=b"])
    assert (found.model, found.prefix) == ("b", "é")
    for data, cause in ((b"--prefix=\xe9", "save it as UTF-8"), (outer.read_bytes(), "itself")):
        inner.write_bytes(data)
        with pytest.raises(ValueError, match=f"inner.*{cause}"):
            cli_flags.parse([ModelFlags], [f"--flagfile={outer}"])


@pytest.mark.parametrize("arguments", [["--flagfile"], ["--flagfile=", "--model=a"]])
def test_a_flag_file_must_be_named(arguments):
    with pytest.raises(ValueError, match="--flagfile needs a file"):
        cli_flags.parse([ModelFlags], arguments)


def test_nan_logits_leave_an_existing_output_as_it_was(cpsbs, small, tiny_folder):
    weights = shutil.copytree(tiny_folder, Path("broken")) / "model.safetensors"
    save_file(
        load_file(weights) | {"decoder.final_layer_norm.weight": np.full(16, np.nan)}, weights
    )
    Path("out").write_text("precious")
    status, _, err = cpsbs("sample", *small, "--model=broken", "--output=out", "--overwrite")
    assert status == 1 and "NaN" in err and Path("out").read_text() == "precious"


@pytest.mark.parametrize("command", ["sample", "estimate"])
def test_a_run_cut_anywhere_resumes_to_the_same_bytes(cpsbs, small, command):
    arguments = command, *small, "--repeats=4", "--output=out"
    _, _, warnings = cpsbs(*arguments)
    whole, notes = Path("out").read_bytes(), json.loads(Path("out.run.json").read_text())
    for size in (0, 20, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        os.truncate("out", size)
        status, out, err = cpsbs(*arguments)
        assert (status, out) == (0, "") and err.endswith(warnings)
        assert ("nothing was run" in err) == (size == len(whole)) == (err != warnings)
        resumed = json.loads(Path("out.run.json").read_text())
        assert Path("out").read_bytes() == whole
        # The notes count all the work that was done, so what was lost may count twice.
        assert resumed["model_rows"] >= notes["model_rows"]
        assert resumed | {"model_rows": 0} == notes | {"model_rows": 0}
    assert "its seed was 0 and is now 1" in cpsbs(*arguments, "--seed=1")[2]
    Path("src").write_text("a b d\n\nd e f g\nh i\n")
    assert "its input has changed" in cpsbs(*arguments)[2]
    assert Path("out").read_bytes() == whole


@pytest.mark.slow
def test_a_full_disk_spares_the_old_output_and_the_run_resumes(cpsbs, small):
    Path("src").write_text("a b c\n" * 12)
    cpsbs("sample", *small, "--output=whole")
    Path("out").write_text("precious")
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *COMMAND]
    done = subprocess.run(
        [*limited, "sample", *small, "--output=out", "--overwrite"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "too large" in done.stderr and "Traceback" not in done.stderr
    assert Path("out").read_text() == "precious" and Path("out.partial").stat().st_size > 0
    assert cpsbs("sample", *small, "--output=out")[0] == 0
    assert Path("out").read_bytes() == Path("whole").read_bytes()
    assert not list(Path().glob("*partial*"))


@pytest.mark.parametrize("end", ["interrupt", "closed pipe"])
def test_an_interrupt_and_a_closed_pipe_end_quietly(cpsbs, small, end):
    Path("src").write_text("a b c\n" * 3000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell starts a background job with interrupts ignored, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([*COMMAND, "sample", *small, "--batch_size=4"], **pipes) as run:
        assert b"log_prob" in run.stdout.readline()
        run.send_signal(signal.SIGINT) if end == "interrupt" else run.stdout.close()
        assert run.wait() == (-signal.SIGINT if end == "interrupt" else 141)
        assert run.stderr.read() == b""


def test_a_sweep_of_temperatures_compiles_nothing(cpsbs, small):
    cpsbs("sample", *small)
    programs = compiled.advance.jitted._cache_size()
    for flag in ("--temperature=0.3", "--temperature=2", "--seed=9"):
        assert cpsbs("sample", *small, flag)[0] == 0
    assert compiled.advance.jitted._cache_size() == programs
