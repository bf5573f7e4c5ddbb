"""The ways to choose the next beam, one to a file."""

from cpsbs_jax.strategies.ancestral import Ancestral
from cpsbs_jax.strategies.arithmetic import Arithmetic
from cpsbs_jax.strategies.beam import BeamSearch
from cpsbs_jax.strategies.calibrated import Calibrated
from cpsbs_jax.strategies.cpsbs import CPSBS, Hindsight
from cpsbs_jax.strategies.diverse_beam import DiverseBeam
from cpsbs_jax.strategies.pivotal import Pivotal
from cpsbs_jax.strategies.scored_beam import ScoredBeam
from cpsbs_jax.strategies.stochastic_beam import StochasticBeam
from cpsbs_jax.strategies.sum_and_sample import SumAndSample
from cpsbs_jax.strategies.trunks import Trunks

__all__ = [
    "CPSBS",
    "Ancestral",
    "Arithmetic",
    "BeamSearch",
    "Calibrated",
    "DiverseBeam",
    "Hindsight",
    "Pivotal",
    "ScoredBeam",
    "StochasticBeam",
    "SumAndSample",
    "Trunks",
]
