"""Two fast paths, each beside the plain way to do the same."""

import functools

import jax
import numpy as np
import sacrebleu

from benchmarks.measuring import Row, fastest
from benchmarks.settings import Settings
from cpsbs_jax import cps
from cpsbs_jax.cps import design
from cpsbs_jax.cps.draw import draw
from cpsbs_jax.grading.pairwise import pairwise_scores

VOCABULARY = 32128


def selection(settings: Settings) -> list[Row]:
    """One draw with its π, against the literal table with its gradient (and no draw)."""
    return [_select(int(k)) for k in settings.ks]


def _select(k: int) -> Row:
    ranks = np.random.default_rng(0).permutation(k * VOCABULARY) + 1
    weights, key = jax.device_put(np.float32(-1.1 * np.log(ranks))), jax.random.key(0)

    def fast(weights: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        built = design.build(weights, k)
        index = draw(key, built)
        return index, design.log_inclusion_at(built, index, built.tilted(weights[index]))

    literal = jax.grad(lambda weights, key: cps.weight_table(weights, k)[-1, -1])
    row: Row = {"K": k, "N": weights.size}
    for name, function, tries in (("ms", fast, 30), ("literal ms", literal, 2)):
        compiled = jax.jit(function).lower(weights, key).compile()
        row[name] = 1000 * fastest(lambda f=compiled: jax.block_until_ready(f(weights, key)), tries)  # type: ignore[misc]
    return row | {"times as fast": row["literal ms"] / row["ms"]}


def utilities(settings: Settings) -> list[Row]:
    """100 candidates against 100 references, beside a loop over sacrebleu's sentence score."""
    texts, rows = settings.sentences(200), []
    for name, metric in (
        ("chrf", sacrebleu.CHRF()),
        ("bleu", sacrebleu.BLEU(effective_order=True)),
    ):
        ours = fastest(functools.partial(pairwise_scores, name, texts[:100], texts[100:]), 3)
        loop = fastest(functools.partial(_loop, metric, texts[:100], texts[100:]), 1)
        rows.append({"utility": name, "seconds": ours, "loop seconds": loop, "share": ours / loop})
    return rows


def _loop(metric: sacrebleu.BLEU | sacrebleu.CHRF, texts: list[str], others: list[str]) -> list:
    return [metric.sentence_score(text, [other]).score for text in texts for other in others]
