"""What a server does not say, learnt by asking it: its weights, and what its lists mean."""

import math
import statistics

from cpsbs_jax.engines.server.client import Refused
from cpsbs_jax.engines.server.dialects import BAN, LlamaCpp, Query
from cpsbs_jax.engines.server.endpoint import Endpoint
from cpsbs_jax.engines.server.listings import Listing, Reporting, Sampling

# Stored jobs are compared on these, so they never change.
PROMPTS = (
    "a list of the words",
    "Q: How many days are there in a leap year, and why?\nA:",
    "def f(a, b):\n    return",
    "Once upon a time, far away, there",
)
# On average, in log-probability. It is one step of bfloat16 at a logit between 16 and 32.
_TOLERANCE = 0.125
_WARM, _SEEDS = 2.0, 40
_MOST_MASS = 1.02  # of rounded probabilities

Probe = list[dict[str, float]]  # for each prompt, the log-probabilities of the likeliest ids


def agree(first: Probe, second: Probe) -> bool:
    """Whether two probes differ by no more than a server's rounding."""
    if len(first) != len(second):
        return False
    gaps = [gap for a, b in zip(first, second, strict=True) for gap in (*_gaps(a, b), *_gaps(b, a))]
    return statistics.fmean(gaps) <= _TOLERANCE


def _gaps(listed: dict[str, float], other: dict[str, float]) -> list[float]:
    """A token that the other list lacks is at most as likely there as its last."""
    last = min(other.values())
    return [
        abs(log_prob - other[token]) if token in other else max(log_prob - last, 0.0)
        for token, log_prob in listed.items()
    ]


def probe(endpoint: Endpoint) -> Probe:
    """At temperature 1 and with no truncation, every way of listing gives the same figures."""
    listings = (_listing(endpoint, endpoint.query(prompt)) for prompt in PROMPTS)
    return [{str(t): math.log(p) for t, p in listing.items() if p} for listing in listings]


def _listing(endpoint: Endpoint, query: Query) -> Listing:
    for seed in range(_SEEDS):
        # A bias on the end token would spoil the figures, so another seed has to do.
        if listing := endpoint.ask(query._replace(seed=seed))[0].listing:
            return listing
    raise ValueError(f"the server at {endpoint.client.url} lists no tokens")


def reporting(endpoint: Endpoint) -> Reporting:
    """Servers have flags for when they take their figures, and do not say how those are set."""
    query = endpoint.query(PROMPTS[0])
    plain = _listing(endpoint, query)
    if not 0 < sum(plain.values()) < _MOST_MASS:
        raise ValueError("the server lists logits, and not probabilities; see its --logprobs-mode")
    warm = _listing(endpoint, query._replace(sampling=Sampling(_WARM)))
    both = sorted((t for t in plain if plain[t] and warm.get(t)), key=plain.__getitem__)
    gap, warm_gap = (math.log(listing[both[-1]] / listing[both[0]]) for listing in (plain, warm))
    is_tempered = warm_gap < gap * (1 + 1 / _WARM) / 2
    if isinstance(endpoint.dialect, LlamaCpp):  # its figures follow all of the settings, or none
        return Reporting(is_tempered, is_tempered, is_tempered)
    # Tokens that tie for the second place may all stay.
    cut = _listing(endpoint, query._replace(sampling=Sampling(_WARM, top_k=2)))
    is_truncated = sum(p > 0 for p in cut.values()) < len(both)
    best = both[-1]
    try:
        banned = _listing(endpoint, query._replace(bias={best: BAN}))
    except Refused:  # plain samples need no bias
        banned = plain
    return Reporting(is_tempered, is_truncated, banned.get(best, 0) < plain[best] / 2)
