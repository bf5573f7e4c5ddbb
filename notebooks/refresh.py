"""python notebooks/refresh.py NOTEBOOK...: runs each, and saves it with its outputs."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient


def refresh(path: str) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        NotebookClient(notebook, timeout=600, record_timing=False).execute(cwd=scratch)
    for cell in notebook.cells:
        # Progress bars and warnings name the folders of the machine that ran them.
        if "outputs" in cell:
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        refresh(path)
