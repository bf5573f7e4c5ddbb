"""Users' own code, named as module:function."""

import hashlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


def import_function(path: str) -> Callable[..., Any]:
    """The callable named "module:function"; the module may be in the working directory."""
    module, _, name = path.partition(":")
    if not module or not name:
        raise ValueError(f"{path!r} is neither a known name nor of the form module:function")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise ValueError(f"cannot import {path}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise ValueError(f"{path} is a {type(found).__name__}, not a function")
    return found


def source_files(names: Iterable[object]) -> list[Path]:
    """The file of each module:function among `names`, and the files beside it that it imports."""
    files: list[Path] = []

    def visit(module: ModuleType | None, beside: Path | None) -> None:
        if not getattr(module, "__file__", None):
            return
        file = Path(vars(module)["__file__"]).resolve()
        if file in files or not file.is_file() or beside not in (None, file.parent):
            return
        files.append(file)
        for value in list(vars(module).values()):
            visit(inspect.getmodule(value), file.parent)

    for name in names:
        if isinstance(name, str) and ":" in name:
            import_function(name)
            visit(sys.modules[name.partition(":")[0]], None)
    return files


def source_digest(names: Sequence[object]) -> str | None:
    """What tells this code from an edited version; None if `names` has none of a user's own."""
    sources = list(map(Path.read_bytes, source_files(names)))
    for own in (name for name in names if not isinstance(name, str | None)):
        try:
            sources.append(inspect.getsource(own).encode())  # type: ignore[arg-type]
        except (OSError, TypeError):  # an instance, or a function that was typed at a prompt
            sources.append(re.sub(" at 0x[0-9a-f]+", "", repr(own)).encode())
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else None
