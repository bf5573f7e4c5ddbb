"""Keeps traced loops on disk. JAX's own cache saves compiling a program, but not tracing it."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import flax
import jax
import jax.export
from jax import Array

from cpsbs_jax.common import storage
from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.engines.flax.compiled import LaneStatus
from cpsbs_jax.engines.flax.devices import Devices
from cpsbs_jax.models.transformer import Transformer
from cpsbs_jax.search.lanes import Lanes
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.types import Beams, Decoder, PyTree

# `compiled.advance`
Loop = Callable[..., tuple[Lanes, LaneStatus]]

folder: Path | None = None  # The command sets it. A library call writes no file.
_CHECKSUM_BYTES = 32
_loaded: dict[tuple, Callable] = {}


def can_keep(decoder: Decoder, rules: Rules) -> bool:
    """Only if all the code is ours, as we cannot tell when a user's has changed."""
    statics = [
        getattr(node, field.name)
        for node in (rules, rules.target, rules.strategy)
        for field in dataclasses.fields(node)
        if not field.metadata.get("pytree_node", True) and field.name != "_kind"
    ]
    return (
        folder is not None
        and jax.device_count() == 1
        and type(decoder) is Transformer
        and type(rules.strategy).__module__.startswith("cpsbs_jax.")
        and all(isinstance(value, int | tuple | None) for value in statics)
    )


def call(
    loop: Loop, decoder: Decoder, devices: Devices, state: Lanes, *others: PyTree
) -> tuple[Lanes, LaneStatus]:
    """`loop` on these arguments, from its stored trace if there is one."""
    arrays, of_state = jax.tree.flatten(state)
    leaves, of_others = jax.tree.flatten(others)

    # A stored trace takes and gives only Python's own containers.
    def on_lists(arrays: list, leaves: list) -> tuple[list, Array, Array, dict[str, PyTree]]:
        arguments = jax.tree.unflatten(of_state, arrays), *jax.tree.unflatten(of_others, leaves)
        state, (busy, steps, results) = loop(decoder, devices, *arguments)
        return jax.tree.leaves(state), busy, steps, results._asdict()

    key = decoder, of_state, of_others, tuple(map(jax.typeof, arrays + leaves)), tuning()
    if key not in _loaded:
        assert folder is not None
        file = folder / f"traced-{storage.digest([_surroundings(), repr(key)])}-cache"
        program = _read(file)
        if program is None:
            program = bytes(jax.export.export(jax.jit(on_lists))(arrays, leaves).serialize())
            _write(file, program)
        _loaded[key] = jax.jit(jax.export.deserialize(bytearray(program)).call, donate_argnums=0)
    arrays, busy, steps, results = _loaded[key](arrays, leaves)
    return jax.tree.unflatten(of_state, arrays), LaneStatus(busy, steps, Beams(**results))


@functools.cache
def _surroundings() -> str:
    """Whatever else a trace depends on: our source, the libraries and their settings."""
    source = storage.digest_files(sorted(Path(__file__).parents[2].rglob("*.py")))
    settings = sorted(jax.config.values.items())
    return repr((source, jax.__version__, flax.__version__, jax.default_backend(), settings))


def _read(file: Path) -> bytes | None:
    """None if it is absent or damaged."""
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        checksum, program = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(program).digest():
            return program
    return None


def _write(file: Path, program: bytes) -> None:
    with contextlib.suppress(OSError):  # a run needs no cache
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(program).digest() + program)
