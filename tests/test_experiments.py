import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from sacrebleu import DATASETS

from cpsbs_jax.cli import flags
from experiments.__main__ import launch
from experiments.folder import DATA_FLAGS, Folder
from experiments.lab import Lab
from experiments.mbr_settings import WIDTH
from experiments.settings import Places, Settings
from experiments.tables import where
from experiments.usage import refuse_unused, unused
from tests.support import ROOT, records

SMOKE = sorted(path.stem for path in ROOT.glob("configs/*smoke*.flags"))
AXES = ("temperature", "k", "step")
RESULTS = sorted(path.name for path in ROOT.glob("results/*") if path.is_dir())


def config(name):
    return f"--flagfile={ROOT / 'configs' / name}.flags"


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOKE)
def test_smoke_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch([config(name)])
    assert Folder(f"runs/{name}").read_summary()
    assert Path(f"runs/{name}/figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_results(tmp_path):
    arguments = [
        config("rmse_smoke"),
        "--temperatures=" + ",".join(str(t / 10) for t in range(1, 21)),
    ]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    launch([*arguments, f"--output={whole}"])
    command = [sys.executable, "-m", "experiments", *arguments, f"--output={killed}"]
    with subprocess.Popen(command, cwd=ROOT) as run:
        while run.poll() is None and not any(
            p.stat().st_size for p in killed.glob("records.jsonl")
        ):
            time.sleep(0.001)
        run.kill()
    assert 0 < len(records(killed / "records.jsonl")) < 40
    with (killed / "records.jsonl").open("a") as file:
        file.write('{"method": "piv')
    with pytest.raises(ValueError, match="its repeats was 4 and is now 5"):
        launch([*arguments, f"--output={killed}", "--repeats=5"])
    launch([*arguments, f"--output={killed}"])
    for name in ("records.jsonl", "summary.csv"):
        assert (killed / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.core
def test_a_test_set_comes_through_sacrebleus_loader(tmp_path, monkeypatch):
    monkeypatch.setattr(DATASETS["wmt14"], "_outdir", str(tmp_path))
    for field in DATASETS["wmt14"].fieldnames("en-fr"):
        (tmp_path / f"wmt14.en-fr.{field}").write_text(f"{field} 1\n{field} 2\n{field} 3\n")
    lab = Lab(Settings(lines=["3", "1-2"]), Places())
    assert (lab.sources[:2], lab.references[0]) == (["src 3", "src 1"], ["ref 3"])
    with pytest.raises(ValueError, match="lines 1 to 3"):
        print(Lab(Settings(lines=["4"]), Places()).rows)


def test_a_runs_notes_name_the_data_that_it_read(tmp_path):
    (tmp_path / "own.en").write_text("a b\nc d e f\ng h\n")
    (tmp_path / "own.fr").write_text("b c\nd e f g\nh i\n")
    files = f"--input={tmp_path}/own.en", f"--references={tmp_path}/own.fr"
    launch(
        [config("mbr_smoke"), *files, "--lines=1-3", "--max_words=2", f"--output={tmp_path}/run"]
    )
    notes = (tmp_path / "run" / "run.json").read_text()
    assert json.loads(notes)["data"] == {
        "input": "own.en",
        "references": ["own.fr"],
        "lines": [1, 3],
    }
    assert "wmt14" not in notes


@pytest.mark.parametrize(
    ("name", "flag", "cause"),
    [
        ("inclusion_smoke", "--model=no-such-model", "does not use --model"),
        ("inclusion_smoke", "--input=src", "does not use --input"),
        ("coverage_smoke", "--ks=2,3", "one value of --ks"),
        ("rmse_smoke", "--losses=likelihood", "does not use --losses"),
    ],
)
def test_a_flag_that_an_experiment_does_not_use_is_refused(name, flag, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        launch([config(name), flag, f"--output={tmp_path}/run"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.flags")), ids=lambda path: path.stem)
def test_a_config_names_only_flags_that_its_experiment_uses(path):
    settings, places = flags.parse([Settings, Places], [config(path.stem)])
    refuse_unused(settings, places)
    assert not settings.given & unused(settings)


def test_the_example_flags_choose_what_the_experiment_measures(cpsbs, tiny_folder):
    Path("src").write_text("a b c\nd e f g\n")
    Path("ref").write_text("b c d\ne f g h\n")
    shared = f"--model={tiny_folder}", "--input=src", "--max_new_tokens=4"
    cpsbs("mbr", f"--flagfile={ROOT / 'examples/mbr.flags'}", *shared, "--output=chosen")
    launch([config("mbr_test"), *shared, "--references=ref", "--lines=1-2", "--output=run"])
    _, measured = records("run/records.jsonl")
    (choice,) = where(measured["choices"], candidates="with_beam", utility="aggregate")
    assert choice["texts"] == [record["text"] for record in records("chosen")]
    used = json.loads(Path("chosen.run.json").read_text())["settings"]
    assert all(used[name] == measured[name] for name in ("method", "k", "temperature"))
    assert (used["epsilon"], used["beam_candidates"], used["aggregate"]) == (None, WIDTH, True)


@pytest.mark.parametrize("name", RESULTS)
def test_each_committed_figure_comes_from_its_config_and_summary(name, tmp_path):
    settings, _ = flags.parse([Settings, Places], [config(name)])
    folder = Folder(shutil.copytree(ROOT / "results" / name, tmp_path / name))
    for field, value in settings.values().items():
        value = list(value) if isinstance(value, tuple) else value
        # A setting that a run predates was off.
        is_free = field in {*DATA_FLAGS, *unused(settings)}
        assert is_free or folder.settings.get(field, value and "absent") == value

    def redrawn():
        (folder.path / "figure.png").unlink()
        launch([f"--output={folder.path}", "--redraw"])
        return (folder.path / "figure.png").read_bytes()

    def moved(row, factor):
        return {
            n: v * factor if isinstance(v, float) and n not in AXES else v for n, v in row.items()
        }

    before = redrawn()
    folder.write_summary([moved(row, 2 + i % 3) for i, row in enumerate(folder.read_summary())])
    assert redrawn() != before
