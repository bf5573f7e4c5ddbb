"""Keeps compiled programs from one job to the next."""

import contextlib
import os
import re
import warnings
from pathlib import Path

MAX_BYTES = 2 * 10**9
_DAMAGED = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.-]+)'")


def set_up() -> None:
    import jax

    from cpsbs_jax.common import kept

    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "cpsbs_jax" if chosen is None else Path(chosen)
    if chosen is None:  # a folder that the user chose is theirs to bound
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    is_local = chosen != "" and "://" not in (chosen or "")
    if is_local and jax.config.values["jax_enable_compilation_cache"]:
        kept.folder = folder / "traced"
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *where: object) -> None:
        """JAX replaces no entry that a kill cut short, and adds none beside an undated one."""
        damaged = _DAMAGED.match(str(message))
        if damaged and damaged[1] == "reading":
            entries = list(folder.glob(f"{damaged[2]}-*-cache"))
        elif damaged and chosen is None and "-atime" in str(message):
            dated = {stamp.name.removesuffix("-atime") for stamp in folder.glob("*-atime")}
            entries = [
                e for e in folder.glob("*-cache") if e.name.removesuffix("-cache") not in dated
            ]
        else:
            return show(message, *where)  # type: ignore[arg-type]
        for entry in entries:
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = mend_or_show  # type: ignore[assignment]
