"""Wrote fixtures/formats/1-edition-2, when run in a checkout of version 0.2 (07c184d).

Its arguments are the folder to write, and `SECOND_RELEASE` of test_formats.py as JSON.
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
        for name, command in commands.items():
            dispatch([*command.split(), f"--output={name}"])
            whole = shutil.copy(name, f"{name}.whole")
            Path(name).write_bytes(Path(whole).read_bytes()[:-40])
            notes = Path(f"{name}.run.json")
            notes.write_text(notes.read_text().replace('"complete": true', '"complete": false'))
        dispatch(["compare", "--a=answers.whole", "--b=answers.whole", "--output=comparison"])
        folder.mkdir()
        for name in set(os.listdir()) - before:
            shutil.copy(name, folder)
