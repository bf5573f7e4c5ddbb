"""Peak memory beside --memory_gb. Unlike a time, it holds on a busy machine too."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import write_input
from benchmarks.measuring import Row, command
from benchmarks.settings import Settings
from cpsbs_jax.records.jsonl import FORMAT
from experiments import tiny

_CANDIDATES = 20_000


def run(settings: Settings) -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = _jobs(settings, Path(scratch))
        for name, (limit, *flags) in jobs.items():
            if not settings.wants(name):
                continue
            setting = [f"--memory_gb={limit}"] if limit else []
            # An empty cache, as compiling takes memory too.
            used = command(*flags, *setting, JAX_COMPILATION_CACHE_DIR=f"{scratch}/{len(rows)}")
            rows.append({"job": name, "memory_gb": limit} | used)
    return rows


def _jobs(settings: Settings, scratch: Path) -> dict[str, tuple[str, ...]]:
    """Each job's limit, command and flags."""

    def lines(folder: str, flag: str, texts: list[str]) -> str:
        (scratch / folder).mkdir(exist_ok=True)
        return write_input(str(scratch / folder), flag, texts)

    small = f"--model={tiny.write_checkpoint(scratch / 'tiny')}"
    real, torch = f"--model={settings.model}", "--backend=transformers"
    two = lines("two", "input", settings.sentences(2))
    eight = lines("eight", "input", settings.sentences(8))
    pairs = eight, lines("eight", "references", settings.sentences(8, "references"))
    long = lines("long", "input", ["a " * 4000] * 4), "--max_new_tokens=8"
    short = lines("short", "input", ["a b c"])
    wide = "sample", real, two, "--temperature=0.3", "--max_new_tokens=64"
    train = "train", real, *pairs, "--steps=2", "--max_new_tokens=48"
    return {
        "four prompts of 4,000 tokens, tiny": ("1.5", "sample", small, *long),
        "the same on transformers": ("2.2", "sample", small, *long, torch),
        "outputs of 2,000 tokens, tiny": (
            *("0.8", "sample", small, short, "--method=pivotal", "--top_k=2"),
            *("--max_new_tokens=2000", "--repeats=8"),
        ),
        "100,000 repeats, tiny": (
            *("0.8", "sample", small, short, "--method=ancestral", "--k=2"),
            *("--max_new_tokens=8", "--repeats=100000", f"--output={scratch}/repeats"),
        ),
        "K = 64": ("1.1", *wide, "--k=64"),
        "K = 500": ("2.6", *wide, "--k=500"),
        "K = 200 on transformers": ("2.6", *wide, "--k=200", torch),
        "estimate, 8 lines": ("1.6", "estimate", real, *pairs, "--temperature=0.3"),
        "mbr, K = 64": ("1.6", "mbr", *wide[1:], "--k=64"),
        f"mbr, {_CANDIDATES:,} saved candidates": ("", "mbr", _candidates(settings, scratch)),
        "train, in too little": ("2.1", *train, f"--output={scratch}/refused"),
        "train": ("6", *train, f"--output={scratch}/trained"),
    }


def _candidates(settings: Settings, scratch: Path) -> str:
    """Distinct texts for one line: a sentence's words, shuffled."""
    rng, words = np.random.default_rng(0), max(settings.sentences(20), key=len).split()[:20]
    figures = dict.fromkeys(["log_prob", "model_log_prob", "log_weight"], -np.log(_CANDIDATES))
    hypotheses = [
        {"text": " ".join(rng.permutation(words)), "tokens": [1], "finished": True} | figures
        for _ in range(_CANDIDATES)
    ]
    record = {"format": FORMAT, "line": 1, "repeat": 0, "source": "x", "method": "ancestral"}
    (scratch / "samples").write_text(json.dumps(record | {"hypotheses": hypotheses}))
    return f"--samples={scratch}/samples"
