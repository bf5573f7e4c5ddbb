"""The sampler for some examples: one that decodes, or one that scores their listed options."""

from collections.abc import Sequence

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.listed import ListedSampler
from cpsbs_jax.engines.system import System
from cpsbs_jax.search.steps import PerToken
from cpsbs_jax.types import Strategy


def sampler_for(
    system: System,
    strategy: Strategy,
    examples: Sequence[Example],
    runs: int,
    per_token: PerToken | None = None,
) -> KeyedSampler:
    kind = ListedSampler if any(example.choices for example in examples) else KeyedSampler
    return kind(system, strategy, examples, runs, per_token)
