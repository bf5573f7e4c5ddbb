"""Wrote fixtures/formats/1-edition-2 and -3, in checkouts of 0.2 (07c184d) and 0.3 (88ca30f).

Its arguments are the folder to write, and that release's commands in test_formats.py as JSON.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from cpsbs_jax.cli.main import dispatch

if __name__ == "__main__":
    folder, commands = Path(sys.argv[1]).resolve(), json.loads(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder.with_name("1"), scratch, dirs_exist_ok=True)
        os.chdir(scratch)
        before = set(os.listdir())
        Path("table.csv").write_text("id,q,gold\nx,a b c,b\ny,d e,l l\nz,h i,k\n")
        Path("mine.py").write_text("def reward(text, references):\n    return len(text)\n")
        for name, command in commands.items():
            dispatch([*command.split(), f"--output={name}"])
            whole = shutil.copy(name, f"{name}.whole")
            Path(name).write_bytes(Path(whole).read_bytes()[:-40])
            notes = Path(f"{name}.run.json")
            notes.write_text(notes.read_text().replace('"complete": true', '"complete": false'))
        graded = next(f"{name}.whole" for name in commands if commands[name].startswith("answers"))
        dispatch(["compare", f"--a={graded}", f"--b={graded}", "--output=comparison"])
        folder.mkdir()
        for name in set(os.listdir()) - before - {"__pycache__"}:
            shutil.copy(name, folder)
