"""A Flax decoder's cache: a pool on a CPU, and a row for each slot on an accelerator."""

from cpsbs_jax.common.hardware import tuning
from cpsbs_jax.search.cache.base import Cache
from cpsbs_jax.search.cache.pool import Pool
from cpsbs_jax.search.cache.slot_rows import SlotRows


def cache_kind() -> type[Cache]:
    return Pool if tuning().piecewise else SlotRows
