"""Conditional Poisson sampling on a vector of log-weights; −inf marks an impossible item.

Every function computes in float32 and works under `jit` (with k static), `vmap` and `grad`.
"""

from cpsbs_jax.cps.survey import fit_weights, joint_inclusion_probs
from cpsbs_jax.cps.weights import (
    inclusion_probs,
    log_inclusion_probs,
    log_partition,
    sample,
    set_log_prob,
    weight_table,
)

__all__ = [
    "fit_weights",
    "inclusion_probs",
    "joint_inclusion_probs",
    "log_inclusion_probs",
    "log_partition",
    "sample",
    "set_log_prob",
    "weight_table",
]
