import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

NAMES = ["tour", "evaluation", "inside", "own_model"]


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.slow
@pytest.mark.checkpoint
@pytest.mark.parametrize("name", NAMES)
def test_notebook_runs(name, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    notebook = read(name)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert code(notebook)[-1].outputs
    if name == "own_model":  # its last cell has a command for the model that it wrote
        for file in ("sources.txt", "references.txt"):
            (tmp_path / file).write_text("a b\nc d\n")
        command = notebook.cells[-1].source.partition("```sh")[2].removesuffix("```")
        monkeypatch.setenv("CLONE", str(ROOT))
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        subprocess.run(command, shell=True, check=True, cwd=tmp_path)
        assert (tmp_path / "rmse" / "summary.csv").exists()


@pytest.mark.parametrize("name", [*NAMES, "accelerator"])
def test_notebook_can_be_read_without_running(name):
    cells = code(read(name))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert cells[-1].outputs


@pytest.mark.parametrize("name", NAMES)
def test_first_cell_installs_a_wheel_or_the_clone(name, monkeypatch, tmp_path):
    first, installed = code(read(name))[0].source, []
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", lambda command, check: installed.append(command[-1]))
    monkeypatch.chdir(ROOT / "notebooks")
    exec(first, {})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="upload the project's wheel"):
        exec(first, {})
    (tmp_path / "cpsbs_jax-0.1.0-py3-none-any.whl").touch()
    exec(first, {})
    assert installed == [str(ROOT.resolve()), "cpsbs_jax-0.1.0-py3-none-any.whl"]


def test_the_accelerator_notebook_installs_the_clone_and_runs_its_benchmark(monkeypatch):
    run = mock.Mock(return_value=subprocess.CompletedProcess([], 1, "", "it failed"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.chdir(ROOT / "notebooks")
    with pytest.raises(RuntimeError, match="it failed"):
        exec("\n".join(cell.source for cell in code(read("accelerator"))), {})
    install, benchmark = run.call_args_list
    assert install.args[0][-1] == f"{ROOT.resolve()}[test]"
    assert (benchmark.args[0][-1], benchmark.kwargs["cwd"]) == (
        "benchmarks.accelerator",
        ROOT.resolve(),
    )
