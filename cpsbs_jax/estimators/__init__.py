"""From weighted samples to estimates and error bars."""

from cpsbs_jax.estimators import stepwise
from cpsbs_jax.estimators.inclusion import frequency_inclusion, hindsight_log_inclusion
from cpsbs_jax.estimators.intervals.error_bars import error_bar
from cpsbs_jax.estimators.weighted import weighted_estimate

__all__ = [
    "error_bar",
    "frequency_inclusion",
    "hindsight_log_inclusion",
    "stepwise",
    "weighted_estimate",
]
