"""The methods' options. Each goes to the strategy that has a field of its name, if it is given."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.strategies.length_model import LengthModel
from cpsbs_jax.strategies.scored_beam import FutureCost
from cpsbs_jax.types import Strategy

# A name, "module:Class", a subclass that is built with k, or a strategy with its own k.
Method = str | type[Strategy] | Strategy
DEFAULT_METHOD, SERVER_METHOD = "pivotal", "trunks"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodOptions(Checked):
    title = "The method"
    method: Method | Sequence[Method] = option(
        DEFAULT_METHOD,
        str,
        "A name, or module:Class.",
    )
    seed: int = option(0, int, "With the line and the repeat, fixes a run.", 0, 2**32 - 1)
    k: int = option(10, int, "Sequences that a run returns; greedy returns one.", 1, MAX_K)
    weight_temperature: float | None = option(
        None, float, "cpsbs: anneal the weights; towards 0 it is beam search.", 1e-12, 1e6
    )
    keep_mass: float | None = option(
        None, float, "cpsbs: the paper's truncation of the candidates. Biased.", above=0, most=1
    )
    stratify: bool | None = option(None, bool, "pivotal: --nostratify keeps to the plain order.")
    groups: int | None = option(None, int, "diverse_beam: how many groups; k by default.", 1)
    diversity_penalty: float | None = option(
        None, float, "diverse_beam: the Hamming penalty; 0.5 by default.", 0
    )
    length_penalty: float | None = option(None, float, "beam: divide by length^this.", -8, 8)
    wu_length_penalty: float | None = option(
        None, float, "beam: divide by (5 + length)/6 to this power.", -8, 8
    )
    coverage_penalty: float | None = option(None, float, "beam: the weight of coverage.", 0, 1e6)
    future_cost: str | FutureCost | None = option(
        None, str, "beam: a look-ahead heuristic, as module:function."
    )
    sibling_penalty: float | None = option(None, float, "beam: a sibling rank's cost.", 0, 1e6)
    prune_threshold: float | None = option(None, float, "beam: drop what trails by more.", 0)
    prune_mass: float | None = option(
        None, float, "beam: keep the candidates that hold this share.", above=0, most=1
    )
    length_model: LengthModel | Sequence[str] | None = option(
        None, list, "beam: fit P(length) on these files: SOURCES,TARGETS."
    )
