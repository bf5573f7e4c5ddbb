"""A check that a server draws its tokens by the probabilities that it lists, and anew each time.

We bet on each token of a few short samples. A bet on an event of listed probability p, at the
odds factor θ, multiplies our wealth by θ / (1 + p(θ − 1)) if the event happens, and by
1 / (1 + p(θ − 1)) if not. That is fair against an honest server, so the chance that the wealth ever
reaches W is at most 1/W (Ville's inequality), whatever the model.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from cpsbs_jax.engines.server.dialects import Position, Query
from cpsbs_jax.engines.server.endpoint import Endpoint

_PROMPTS = "a list of the words", "Some time later, a"
_SEEDS, _TOKENS = 5, 12
_ODDS_FACTORS = 1 / 4, 4.0, 32.0
_FALSE_ALARMS = 1e-8
_CONTEXT = 4  # a watermark draws by a hash of about so many tokens

Bet = tuple[float, bool]  # an event's probability, and whether it happened


def check(endpoint: Endpoint) -> None:
    queries = [endpoint.query(text, _TOKENS) for text in _PROMPTS for _ in range(_SEEDS)]
    queries = [query._replace(seed=seed) for seed, query in enumerate(queries, 1)]
    with ThreadPoolExecutor(len(queries)) as pool:
        replies = list(pool.map(endpoint.ask, queries))
    on_likeliest, on_repeats = _bets(queries, replies, endpoint.token_bytes)
    wealths = [_log_wealth(bets, f) for bets in (on_likeliest, on_repeats) for f in _ODDS_FACTORS]
    if max(wealths) > math.log(len(wealths) / _FALSE_ALARMS):
        raise ValueError(
            f"the server at {endpoint.client.url} does not draw tokens by the probabilities that "
            "it lists; start it with no speculative decoding and no watermark"
        )


def _bets(
    queries: Sequence[Query], replies: Sequence[list[Position]], token_bytes: Sequence[bytes]
) -> tuple[list[Bet], list[Bet]]:
    """On the likeliest token, and on the one that was last drawn after the same few tokens."""
    on_likeliest: list[Bet] = []
    on_repeats: list[Bet] = []
    drawn_after: dict[tuple[int, ...], int] = {}
    for query, positions in zip(queries, replies, strict=True):
        for context, token, chances in _fair_positions(query, positions, token_bytes):
            likeliest = max(sorted(chances), key=chances.__getitem__)
            on_likeliest.append((chances[likeliest], token == likeliest))
            if (earlier := drawn_after.get(context)) in chances:
                on_repeats.append((chances[earlier], token == earlier))
            drawn_after[context] = token
    return on_likeliest, on_repeats


def _fair_positions(
    query: Query, positions: list[Position], token_bytes: Sequence[bytes]
) -> Iterator[tuple[tuple[int, ...], int, dict[int, float]]]:
    """The context, the token, and the chances given that the token is listed and whole.

    llama.cpp shows a list only if the drawn token leaves no character unfinished.
    """

    def is_whole(token: int) -> bool:
        return token_bytes[token].decode(errors="ignore").encode() == token_bytes[token]

    tokens = list(query.prompt)
    for place, (token, _, listing) in enumerate(positions):
        if not is_whole(token):
            return
        masses = {t: p for t, p in (listing or {}).items() if p and is_whole(t)}
        # Speculative decoding begins after the first token, which would only blunt the test.
        if place > 0 and token in masses:
            total = sum(masses.values())
            yield tuple(tokens[-_CONTEXT:]), token, {t: p / total for t, p in masses.items()}
        tokens.append(token)


def _log_wealth(bets: Sequence[Bet], factor: float) -> float:
    return sum(won * math.log(factor) - math.log1p(p * (factor - 1)) for p, won in bets)
