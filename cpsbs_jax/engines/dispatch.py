"""The sampler and the scorer of whichever engine a model is on."""

from collections.abc import Sequence

from cpsbs_jax.engines.flax.model import FlaxModel
from cpsbs_jax.engines.flax.sampler import FlaxSampler
from cpsbs_jax.engines.flax.scorer import FlaxScorer
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.listed import ListedSampler
from cpsbs_jax.engines.model import Model, Pair
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.protocol import PairScorer, Sampler
from cpsbs_jax.engines.server import refusals
from cpsbs_jax.engines.server.model import ServerModel
from cpsbs_jax.engines.server.sampler import ServerSampler, ServerScorer
from cpsbs_jax.search.steps import PerToken
from cpsbs_jax.strategies import Pivotal, Trunks
from cpsbs_jax.types import Strategy


def sampler_for(
    inputs: Inputs, strategy: Strategy, runs: int, per_token: PerToken | None = None
) -> Sampler:
    """For requests of about `runs` runs. What cannot fit in the memory is refused here."""
    has_choices = any(example.choices for example in inputs.examples)
    if isinstance(inputs.model, ServerModel):
        refusals.check(inputs, strategy)
        if not has_choices:
            return ServerSampler(inputs, strategy, runs)
        # Every option is scored, so there is nothing to branch from.
        strategy = Pivotal(strategy.k) if isinstance(strategy, Trunks) else strategy
        return ListedSampler(inputs, strategy, ServerScorer)
    _refuse_for_servers(inputs.options)
    if isinstance(strategy, Trunks):
        raise ValueError("the method trunks is for a server")
    if has_choices:
        return ListedSampler(inputs, strategy, scorer_for)
    if isinstance(inputs.model, FlaxModel):
        return FlaxSampler(inputs, strategy, runs, per_token)
    from cpsbs_jax.engines.torch.sampler import TorchSampler  # PyTorch is optional

    return TorchSampler(inputs, strategy, runs, per_token)


def scorer_for(model: Model, pairs: Sequence[Pair], options: TargetOptions) -> PairScorer:
    if isinstance(model, ServerModel):
        raise ValueError("scoring a given text needs full logits, which a server does not give")
    _refuse_for_servers(options)
    if isinstance(model, FlaxModel):
        return FlaxScorer(model, pairs, options)
    from cpsbs_jax.engines.torch.model import TorchModel
    from cpsbs_jax.engines.torch.scorer import TorchScorer

    assert isinstance(model, TorchModel)
    return TorchScorer(model, pairs, options)


def _refuse_for_servers(options: TargetOptions) -> None:
    if options.concurrency is not None:
        raise ValueError("concurrency goes with a server")
