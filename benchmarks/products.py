"""The least that a step could take: XLA's products with the decoder's weights, and nothing else."""

import jax
import jax.numpy as jnp

from benchmarks.measuring import fastest
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.layers import project

_ROWS = 256  # enough for the products' full rate


def milliseconds_for_a_row(folder: str) -> float:
    params = Checkpoint.find(folder).params()
    kernels = [leaf for leaf in jax.tree.leaves(params["decoder"]) if leaf.ndim == 2]
    kernels.append(params.get("head", params["embedding"]))
    rows = [jnp.ones((_ROWS, kernel.shape[1])) for kernel in kernels]
    multiply = jax.jit(lambda *both: jax.tree.map(lambda w, x: project(w, x, "highest").T, *both))
    return 1000 * fastest(lambda: jax.block_until_ready(multiply(kernels, rows)), 6) / _ROWS
