"""Where a step's time goes: a trace of the loop's operations, summed by their named scopes."""

import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

from benchmarks import systems
from benchmarks.measuring import Row, in_fresh_process
from benchmarks.settings import PEERS, Settings
from cpsbs_jax.models.checkpoint import Checkpoint

SCOPES = ("weight_products", "log_softmax", "selection")
REST = "attention, caches and copies"
# An instruction of a compiled program, unless it is a loop, whose time is that of its parts.
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?(?!while|call|cond)(\S+) = (.*)$", re.MULTILINE)


def run(settings: Settings) -> list[Row]:
    """Milliseconds for one step of one sentence. Tracing inflates the many small operations."""
    folder = str(Checkpoint.find(settings.model).folder)
    return [
        in_fresh_process(_trace, method, folder, k, settings)
        for k in map(int, settings.ks)
        for method in settings.systems
        if method not in PEERS and "@" not in method
    ]


def _trace(method: str, folder: str, k: int, settings: Settings) -> Row:
    texts = settings.sentences(max(settings.rows // k, 1))
    with tempfile.TemporaryDirectory() as scratch:
        # The trace has the instructions' names, and only the program's text has their scopes.
        dump = f" --xla_dump_to={scratch} --xla_dump_hlo_module_re=jit_advance"
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + dump
        translate = systems.build(method, folder)
        translate(texts, k, None, settings.steps)
        with jax.profiler.trace(scratch):
            translate(texts, k, None, settings.steps)
        program, *others = Path(scratch).glob("*after_optimizations.txt")
        if others:
            raise ValueError("these sentences need several programs; profile fewer --rows")
        scopes = {
            name: next((scope for scope in SCOPES if scope in text), REST)
            for name, text in _INSTRUCTION.findall(program.read_text())
        }
        (trace,) = Path(scratch).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(trace)).planes
        spent: Counter[str | None] = Counter()
        for event in (event for plane in planes for line in plane.lines for event in line.events):
            if dict(event.stats).get("hlo_module") == "jit_advance":
                spent[scopes.get(event.name)] += event.duration_ns
    steps = len(texts) * settings.steps
    return {"K": k, "method": method} | {s: spent[s] / 1e6 / steps for s in (*SCOPES, REST)}
