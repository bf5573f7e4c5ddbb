"""Large tables: each row's own options, and the grading of many saved samples."""

import functools
import json
import tempfile

import numpy as np

import cpsbs_jax
from benchmarks.commands import write_input
from benchmarks.measuring import Row, command, timed
from benchmarks.settings import Settings
from benchmarks.workloads import FLAN

_QUESTIONS, _OPTIONS, _TEXTS = 200, 4, 4


def options(settings: Settings) -> list[Row]:
    """The options are gold answers of other questions. Each time includes any compiling."""
    questions, golds = zip(*settings.asked(_QUESTIONS), strict=True)
    pool, rng = sorted({own[0] for own in golds}), np.random.default_rng(0)
    drawn = [rng.choice(pool, _OPTIONS, replace=False).tolist() for _ in questions]
    # Options of a typical length, so that both tables have about as many tokens.
    typical = sorted(drawn, key=lambda own: len("".join(own)))[len(drawn) // 2]
    model, rows = cpsbs_jax.load(FLAN), []
    for name, lists in (("the same", [typical] * len(drawn)), ("different", drawn)):
        table = [{"q": q, "options": own} for q, own in zip(questions, lists, strict=True)]
        call = functools.partial(
            cpsbs_jax.answers, model, table, input_field="q", choices_field="options"
        )
        rows.append({"options": name, "first, s": timed(call)[0], "again, s": timed(call)[0]})
    return rows


def saved_rows(settings: Settings) -> list[Row]:
    """`cpsbs answers --samples`, from its start to its exit, on random numbers as texts."""
    rows, rng = [], np.random.default_rng(0)
    for count in (10_000, 100_000):
        texts = rng.integers(5, size=(count, _TEXTS)).astype(str).tolist()
        samples = [json.dumps({"id": n, "texts": own}) for n, own in enumerate(texts)]
        table = [json.dumps({"id": n, "gold": "1"}) for n in range(count)]
        with tempfile.TemporaryDirectory() as scratch:
            files = write_input(scratch, "samples", samples), write_input(scratch, "input", table)
            fields = "--id_field=id", "--references_field=gold"
            used = command("answers", *files, *fields, f"--output={scratch}/out")
        rows.append({"rows": count} | used)
    return rows
