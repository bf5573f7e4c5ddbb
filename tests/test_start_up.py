"""A second command traces no program again, and never takes a stale one."""

import subprocess
import sys
from unittest import mock

import jax
import pytest

from cpsbs_jax.common import kept
from cpsbs_jax.search import lanes
from tests.support import records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def as_a_new_process():
        kept.forget()
        lanes._prefill_shapes.cache_clear()

    monkeypatch.setattr(kept, "folder", tmp_path / "traced")
    as_a_new_process()
    yield as_a_new_process
    as_a_new_process()


@pytest.mark.core
def test_kept_programs_give_the_same_records_with_no_tracing(cpsbs, tiny_folder, folder):
    def sample(output):
        flags = f"--model={tiny_folder}", "--input=src", "--k=3", "--max_new_tokens=4"
        assert cpsbs("sample", *flags, f"--output={output}")[0] == 0
        return records(output)

    first = sample("first")
    folder()
    with mock.patch("cpsbs_jax.models.transformer.run_stack", side_effect=AssertionError):
        assert sample("second") == first
    for file in kept.folder.iterdir():  # as a full disk would leave them
        file.write_bytes(file.read_bytes()[:100])
    folder()
    assert sample("third") == first


def test_nothing_is_kept_across_a_change_or_for_a_users_code(folder, monkeypatch):
    assert [kept.recall("cause", lambda n=n: n) for n in (1, 2)] == [1, 1]
    with jax.default_matmul_precision("bfloat16"):
        assert kept.recall("cause", lambda: 3) == 3
    for code in (records, lambda: None, jax.tree.structure(pytest.param(1))):
        assert [kept.recall(code, lambda n=n: n) for n in (1, 2)] == [1, 2]
    monkeypatch.setattr(kept, "_code", lambda: "an edit")
    monkeypatch.setattr(kept, "MOST_FILES", 2)
    assert kept.recall("cause", lambda: 4) == 4 and len(list(kept.folder.iterdir())) == 2


@pytest.mark.slow
def test_sampling_imports_nothing_that_only_other_work_needs():
    unused = "sacrebleu", "httpx", "scipy.sparse", "scipy.optimize", "optax", "pyarrow", "torch"
    code = f"import sys, cpsbs_jax.cli.sample; print([m for m in {unused} if m in sys.modules])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert done.stdout.strip() == b"[]", done.stderr
