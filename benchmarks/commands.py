"""The whole command: start-up, growth with the input, and the tuned minimum Bayes risk."""

import itertools
import statistics
import tempfile
from pathlib import Path

from benchmarks.measuring import Row, command
from benchmarks.settings import Settings

_ROOT = Path(__file__).parent.parent
_MBR_FLAGS = _ROOT / "examples" / "mbr.flags"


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


def start_up(settings: Settings) -> list[Row]:
    """The README's first command: the median of three tries, in turn with `--beside`."""
    checkouts = {"this": str(_ROOT)} | ({"beside": settings.beside} if settings.beside else {})
    seconds: dict[tuple[str, str], list[float]] = {}
    for _, name in itertools.product(range(3), checkouts):
        with tempfile.TemporaryDirectory() as scratch:
            source = write_input(scratch, "input", ["The train leaves at noon."])
            job = "sample", source, "--method=cpsbs", "--k=3", "--temperature=0.3"
            code = {"PYTHONPATH": checkouts[name], "PYTHONSAFEPATH": "1"}
            for cache in ("empty", "warm"):
                used = command(*job, **code, JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache")
                seconds.setdefault((name, cache), []).append(used["seconds"])
    return [
        {"cache": cache} | {name: statistics.median(seconds[name, cache]) for name in checkouts}
        for cache in ("empty", "warm")
    ]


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
