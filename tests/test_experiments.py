import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from sacrebleu import DATASETS

from cpsbs_jax.cli import flags
from experiments import grpo
from experiments.__main__ import launch
from experiments.folder import DATA_FLAGS, Folder
from experiments.lab import Lab
from experiments.mbr_settings import WIDTH
from experiments.settings import Places, Settings
from experiments.tables import where
from experiments.usage import refuse_unused, unused
from tests.support import ROOT, records

SMOKE = sorted(path.stem for path in ROOT.glob("configs/*smoke*.flags"))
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
def test_each_committed_figure_comes_from_its_config_and_summary(name, tmp_path, monkeypatch):
    settings, _ = flags.parse([Settings, Places], [config(name)])
    folder = Folder(shutil.copytree(ROOT / "results" / name, tmp_path / name))
    for field, value in settings.values().items():
        value = list(value) if isinstance(value, tuple) else value
        # A setting that a run predates was off.
        is_free = field in {*DATA_FLAGS, *unused(settings)}
        assert is_free or folder.settings.get(field, value and "absent") == value

    drawn, save = [], Figure.savefig

    def keeping(figure, *arguments, **keywords):
        drawn.append(figure)
        save(figure, *arguments, **keywords)

    monkeypatch.setattr(Figure, "savefig", keeping)
    launch([f"--output={folder.path}", "--redraw"])
    rows = folder.read_summary()
    curves = [c for p in drawn[0].axes for c in p.lines if c.get_transform() is p.transData]
    points = [point for curve in curves for point in zip(*curve.get_data(), strict=True)]
    assert points and [point for point in points if not is_in(rows, *point)] == []
    committed, fresh = (
        Image.open(p / "figure.png") for p in (ROOT / "results" / name, folder.path)
    )
    if committed.info["Software"] != fresh.info["Software"]:
        pytest.skip("another version of matplotlib drew it, so its pixels cannot be compared")
    assert committed.size == fresh.size
    # Another processor may round a shade otherwise. A curve that has moved differs by far more.
    assert np.abs(np.asarray(committed, int) - np.asarray(fresh, int)).max() <= 8


def is_in(rows, x, y):
    """Whether a point is two cells of a row. One with a label is a gain over the first row."""
    if isinstance(y, str):
        numbers = [name for name, value in rows[0].items() if isinstance(value, float)]
        return any(x == row[name] - rows[0][name] for row in rows for name in numbers)
    return any(x in row.values() and (y in row.values() or np.isnan(y)) for row in rows)


def test_the_grpo_summary_pairs_runs_by_seed_and_by_time():
    def run(arm, seed, accuracy, pace=1):
        curve = {"steps": [0, 10, 20], "seconds": [0, 10 * pace, 20 * pace], "accuracy": accuracy}
        return {"part": "report", "arm": arm, "seed": seed, "rate": 1} | curve

    runs = [run("plain", 1, [0, 0.2, 0.4]), run("plain", 2, [0, 0.3, 0.6])]
    runs += [run("weighted", 2, [0, 0.6, 0.8], 2), run("weighted", 1, [0, 0.6, 0.8], 2)]
    runs += [run("plain_4x", 1, [0, 0.1, 0.2]), run("plain_4x", 2, [0, 0.5, 0.9])]
    rows = grpo.summarise(None, runs)
    (last,) = where(rows, arm="weighted", step=20)
    assert (last["gain_by_steps"], last["gain_by_seconds"]) == pytest.approx((0.3, 0.1))
    assert last["gain_by_steps_high"] == pytest.approx(0.3 + 12.706 * 0.1, abs=1e-3)
    _, weighted, wide = where(rows, part="goal")
    assert (weighted["steps_to_goal"], weighted["seconds_to_goal"]) == (10, 20)
    assert wide["reached"] == 1 and "steps_to_goal" not in wide
    tried = [("plain", 1, 0.2), ("plain", 2, 0.3), ("weighted", 3, 0.9), ("weighted", 4, 0.1)]
    tuning = [{"part": "tuning", "arm": a, "rate": r, "accuracy": [0, end]} for a, r, end in tried]
    assert [grpo.best_rate(tuning + runs, arm) for arm in grpo.ARMS] == [2, 3, 2]
