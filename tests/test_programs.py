"""A long session stays under Linux's limit on memory mappings."""

import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import cpsbs_jax
from cpsbs_jax import strategies
from cpsbs_jax.common import programs
from tests.enumerable import Enumerable

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's kernels are mapped"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


TOY = Enumerable()


def sample(model, size):
    cpsbs_jax.sample(model, ["a b c"], method="ancestral", k=2, max_new_tokens=size)


def score(model, size):
    cpsbs_jax.score(model, ["a b"], ["c d " * 10 * size])


def decode(model, size):
    arguments = TOY.toy, TOY.params[1], jnp.zeros((1, 6)), cpsbs_jax.run_keys(0, [1], 1)
    cpsbs_jax.decode(*arguments, strategies.Ancestral(2), max_new_tokens=size)


@pytest.mark.slow
@pytest.mark.parametrize("call", [sample, score, decode])
def test_old_programs_are_dropped_only_near_the_limit(tiny_model, tmp_path, monkeypatch, call):
    jax.clear_caches()
    limit = tmp_path / "limit"
    monkeypatch.setattr(programs, "_LIMIT", limit)
    with mock.patch.object(jax, "clear_caches") as clear:
        limit.write_text("1000000\n")
        call(tiny_model, 1)
        assert not clear.called
        limit.write_text(f"{5 * programs.kernels()}\n")
        call(tiny_model, 3)
        assert clear.called
