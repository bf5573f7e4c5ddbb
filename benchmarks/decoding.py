"""Us beside transformers and CTranslate2: a fixed number of steps, and whole sentences."""

import functools
import resource
import tempfile
from pathlib import Path

from benchmarks import systems
from benchmarks.measuring import Row, fastest, gigabytes, in_fresh_process, timed
from benchmarks.settings import PEERS, Settings
from cpsbs_jax.models.checkpoint import Checkpoint
from experiments import tiny

T5_SMALL = {
    "width": 512,
    "layers": 6,
    "vocab_size": 32128,
    "num_heads": 8,
    "d_kv": 64,
    "d_ff": 2048,
}


def run(settings: Settings) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        if settings.random_weights:
            folder = tiny.write_checkpoint(Path(scratch), **T5_SMALL)
            texts, names = (
                tiny.pairs(settings.rows)[0],
                [s for s in settings.systems if s not in PEERS],
            )
        else:
            folder = Checkpoint.find(settings.model).folder
            texts, names = settings.sentences(settings.rows), list(settings.systems)
        rows = []
        for k in map(int, settings.ks):
            chosen = texts[: max(settings.rows // k, 1)]
            group = [
                in_fresh_process(_measure, name, str(folder), chosen, k, settings) for name in names
            ]
            for row in group:
                for name in sorted({"ms/step", "s/sentence"} & row.keys()):
                    row[f"{name} over {names[0]}"] = row[name] / group[0][name]
            rows += group
    return rows


def _measure(system: str, folder: str, texts: list[str], k: int, settings: Settings) -> Row:
    """A peer gets the best of three batch sizes. We get the one that we choose ourselves."""
    translate = systems.build(system, folder)
    row: Row = {"K": k, "system": system, "sentences": len(texts)}
    if system in PEERS:
        translate(texts[:1], k, 1, 4)
    for steps in (settings.steps,) if settings.random_weights else (settings.steps, None):
        times = {}
        for batch in (
            sorted({1, max(len(texts) // 4, 2), len(texts)}) if system in PEERS else [None]
        ):
            call = functools.partial(translate, texts, k, batch, steps)
            first = timed(call)[0]
            times[batch] = first if system in PEERS else fastest(call, 1 + bool(steps))
        batch = min(times, key=times.__getitem__)
        if steps:
            row["ms/step"] = 1000 * times[batch] / len(texts) / steps
        else:
            row["s/sentence"] = times[batch] / len(texts)
        row |= {
            "batch": batch or "auto",
            "compile s": round(first - times[batch]) if not batch else 0,
        }
    return row | {"peak GB": gigabytes(resource.getrusage(resource.RUSAGE_SELF))}
