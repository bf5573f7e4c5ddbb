"""Corpus BLEU and chrF of several systems, with sacrebleu's paired bootstrap test."""

import logging
from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from experiments.folder import Row
from experiments.lab import Lab


def compare(lab: Lab, baseline: list[str], texts: list[str]) -> Row:
    """Each score of `texts`, its 95% interval, and the p-value against `baseline`.

    Fewer texts than the lab has lines are for its last ones.
    """
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    streams = [stream[-len(texts) :] for stream in lab.reference_streams]
    metrics = {"bleu": BLEU(references=streams), "chrf": CHRF(references=streams)}
    systems: Any = [("baseline", baseline), ("system", texts)]
    results: Any = PairedTest(systems, metrics, None, test_type="bs", n_samples=1000)()[1]
    row: Row = {}
    for name, (_, result) in zip(metrics, list(results.values())[1:], strict=True):
        row |= {name: result.score, f"{name}_low": result.score - result.ci}
        # sacrebleu's test calls a difference of exactly zero significant.
        p_value = 1.0 if texts == baseline else result.p_value
        row |= {f"{name}_high": result.score + result.ci, f"{name}_p": p_value}
    return {name: float(value) for name, value in row.items()}
