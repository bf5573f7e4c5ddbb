"""python -m tests.sharded FOLDER SHARDS: prints the figures of a model, as JSON."""

import json
import sys

import jax

import cpsbs_jax
from cpsbs_jax.common import hardware
from cpsbs_jax.search.cache import packed

PROMPTS = [[3, 9, 4, 7, 5], [6, 2], [8, 8, 3], [4], [7, 5], [9, 3, 3], [5, 6]]


def figures(folder, shards):
    model = cpsbs_jax.load(folder, model_shards=shards)
    samples = cpsbs_jax.sample(model, PROMPTS, method="beam", k=2, max_new_tokens=5)
    hypotheses = [h for sample in samples for h in sample.hypotheses]
    scores = cpsbs_jax.score(model, PROMPTS, PROMPTS[::-1])
    matrices = [leaf for leaf in jax.tree.leaves(model.params["decoder"]) if leaf.ndim == 2]
    return {
        "tokens": [h.tokens for h in hypotheses],
        "log_probs": [each.log_prob for each in (*hypotheses, *scores)],
        "shares": list({leaf.addressable_data(0).size / leaf.size for leaf in matrices}),
    }


if __name__ == "__main__":
    # Under an accelerator's tuning, the outputs then count as long and their lanes share rows.
    if not hardware.tuning().piecewise:
        hardware.chosen, packed._SMALL_BYTES = hardware.tuning()._replace(first_room=3, rows=4), 0
    print(json.dumps(figures(sys.argv[1], int(sys.argv[2]))))
