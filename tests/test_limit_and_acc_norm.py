"""`limit` on any input, and `acc_norm` of options that are scored by their text."""

import dataclasses

import numpy as np
import pytest

import cpsbs_jax
from tests.enumerable import Enumerable
from tests.support import records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONS = ["a", "b c", "d e a"]
ROWS = [{"q": f" {word}", "options": OPTIONS, "gold": "d e a"} for word in "abcde"]
FIELDS = {"input_field": "q", "choices_field": "options", "references_field": "gold"}


def test_limit_keeps_the_first_inputs_of_a_command(cpsbs, tiny_folder, tmp_path):
    flags = f"--model={tiny_folder}", "--input=src", "--targets=ref", "--output=out"
    assert cpsbs("score", *flags, "--limit=3")[0] == 0
    assert [record["line"] for record in records(tmp_path / "out")] == [1, 2, 3]
    assert "cannot go on" in cpsbs("score", *flags, "--limit=1")[2]


def test_limit_keeps_the_first_lines_of_saved_samples():
    samples = [{"id": name, "texts": [name]} for name in "cba"]
    assert [each.text for each in cpsbs_jax.mbr(samples, limit=2)] == ["c", "b"]
    table = {"sources": [{"id": n} for n in "abc"], "id_field": "id", "references_field": "id"}
    graded = cpsbs_jax.answers(samples=samples, limit=2, **table)
    assert [(each.id, each.correct["estimate"]) for each in graded] == [("a", 1), ("b", 1)]


def test_acc_norm_divides_by_the_length_in_characters():
    toy = Enumerable(depth=4)

    def is_right(kind, lengths):
        outputs = {toy.written(y).decode(): p for y, p in toy.outputs(kind).items()}
        chances = [sum(p for y, p in outputs.items() if y.startswith(f" {o}")) for o in OPTIONS]
        return float(np.argmax(np.log(chances) / lengths) == 2)

    exact = [is_right(kind, list(map(len, OPTIONS))) for kind in range(1, 6)]
    assert 0 < sum(exact) < 5 and exact != [is_right(kind, 1) for kind in range(1, 6)]
    answered = cpsbs_jax.answers(toy.model, ROWS, **FIELDS)
    saved = cpsbs_jax.sample(toy.model, ROWS, **FIELDS, k=3)
    for each in answered, cpsbs_jax.answers(None, ROWS, samples=saved, **FIELDS):
        assert [record.acc_norm for record in each] == exact
    greedy = cpsbs_jax.estimate(toy.model, ROWS, **FIELDS, metric="acc_norm", temperature=0)
    assert [record.estimate for record in greedy] == exact

    def means(records):
        return {mean.metric: mean.estimate for mean in cpsbs_jax.corpus_means(records)}

    assert means(answered)["acc_norm"] == pytest.approx(np.mean(exact))
    assert "acc_norm" not in means([dataclasses.replace(answered[0], acc_norm=None), *answered[1:]])
    with pytest.raises(ValueError, match="no letters"):
        cpsbs_jax.estimate(toy.model, ROWS, **FIELDS, metric="acc_norm", letters=True)
