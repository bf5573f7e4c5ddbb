"""python -m benchmarks.accelerator [--checkpoint=FOLDER]

Checks and times whatever device is there, with no network.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np

import cpsbs_jax
from benchmarks import generate
from benchmarks.measuring import Row, fastest, hardware, in_fresh_process, markdown, timed
from benchmarks.shapes import T5_SMALL as MODEL
from benchmarks.store import RESULTS
from cpsbs_jax import Target, decode, strategies
from cpsbs_jax.cli import flags, process
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.engines.loading import DEFAULT_PREFIX
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING
from cpsbs_jax.models.transformer import Prompt
from cpsbs_jax.text.lines import read_parallel
from cpsbs_jax.types import PyTree

# Each sampler against exact enumeration, and each family against transformers' stored figures.
_CHECKS = (
    *("tests/test_contract.py", "tests/test_models.py", "tests/test_accelerators.py"),
    *("-m", "not torch", "-k"),
    "estimates_are_unbiased or (match_transformers and stepped) or teacher_forcing_gives",
)
_METHODS = {"beam": strategies.BeamSearch, "cpsbs": strategies.CPSBS, "pivotal": strategies.Pivotal}
_KS, _STEPS, _SOURCE = (10, 50), 32, 32
_CPU_ROWS, _ACCELERATOR_ROWS = 100, 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(Checked):
    checkpoint: str | None = option(None, str, "A model's folder, to run the demo's estimate on.")


def main(arguments: Sequence[str]) -> None:
    (given,) = flags.parse([Flags], arguments)
    if given.checkpoint and not Path(given.checkpoint).expanduser().is_dir():
        raise ValueError(f"--checkpoint takes a folder, and there is none at {given.checkpoint}")
    start = time.perf_counter()
    # An accelerator serves one process at a time, so this one keeps off it.
    checks = _checks()
    found = in_fresh_process(_measure) | {"checks": checks}
    found["generate"] = generate.compare(found["platform"])
    if given.checkpoint:
        found["estimate"] = in_fresh_process(_estimate, given.checkpoint)
    found["seconds"] = round(time.perf_counter() - start)
    file = RESULTS / f"accelerator_{found['platform']}.json"
    RESULTS.mkdir(exist_ok=True)
    file.write_text(json.dumps(found, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    tables = [markdown(rows) for rows in found.values() if isinstance(rows, list)]
    print(found["hardware"], *tables, f"wrote {file.name}", sep="\n\n")
    if checks["failed"] or not checks["passed"]:
        raise ValueError(f"{checks['passed']} checks passed, and these failed: {checks['failed']}")
    if found["rounding"] > ROUNDING:
        raise ValueError(
            f"this device rounds by {found['rounding']:.1e}; intervals assume {ROUNDING}"
        )


def _checks() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *_CHECKS
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, cwd=RESULTS.parents[1], env=offline, check=False)
        if not report.exists():
            raise ValueError("pytest did not run; in the clone, run: pip install '.[test]'")
        cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [c.get("name") for c in cases if {"failure", "error"} & {each.tag for each in c}]
    return {"passed": len(cases) - len(failed), "failed": failed}


def _measure() -> dict[str, Any]:
    platform, params = jax.default_backend(), jax.jit(MODEL.init)(jax.random.key(0))
    rows = _CPU_ROWS if platform == "cpu" else _ACCELERATOR_ROWS
    timings = [row for k in _KS for row in _timings(params, rows // k, k)]
    return {
        "platform": platform,
        "hardware": hardware(),
        "rounding": _rounding(),
        "timings": timings,
    }


def _estimate(folder: str) -> list[Row]:
    """The job of `make demo`: expected BLEU and entropy, with a budget."""
    examples = RESULTS.parents[1] / "examples"
    sources, references = read_parallel([str(examples / "demo.en"), str(examples / "demo.fr")])
    model = cpsbs_jax.load(folder, prefix=DEFAULT_PREFIX)
    how: dict[str, Any] = {"metric": ["bleu", "entropy"], "budget": 64, "temperature": 0.3}
    call = functools.partial(cpsbs_jax.estimate, model, sources, references, **how)
    first = timed(call)[0]
    seconds, records = timed(call)
    times = {"first run, s": round(first, 1), "second run, s": round(seconds, 1)}
    return [
        {"metric": metric, "mean": np.mean([r.estimate for r in records if r.metric == metric])}
        | times
        for metric in how["metric"]
    ]


def _rounding() -> float:
    """The largest total error in a step's probabilities, as this device gives them."""
    logits = 4 * np.random.default_rng(0).normal(size=(64, MODEL.vocabulary)).astype(np.float32)
    found = np.asarray(jnp.exp(jax.jit(jax.vmap(Target().log_probs))(logits)[0]))
    exact = np.exp(logits.astype(np.float64))
    return float(np.abs(found - exact / exact.sum(axis=1, keepdims=True)).sum(axis=1).max())


def _timings(params: PyTree, inputs: int, k: int) -> list[Row]:
    ids = np.random.default_rng(0).integers(MODEL.vocabulary, size=(inputs, _SOURCE))
    prompts = Prompt(jnp.asarray(ids, jnp.int32), jnp.full(inputs, _SOURCE))
    keys = jax.random.split(jax.random.key(0), (inputs, 1))
    calls: dict[str, Any] = {"bare model": functools.partial(_bare, params, prompts, k)}
    for name, kind in _METHODS.items():
        arguments = MODEL, params, prompts, keys, kind(k)
        calls[name] = functools.partial(decode, *arguments, max_new_tokens=_STEPS)
    step = {name: _milliseconds(call) / inputs / _STEPS for name, call in calls.items()}
    return [
        {"K": k, "system": name, "ms/step": round(own, 4)}
        | {f"over {base}": round(own / step[base], 2) for base in ("beam", "bare model")}
        for name, own in step.items()
    ]


def _milliseconds(call: Any) -> float:
    jax.block_until_ready(call())  # compiles
    return 1000 * fastest(lambda: jax.block_until_ready(call()), 2)


@functools.partial(jax.jit, static_argnums=2)
def _bare(params: PyTree, prompts: Prompt, k: int) -> jax.Array:
    """The model alone: k greedy rows for each input, whose caches are never reordered."""

    def of_input(prompt: Prompt) -> jax.Array:
        shared, cache, logits = MODEL.prefill(params, prompt, _STEPS)

        def step(carry: tuple, t: jax.Array) -> tuple[tuple, None]:
            cache, token = carry
            cache, logits = MODEL.step(params, shared, cache, token, t)
            return (cache, logits.argmax()), None

        def of_row(first: jax.Array) -> jax.Array:
            return jax.lax.scan(step, (cache, first), jnp.arange(_STEPS - 1))[0][1]

        return jax.vmap(of_row)(jax.lax.top_k(logits, k)[1])

    return jax.vmap(of_input)(prompts)


if __name__ == "__main__":
    sys.exit(process.exit_status(lambda: main(sys.argv[1:])))
