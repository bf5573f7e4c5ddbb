"""Conditional Poisson sampling on a vector of log-weights; −inf marks an impossible item.

Every function works under `jit` (with k static), `vmap` and `grad`. Figures are in float32, or in
float64 if the input is.
"""

from cpsbs_jax.cps.survey import (
    fit_weights,
    joint_inclusion_probs,
    proportional_probs,
    sample_pivotal,
)
from cpsbs_jax.cps.weights import (
    NO_SAMPLE,
    inclusion_probs,
    log_inclusion_probs,
    log_partition,
    sample,
    set_log_prob,
    weight_table,
)

__all__ = [
    "NO_SAMPLE",
    "fit_weights",
    "inclusion_probs",
    "joint_inclusion_probs",
    "log_inclusion_probs",
    "log_partition",
    "proportional_probs",
    "sample",
    "sample_pivotal",
    "set_log_prob",
    "weight_table",
]
