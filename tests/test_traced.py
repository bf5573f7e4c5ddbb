"""Traced loops that the command keeps on disk."""

from unittest import mock

import pytest

import cpsbs_jax
from cpsbs_jax.engines.flax import compiled, traced
from tests.test_public import Mine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def sample(tiny_model, monkeypatch):
    """Each call is as in a new process."""

    def run(**options):
        monkeypatch.setattr(traced, "_loaded", {})
        options = {"method": "ancestral", "k": 3, "max_new_tokens": 4} | options
        return [h.tokens for h in cpsbs_jax.sample(tiny_model, ["a b c"], **options)[0].hypotheses]

    return run


@pytest.mark.core
def test_a_kept_trace_gives_the_same_results_and_a_damaged_one_is_replaced(
    sample, tmp_path, monkeypatch
):
    expected, other = sample(), sample(seed=1, temperature=3)
    monkeypatch.setattr(traced, "folder", tmp_path)
    assert sample() == expected != other
    (file,) = tmp_path.iterdir()
    with mock.patch.object(compiled, "advance", side_effect=AssertionError("traced again")):
        assert sample(seed=1, temperature=3) == other
    file.write_bytes(file.read_bytes()[:100])
    assert sample() == expected and file.stat().st_size > 100
    greedy = sample(top_k=1)
    assert greedy == greedy[:1] * 3 and len(list(tmp_path.iterdir())) == 2


def test_a_loop_with_a_users_code_is_not_kept(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(traced, "folder", tmp_path)
    sample(method=Mine)
    sample(potential=lambda tokens, length, finished: 0.0)
    assert not list(tmp_path.iterdir())
