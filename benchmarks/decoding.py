"""Us beside transformers and CTranslate2: a fixed number of steps, and whole sentences."""

import functools
import resource
import tempfile
from pathlib import Path

from benchmarks import products, systems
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
                [s for s in settings.systems if s not in PEERS and "@" not in s],
            )
        else:
            folder = Checkpoint.find(settings.model).folder
            texts, names = settings.sentences(settings.rows), list(settings.systems)
        if settings.shared_words:
            start = " ".join(settings.sentences(1000)[::-1]).split()[: settings.shared_words]
            texts = [" ".join([*start, text]) for text in texts]
        rows, least = [], in_fresh_process(products.milliseconds_for_a_row, str(folder))
        for k in map(int, settings.ks):
            chosen = texts[: max(settings.rows // k, 1)]
            group = [
                in_fresh_process(_measure, name, str(folder), chosen, k, settings) for name in names
            ]
            for row in group:
                for name in sorted({"ms/step", "s/sentence"} & row.keys()):
                    row[f"{name} over {names[0]}"] = row[name] / group[0][name]
                row["share in products"] = k * least / row["ms/step"]
            rows += group
    return rows


def _measure(system: str, folder: str, texts: list[str], k: int, settings: Settings) -> Row:
    """A peer gets the best of three batch sizes, and we the one that we choose ourselves.

    After those first runs, which compile ours, each time is the least of two more.
    """
    translate = systems.build(system, folder)
    row: Row = {"K": k, "system": system, "sentences": len(texts)}
    batches: list[int | None] = [None]
    if system in PEERS:
        translate(texts[:1], k, 1, 4)
        batches = [*sorted({max(len(texts) // parts, 1) for parts in (9, 3, 1)})]
    # Only a translation has an end at which every system stops.
    ends = not settings.random_weights and not systems.is_causal(folder)
    for steps in (settings.steps, None) if ends else (settings.steps,):
        calls = {batch: functools.partial(translate, texts, k, batch, steps) for batch in batches}
        first = {batch: timed(call)[0] for batch, call in calls.items()}
        batch = min(first, key=first.__getitem__)
        seconds = fastest(calls[batch], 2)
        if steps:
            row["ms/step"] = 1000 * seconds / len(texts) / steps
        else:
            row["s/sentence"] = seconds / len(texts)
        row |= {"batch": batch or "auto", "compile s": 0 if batch else round(first[None] - seconds)}
    return row | {"peak GB": gigabytes(resource.getrusage(resource.RUSAGE_SELF))}
