"""Keeps what tracing gave from one command to the next.

JAX's own cache finds a compiled program only once it has traced it again, which takes seconds. Here
a traced program is found by all that went into it: this package's source, the libraries and their
settings, and the arguments' shapes. Nothing is kept that depends on a user's code.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import flax
import jax
import jaxlib
import numpy as np
from jax import export
from jax.sharding import Mesh

from cpsbs_jax.common.hardware import tuning

Value = TypeVar("Value")

# The command sets it. A call from Python keeps nothing, and leaves JAX as its caller set it up.
folder: Path | None = None
MOST_FILES = 256
_PACKAGE = Path(__file__).parent.parent
_VERSIONED = "cpsbs_jax", "jax", "jaxlib", "numpy", "builtins"

_compiled: dict[Hashable, tuple[Future[jax.stages.Compiled], jax.tree_util.PyTreeDef] | None] = {}
_tracing, _compilers = threading.RLock(), ThreadPoolExecutor(4)


class Program(Generic[Value]):
    """`jax.jit` of a function whose first `static` arguments are static."""

    def __init__(self, function: Callable[..., Value], static: int, donated: int | None = None):
        self._function, self._static, self._donated = function, static, donated
        self.jitted = jax.jit(function, static_argnums=range(static), donate_argnums=donated)

    def __call__(self, *arguments: object) -> Value:
        if (found := self.prepare(*arguments)) is None:
            return self.jitted(*arguments)
        compiling, structure = found
        results = compiling.result()(*map(jax.tree.leaves, arguments[self._static :]))
        return jax.tree.unflatten(structure, results)

    def prepare(
        self, *arguments: object
    ) -> tuple[Future[jax.stages.Compiled], jax.tree_util.PyTreeDef] | None:
        """Begins to compile it in the background, if it is kept. Shapes may stand for arrays."""
        if folder is None or jax.device_count() > 1:
            return None
        static, traced = arguments[: self._static], arguments[self._static :]
        leaves, structure = jax.tree.flatten(traced)
        kinds = tuple(map(_kind_of, leaves))
        key = self, static, structure, kinds
        with _tracing:
            if key not in _compiled:
                shapes = [jax.ShapeDtypeStruct(*kind[:2], weak_type=kind[2]) for kind in kinds]
                cause = self._function.__name__, static, structure, str(kinds)
                _compiled[key] = self._begin(cause, static, jax.tree.unflatten(structure, shapes))
            return _compiled[key]

    def _begin(
        self, cause: object, static: tuple, shapes: tuple
    ) -> tuple[Future[jax.stages.Compiled], jax.tree_util.PyTreeDef] | None:
        if _file_for(cause) is None:
            return None
        stored, structure = recall(cause, lambda: self._export(static, shapes))
        exported = export.deserialize(stored)
        donated = None if self._donated is None else self._donated - self._static
        jitted = jax.jit(exported.call, donate_argnums=donated)
        return _compilers.submit(jitted.lower(*map(jax.tree.leaves, shapes)).compile), structure

    def _export(self, static: tuple, shapes: tuple) -> tuple[bytearray, jax.tree_util.PyTreeDef]:
        """The program on lists of arrays, as JAX stores no others, and its result's structure."""
        given, structures = list(map(jax.tree.structure, shapes)), []

        def on_lists(*lists: list[jax.Array]) -> list[jax.Array]:
            result = self._function(*static, *map(jax.tree.unflatten, given, lists))
            structures.append(jax.tree.structure(result))
            return jax.tree.leaves(result)

        exported = export.export(jax.jit(on_lists))(*map(jax.tree.leaves, shapes))
        return exported.serialize(), structures[0]


def program(
    static: int, donated: int | None = None
) -> Callable[[Callable[..., Value]], Program[Value]]:
    return lambda function: Program(function, static, donated)


def forget() -> None:
    """Drops the compiled programs that are loaded. The files stay."""
    _compiled.clear()


def recall(cause: object, work_out: Callable[[], Value]) -> Value:
    """What `work_out` gives, which must follow from `cause` and this package's code alone."""
    if (file := _file_for(cause)) is None:
        return work_out()
    # A file that is missing, or that a kill cut short, is made again.
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(file.read_bytes())
    value = work_out()
    with contextlib.suppress(OSError):  # a folder that cannot be written only costs time
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(value))
        partial.replace(file)
        for oldest in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-MOST_FILES]:
            oldest.unlink()
    return value


def _kind_of(array: Any) -> tuple[tuple[int, ...], np.dtype, bool]:
    kind = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
    return kind.shape, kind.dtype, kind.weak_type


def _file_for(cause: object) -> Path | None:
    """None if nothing is kept, or if the cause holds code that could change unseen."""
    if folder is None:
        return None
    settings = repr(sorted(jax.config.values.items())), jax.devices()[0].device_kind, tuning()
    description = io.BytesIO()
    try:
        _Describer(description).dump((_code(), settings, cause))
    except (pickle.PicklingError, AttributeError, TypeError):  # the last two for local functions
        return None
    return folder / hashlib.sha256(description.getvalue()).hexdigest()


@functools.cache
def _code() -> tuple[str, ...]:
    source = b"\0".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))
    versions = (library.__version__ for library in (jax, jaxlib, flax, np))
    return hashlib.sha256(source).hexdigest(), sys.version, *versions


class _Describer(pickle.Pickler):
    """Writes equal values alike, and refuses the classes and functions of other packages."""

    def __init__(self, file: io.BytesIO):
        super().__init__(file)
        self.fast = True  # or else it would note which equal values are one object

    def persistent_id(self, value: object) -> str | None:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_code and str(value.__module__).partition(".")[0] not in _VERSIONED:
            raise pickle.PicklingError
        return str(value) if isinstance(value, Mesh | jax.ShapeDtypeStruct) else None
