"""Keeps the cache of compiled programs whole and bounded."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

MAX_BYTES = 2 * 10**9
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def set_up() -> None:
    import jax

    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "cpsbs_jax" if chosen is None else Path(chosen)
    if chosen is None:  # a folder that the user chose is theirs to bound
        jax.config.update("jax_compilation_cache_dir", str(folder))
        trim(folder, MAX_BYTES)
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *where: Any) -> None:
        # JAX warns, compiles again, and then stores the program only if no file is in its way.
        if (damaged := _UNREADABLE.match(str(message))) is None:
            return show(message, *where)
        for entry in folder.glob(f"{damaged[1]}-*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = mend_or_show  # type: ignore[assignment]


def trim(folder: Path, most_bytes: int) -> None:
    """Removes the entries that were read longest ago, until the rest fit."""
    with contextlib.suppress(OSError):  # another run may be trimming too
        entries = {path: path.stat() for path in folder.glob("*-cache")}
        held = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_atime):
            held += entries[path].st_size
            if held > most_bytes:
                path.unlink()
