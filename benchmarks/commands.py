"""The whole command: start-up, growth with the input, and the tuned minimum Bayes risk."""

import tempfile
from pathlib import Path

from benchmarks.measuring import Row, command
from benchmarks.settings import Settings

_MBR_FLAGS = Path(__file__).parent.parent / "examples" / "mbr.flags"


def scaling(settings: Settings) -> list[Row]:
    """One sentence, 40 lines, and the same 40 ten times. Only a job's first run compiles."""
    texts, flags = settings.sentences(40), ("--temperature=0.3", "--k=4", "--batch_size=20")
    rows = []
    for lines, own in ((texts[:1], ()), (texts, flags), (texts * 10, flags)):
        with tempfile.TemporaryDirectory() as scratch:
            job = "sample", f"--model={settings.model}", write_input(scratch, "input", lines), *own
            for run in ("first", "second"):
                used = command(*job, JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache")
                rows.append({"lines": len(lines), "run": run} | used)
    return rows


def mbr(settings: Settings) -> list[Row]:
    """`examples/mbr.flags` on 40 lines, from start to exit, with nothing compiled yet."""
    texts = settings.sentences(40)
    with tempfile.TemporaryDirectory() as scratch:
        used = command(
            "mbr",
            f"--flagfile={_MBR_FLAGS}",
            f"--model={settings.model}",
            write_input(scratch, "input", texts),
            JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache",
        )
    return [{"lines": len(texts), "s/sentence": used["seconds"] / len(texts)} | used]


def write_input(folder: str, flag: str, lines: list[str]) -> str:
    Path(folder, flag).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return f"--{flag}={folder}/{flag}"
