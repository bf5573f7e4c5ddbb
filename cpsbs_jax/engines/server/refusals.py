"""What a server cannot do, as it gives no full logits."""

import itertools

from cpsbs_jax.engines.options import CONSTRAINTS, PROCESSORS
from cpsbs_jax.engines.protocol import Workload
from cpsbs_jax.engines.server.client import Refused
from cpsbs_jax.engines.server.connection import Connection
from cpsbs_jax.engines.server.probes import PROMPTS
from cpsbs_jax.strategies import Ancestral, BeamSearch, Trunks

_TRUNCATIONS = ("top_k", "top_p", "min_p")
_NEED_LOGITS = (*CONSTRAINTS, *PROCESSORS, "epsilon")


def check(server: Connection, workload: Workload) -> None:
    options, strategy, examples = workload.distribution, workload.strategy, workload.examples
    for name in (name for name in _NEED_LOGITS if getattr(options, name) is not None):
        raise ValueError(f"{name} needs full logits, which a server does not give")
    if any(example.form for example in examples):
        raise ValueError("a row's constraint needs full logits, which a server does not give")
    is_greedy = type(strategy) is BeamSearch and strategy.k == 1
    if type(strategy) not in (Trunks, Ancestral) and not is_greedy:
        raise ValueError("through a server, leave method out, or give ancestral or greedy")
    if workload.resources.memory_gb is not None:
        raise ValueError("memory_gb does nothing with a server; see concurrency")
    if any(example.choices and not example.choices.by_letter for example in examples):
        raise ValueError("through a server, multiple choice needs letters")
    given = [name for name in _TRUNCATIONS if getattr(options, name) is not None]
    dialect = server.endpoint.dialect
    if len(given) > 1 and not dialect.combines_truncations:
        raise ValueError(f"{dialect.name} has its own order for {' and '.join(given)}; give one")
    least, most = dialect.temperatures
    if options.temperature < least and strategy.weighted:
        raise ValueError(f"{dialect.name} takes no temperature below {least:g}; try method greedy")
    if options.temperature > most and strategy.weighted:
        raise ValueError(f"{dialect.name} takes no temperature above {most:g}")
    if server.context is None and not any(example.choices for example in examples):
        longest = max((len(example.ids) for example in examples), default=0)
        _try_longest(server, longest + options.max_new_tokens - 1)


def _try_longest(server: Connection, length: int) -> None:
    """A gateway does not say how long a prompt may be, so we send the longest that we may need."""
    query = server.endpoint.query(PROMPTS[0])
    prompt = list(itertools.islice(itertools.cycle(query.prompt), max(length, 1)))
    try:
        server.ask(query._replace(prompt=prompt))
    except Refused as error:
        raise ValueError(f"no room for the longest prompt with max_new_tokens: {error}") from None


def check_for_letters(server: Connection, workload: Workload) -> None:
    check(server, workload)
    options = workload.distribution
    for name in (name for name in _TRUNCATIONS if getattr(options, name) is not None):
        raise ValueError(f"through a server, multiple choice does not go with {name}")
    if options.temperature != 1 and not server.reporting.tempered:
        raise ValueError(
            "this server lists its figures before the temperature, so multiple choice needs "
            "temperature 1; or start vLLM with --logprobs-mode processed_logprobs"
        )
