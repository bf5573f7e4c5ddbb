"""What each format version stored must keep opening. Add a folder for a new one; change none."""

import json
import os
import shutil
from pathlib import Path

import pytest

import cpsbs_jax
from cpsbs_jax.records.saved import Saved
from experiments.__main__ import launch
from tests.servers import Mock, Toy, serving
from tests.servers import flags as server_flags
from tests.support import ROOT, records

FORMATS = ROOT / "tests" / "fixtures" / "formats"
DECODING = "--model=model --input=src --k=3 --max_new_tokens=4"
COMMANDS = {
    "sample": DECODING,
    "estimate": f"{DECODING} --references=ref --repeats=4",
    "score": "--model=model --input=src --targets=ref",
    "mbr": "--samples=sample.jsonl",
    "rescore": "--model=model --samples=sample.jsonl",
}
TRAIN = "--model=model --input=src --references=ref --loss=likelihood --learning_rate=0.01"


@pytest.fixture(autouse=True)
def stored(cpsbs, tmp_path):
    shutil.copytree(FORMATS / "1", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_stored_output_resumes(cpsbs, command):
    output = Path(f"{command}.jsonl")
    before = records(output)
    os.truncate(output, output.stat().st_size - 5)
    assert cpsbs(command, *COMMANDS[command].split(), f"--output={output}")[0] == 0
    after = records(output)
    assert after[:-2] == before[:-2] and [r["line"] for r in after] == [r["line"] for r in before]


def test_stored_samples_are_read_whole():
    for sample, raw in zip(
        cpsbs_jax.read_records("sample.jsonl"), records("sample.jsonl"), strict=True
    ):
        stored = [cpsbs_jax.Hypothesis(**fields) for fields in raw.pop("hypotheses")]
        assert raw.pop("format") == 1 and stored == sample.hypotheses
        assert raw.items() <= vars(sample).items()


@pytest.mark.core
def test_a_stored_training_run_loads_and_resumes(cpsbs):
    before = cpsbs_jax.load("trained").params["embedding"]
    assert cpsbs("train", *TRAIN.split(), "--output=trained", "--steps=21")[0] == 0
    assert [entry["step"] for entry in records("trained/log.jsonl")] == list(range(1, 22))
    assert 0 < abs(cpsbs_jax.load("trained").params["embedding"] - before).max() < 0.03


def test_a_stored_experiment_is_summarised_again():
    summary = Path("experiment/summary.csv").read_text()
    Path("experiment/summary.csv").unlink()
    launch([f"--flagfile={ROOT}/configs/gradients_smoke.flags", "--output=experiment"])
    assert Path("experiment/summary.csv").read_text() == summary


def test_an_older_releases_coverage_is_not_mixed_with_todays():
    flags = f"--flagfile={ROOT}/configs/coverage_smoke.flags", "--temperatures=1", "--output=run"
    launch(flags)
    notes, cells = Path("run/run.json"), Path("run/records.jsonl")
    todays = cells.read_text()
    older = todays.replace("held", "missed")
    stored = json.loads(notes.read_text())
    del stored["edition"]  # as 0.3 wrote it, whose intervals were made in another way
    stored["versions"]["cpsbs-jax"] = "0.3.0"
    notes.write_text(json.dumps(stored))
    cells.write_text(older)
    launch(flags)
    assert cells.read_text() == older != todays  # a finished run stays as it is
    begun = older.splitlines(keepends=True)[0]
    cells.write_text(begun)
    launch(flags)
    assert cells.read_text() == todays and Path("run/records.jsonl.old").read_text() == begun
    assert "edition" in json.loads(notes.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"line": 3', '"line": "3"', "line is '3', not a finite number"),
        ('"log_weight"', '"log_weight": NaN, "was"', "log_weight is nan"),
    ],
)
def test_an_edited_or_later_record_is_refused_by_its_field(cpsbs, old, new, message):
    Path("edited").write_text(Path("sample.jsonl").read_text().replace(old, new))
    assert message in cpsbs("mbr", "--samples=edited")[2]


def test_a_resumed_run_says_from_which_line_it_is_corrected(cpsbs):
    first, *rest = Path("sample.jsonl").read_text().splitlines(keepends=True)
    Path("sample.jsonl").write_text(first)
    notes = json.loads(Path("sample.jsonl.run.json").read_text())
    notes["settings"]["stop"] = "c"  # All that the first release kept of the two.
    Path("sample.jsonl.run.json").write_text(json.dumps(notes))
    flags = *DECODING.split(), "--stop=b", "--stop=c", "--output=sample.jsonl"
    status, _, err = cpsbs("sample", *flags)
    assert status == 0 and "corrected from line 2 on: every stop string counts" in err
    assert len(records("sample.jsonl")) == 1 + len(rest)


def test_the_digest_of_samples_is_that_of_the_first_release():
    odd = Path("sample.jsonl").read_text().replace('"source": "', '"source": "\u202e\u2028\x7fé')
    Path("odd").write_text(odd, encoding="utf-8")
    assert (
        Saved("odd").digest(by_line=False)
        == "318f6f57a547ddd3bb9bc3ce13fe43debc40c9a4f37879cfc0763c6218076cb7"
    )


# Version 0.2 wrote these on the model and the files of 0.1's folder, and was cut off in each.
SECOND_RELEASE = {
    "answers": "answers --model=model --input=table.csv --input_field=q --references_field=gold "
    "--id_field=id --budget=32 --max_new_tokens=4096",
    "budget": "estimate --model=model --input=src --references=ref --metric=chrf --budget=32 "
    "--max_new_tokens=4096",
    "constrained": "sample --model=model --input=src --k=3 --max_new_tokens=4 --choices=a,b",
    "regraded": "answers --samples=constrained.whole --references=ref",
    "chosen": "mbr --model=model --input=src --k=3 --max_new_tokens=4 --top=2",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SECOND_RELEASE)
def test_an_interrupted_run_of_the_second_release_resumes(cpsbs, name):
    shutil.copytree(FORMATS / "1-edition-2", ".", dirs_exist_ok=True)
    whole, before = records(f"{name}.whole"), json.loads(Path(f"{name}.run.json").read_text())
    assert len(cpsbs_jax.read_records(f"{name}.whole")) == len(whole)
    status, _, err = cpsbs(*SECOND_RELEASE[name].split(), f"--output={name}")
    assert status == 0, err
    assert [r["line"] for r in records(name)] == [r["line"] for r in whole]
    after = json.loads(Path(f"{name}.run.json").read_text())
    assert after["complete"] and not before["complete"]
    if name in ("answers", "regraded"):  # one file never holds the figures of two graders
        assert Path(f"{name}.old").read_bytes() == (FORMATS / "1-edition-2" / name).read_bytes()
        assert all(
            record["metric"] == "exact_match" for record in records(name) if record["answers"]
        )
    if name in ("constrained", "chosen"):
        assert after["settings"]["method"] == "cpsbs"  # the default that it began with
    if after["settings"].get("budget"):  # it goes on as narrow as it began
        assert (after["settings"]["k"], after["settings"]["repeats"]) == (16, 2)


def test_a_stored_comparison_opens(cpsbs):
    (found, *_) = cpsbs_jax.read_records(FORMATS / "1-edition-2" / "comparison")
    assert (found.metric, found.difference) == ("correct", 0)


# Version 0.3 wrote these likewise.
WITH_GOLDS = "--model=model --input=table.csv --input_field=q --references_field=gold"
THIRD_RELEASE = {
    "pivotal": f"sample {DECODING} --repeats=2 --stop=c",
    "controlled": "estimate --model=model --input=src --references=ref --budget=8 "
    "--max_new_tokens=4",
    "kept": f"answers {WITH_GOLDS} --budget=8 --max_new_tokens=4",
    "corpus_error": f"answers {WITH_GOLDS} --corpus_error=0.1 --max_new_tokens=4",
    "own": "estimate --samples=pivotal.whole --metric=mine:reward",
    "pattern": f"sample {DECODING} --regex=.*c.*",
    "math": "answers --samples=pivotal.whole --references=ref --normalize=math",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", THIRD_RELEASE)
def test_an_interrupted_run_of_the_third_release_resumes(cpsbs, name):
    shutil.copytree(FORMATS / "1-edition-3", ".", dirs_exist_ok=True)
    begun, whole = Path(name).read_bytes(), records(f"{name}.whole")
    status, _, err = cpsbs(*THIRD_RELEASE[name].split(), f"--output={name}")
    assert status == 0, err
    after = records(name)
    assert [r["line"] for r in after] == [r["line"] for r in whole]
    if name in ("pattern", "math"):  # one file never holds two distributions, or two graders
        assert Path(f"{name}.old").read_bytes() == begun and f"{name}.old" in err
        return
    assert after[:-2] == whole[:-2] and not Path(f"{name}.old").exists()
    # What it draws now is what that release drew.
    last, stored = after[-1], whole[-1]
    if name == "pivotal":
        assert [h["tokens"] for h in last["hypotheses"]] == [
            h["tokens"] for h in stored["hypotheses"]
        ]
    else:
        estimates = [record.get("correct", record)["estimate"] for record in (last, stored)]
        assert estimates[0] == pytest.approx(estimates[1], rel=1e-3)
        likeliest = [[s["text"] for s in each.get("samples", ())][:2] for each in (last, stored)]
        # These two now spend their slots in another way, so the same distribution gets other draws.
        assert likeliest[0] == likeliest[1] or name in ("corpus_error", "kept")


def test_a_servers_job_of_the_third_release_opens_and_is_drawn_again(cpsbs):
    """Nothing in its notes shows that the server still holds the same model."""
    shutil.copytree(FORMATS / "1-edition-3-server", ".", dirs_exist_ok=True)
    begun, stored = Path("served").read_bytes(), cpsbs_jax.read_records("served.whole")
    with serving(Mock(Toy(), "vllm", "processed")) as url:
        status, _, err = cpsbs("sample", *server_flags("toy", url), "--k=4", "--output=served")
    assert status == 0 and Path("served.old").read_bytes() == begun, err
    again = cpsbs_jax.read_records("served")
    assert [[h.tokens for h in s.hypotheses] for s in again] == [
        [h.tokens for h in s.hypotheses] for s in stored
    ]
