"""A long session stays under Linux's limit on memory mappings."""

import gc
import sys

import jax
import pytest

import cpsbs_jax
from cpsbs_jax.common import programs
from tests.enumerable import Enumerable

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's kernels are mapped"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def sample(model, k):
    (found,) = cpsbs_jax.sample(model, ["a b c"], method="ancestral", k=k, max_new_tokens=3)
    return found.hypotheses


def decode(model):
    toy = Enumerable()
    arguments = toy.toy, toy.params[1], None, jax.random.key(0), cpsbs_jax.Ancestral(2)
    return cpsbs_jax.decode(*arguments, max_new_tokens=2).tokens.tolist()


@pytest.mark.parametrize(
    "call",
    [lambda m: sample(m, 2), lambda m: cpsbs_jax.score(m, ["a b"], ["c d"]), decode],
    ids=["sample", "score", "decode"],
)
def test_old_programs_are_dropped_only_near_the_limit(tiny_model, tmp_path, monkeypatch, call):
    limit = tmp_path / "limit"
    monkeypatch.setattr(programs, "_LIMIT", limit)
    limit.write_text("1000000\n")
    jax.clear_caches()
    gc.collect()  # so that no earlier test's program goes while we count
    expected = call(tiny_model)
    sample(tiny_model, 3)
    held = programs.kernels()
    call(tiny_model)
    assert programs.kernels() == held

    limit.write_text(f"{5 * held}\n")
    assert call(tiny_model) == expected
    assert programs.kernels() < held
