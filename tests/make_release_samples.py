"""Wrote fixtures/release_samples.json, when run in a checkout of the first release (633a771)."""

import json
import tempfile
from pathlib import Path

import cpsbs_jax
from experiments import tiny

METHODS = (
    *("cpsbs", "calibrated", "pivotal", "sbs", "sum_and_sample", "ancestral", "arithmetic"),
    *("beam", "greedy", "diverse_beam"),
)
SOURCES, OPTIONS = ["a b c", "", "d e f g", "h i"], {"k": 3, "max_new_tokens": 4}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = cpsbs_jax.load(tiny.write_checkpoint(Path(folder)))
    found = {name: cpsbs_jax.sample(model, SOURCES, method=name, **OPTIONS) for name in METHODS}
    tokens = {n: [[h.tokens for h in s.hypotheses] for s in own] for n, own in found.items()}
    print(json.dumps({"sources": SOURCES, "options": OPTIONS, "tokens": tokens}))
