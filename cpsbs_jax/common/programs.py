"""Keeps a long session from holding more compiled programs than Linux can map.

On a CPU each kernel of a program takes three memory mappings, and a beam loop has hundreds of
kernels. JAX keeps every program, so a sweep over some fifty settings would reach the usual limit
of 65,530 mappings, where the process crashes.
"""

from pathlib import Path

import jax

from cpsbs_jax.common import kept

_MAPPINGS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_MAPPINGS_OF_A_KERNEL = 3


def kernels() -> int:
    """How many are loaded: each is a mapping that is executable, and that no file backs."""
    return _MAPPINGS.read_bytes().count(b" r-xp 00000000 00:00 0")


def make_room() -> None:
    """Drops JAX's programs once they take half the limit. Those in use compile again.

    It reads the whole list of mappings, so call it once for a batch, or in the body of a jitted
    function, which runs only when a new program is being made.
    """
    if _LIMIT.exists() and _MAPPINGS_OF_A_KERNEL * kernels() > int(_LIMIT.read_text()) / 2:
        jax.clear_caches()
        kept.forget()
