"""What a server cannot do, as it gives no full logits."""

import itertools
from typing import cast

from cpsbs_jax.common.checked import listed
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.server.client import Refused
from cpsbs_jax.engines.server.model import ServerModel
from cpsbs_jax.engines.server.probes import PROMPTS
from cpsbs_jax.strategies import Ancestral, BeamSearch, Trunks
from cpsbs_jax.types import Strategy

_TRUNCATIONS = ("top_k", "top_p", "min_p")
_NEED_LOGITS: tuple[str, ...] = (
    "regex",
    "choices",
    "json_schema",
    "potential",
    "epsilon",
    "features",
)
_NEED_LOGITS += ("min_new_tokens", "no_repeat_ngram_size", "repetition_penalty", "processors")


def check(inputs: Inputs, strategy: Strategy) -> None:
    model, options = cast(ServerModel, inputs.model), inputs.options
    for name in (name for name in _NEED_LOGITS if getattr(options, name, None) is not None):
        raise ValueError(f"{name} needs full logits, which a server does not give")
    if any(example.form for example in inputs.examples):
        raise ValueError("a row's constraint needs full logits, which a server does not give")
    if set(map(str, listed(getattr(options, "estimator", ())))) - {"ht", "normalized"}:
        raise ValueError("through a server, the estimator is ht or normalized")
    is_greedy = type(strategy) is BeamSearch and strategy.k == 1
    if type(strategy) not in (Trunks, Ancestral) and not is_greedy:
        raise ValueError("through a server, leave method out, or give ancestral or greedy")
    if options.memory_gb is not None:
        raise ValueError("memory_gb does nothing with a server; see concurrency")
    if any(each.choices for each in inputs.examples) and not getattr(options, "letters", False):
        raise ValueError("through a server, multiple choice needs letters")
    given = [name for name in _TRUNCATIONS if getattr(options, name) is not None]
    dialect = model.endpoint.dialect
    if len(given) > 1 and not dialect.combines_truncations:
        raise ValueError(f"{dialect.name} has its own order for {' and '.join(given)}; give one")
    least, most = dialect.temperatures
    if options.temperature < least and strategy.weighted:
        raise ValueError(f"{dialect.name} takes no temperature below {least:g}; try method greedy")
    if options.temperature > most and strategy.weighted:
        raise ValueError(f"{dialect.name} takes no temperature above {most:g}")
    if model.context is None and not any(example.choices for example in inputs.examples):
        _try_longest(model, max(map(len, inputs.encoded), default=0) + options.max_new_tokens - 1)


def _try_longest(model: ServerModel, length: int) -> None:
    """A gateway does not say how long a prompt may be, so we send the longest that we may need."""
    query = model.endpoint.query(PROMPTS[0])
    prompt = list(itertools.islice(itertools.cycle(query.prompt), max(length, 1)))
    try:
        model.ask(query._replace(prompt=prompt))
    except Refused as error:
        raise ValueError(f"no room for the longest prompt with max_new_tokens: {error}") from None


def check_for_letters(model: ServerModel, options: TargetOptions) -> None:
    for name in (name for name in _TRUNCATIONS if getattr(options, name) is not None):
        raise ValueError(f"through a server, multiple choice does not go with {name}")
    if options.temperature != 1 and not model.reporting.tempered:
        raise ValueError(
            "this server lists its figures before the temperature, so multiple choice needs "
            "temperature 1; or start vLLM with --logprobs-mode processed_logprobs"
        )
