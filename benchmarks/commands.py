"""The whole command: start-up, growth with the input, and memory."""

import tempfile
from pathlib import Path

from benchmarks.measuring import Row, command
from benchmarks.settings import Settings


def scaling(settings: Settings) -> list[Row]:
    """One sentence, 40 lines, and the same 40 ten times. Only a job's first run compiles."""
    texts, flags = settings.sentences(40), ("--temperature=0.3", "--k=4", "--batch_size=20")
    rows = []
    for lines, own in ((texts[:1], ()), (texts, flags), (texts * 10, flags)):
        with tempfile.TemporaryDirectory() as scratch:
            job = "sample", f"--model={settings.model}", _write(scratch, "input", lines), *own
            for run in ("first", "second"):
                used = command(*job, JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache")
                rows.append({"lines": len(lines), "run": run} | used)
    return rows


def memory(settings: Settings) -> list[Row]:
    """The peak memory of two large jobs. Unlike a time, it holds on a busy machine too."""
    texts, common = settings.sentences(100), (f"--model={settings.model}", "--temperature=0.3")
    with tempfile.TemporaryDirectory() as scratch:
        references = _write(scratch, "references", settings.sentences(100, "references"))
        source = _write(scratch, "input", texts)
        long = command("estimate", *common, source, references, "--method=cpsbs", "--k=10")
        wide = command("sample", *common, _write(scratch, "input", texts[:2]), "--k=500")
    return [
        {"run": "estimate, 100 lines, K = 10, 20 repeats", "peak GB": long["peak GB"]},
        {"run": "sample, 2 lines, K = 500", "peak GB": wide["peak GB"]},
    ]


def _write(folder: str, flag: str, lines: list[str]) -> str:
    Path(folder, flag).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return f"--{flag}={folder}/{flag}"
