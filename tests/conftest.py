import gc
import os
import sys

import jax
import pytest

import cpsbs_jax
from cpsbs_jax.cli import main, process
from cpsbs_jax.common import programs
from experiments import tiny

QUICK_FLAGS = (
    "--xla_backend_optimization_level=1",
    "--xla_backend_extra_options="
    "xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer,xla_cpu_optimize_for_size",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_opt_preset=FAST_COMPILE",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_use_fusion_emitters=false",
)


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="On jax 0.10.2, optimise less.")


def compiles_quickly(config):
    # XLA aborts on a flag that it does not know, and its flags change from version to version.
    return config.getoption("quick_compile") and (0, 10, 2) <= jax.__version_info__ < (0, 11)


def pytest_configure(config):
    """Workers and subprocesses share compiled programs; compiling is most of the suite's time."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # as the command does, off a terminal
    cache = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The workers fill the cores, so a second thread of XLA's or PyTorch's would only spin.
        os.environ.setdefault("PJRT_NPROC", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if compiles_quickly(config):
        # Tracing makes many objects that live on, and the collector would scan them over and over.
        gc.set_threshold(200_000, 50, 100)
        os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_FLAGS))
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For subprocesses.


def pytest_runtest_setup(item):
    programs.make_room()  # Many tests compile with no text-level call to do this.
    if compiles_quickly(item.config):
        jax.config.update(
            "jax_disable_most_optimizations", not item.get_closest_marker("optimised")
        )


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return cpsbs_jax.load(tiny_folder)


@pytest.fixture
def cpsbs(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in a folder with src and ref: (status, out, err)."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").write_text("a b c\n\nd e f g\nh i\n")
    (tmp_path / "ref").write_text("b c d\n\ne f g h\ni j\n")

    def run(*arguments):
        status = process.exit_status(lambda: main.dispatch(list(map(str, arguments))))
        return status, *capfd.readouterr()

    path, modules = list(sys.path), set(sys.modules)
    yield run
    # A user's modules are named alike from test to test.
    sys.path[:] = path
    for name in set(sys.modules) - modules:
        if str(tmp_path) in (getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""):
            del sys.modules[name]
