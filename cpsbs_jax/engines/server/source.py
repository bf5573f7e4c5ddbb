"""One prompt's continuations from a server, each to its end as we define it."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cpsbs_jax.engines.server.connection import Connection
from cpsbs_jax.engines.server.dialects import BAN, Position, Query
from cpsbs_jax.engines.server.listings import LISTED, Listing, Reader, Sampling, Step
from cpsbs_jax.engines.server.trunks import Ask, Tokens

Map = Callable[[Callable[[Ask], list[Step]], Iterable[Ask]], Iterable[list[Step]]]
# Each try multiplies a token's odds by e to this power. More would round the other figures away.
_TILT, _MOST_TRIES = 4.0, 50
# A token outside a ban is given up after this many times the draws that one takes on average.
_MOST_WAITS = 30


class Ending:
    """Where a sequence ends: at an end token, at a stop string, or at the length limit."""

    def __init__(self, eos_ids: Sequence[int], stops: Sequence[str], table: object, limit: int):
        """`table` is the stop strings' automaton, if there are any."""
        self.eos_ids, self.stops, self.limit = eos_ids, stops, limit
        self._table = None if table is None else np.asarray(table)

    def finish(self, tokens: Sequence[int]) -> int | None:
        """The length at which these tokens finish, if they do."""
        state = 0
        for length, token in enumerate(tokens, 1):
            state = 0 if self._table is None else self._table[state, token]
            if state < 0 or token in self.eos_ids:
                return length
        return None

    def reached(self, tokens: Tokens) -> bool:
        """For tokens that had not finished before the last."""
        # A stop string has few bytes, but tokens that write nothing may lie between them.
        last = tokens if self.stops else tokens[-1:]
        return len(tokens) >= self.limit or self.finish(last) is not None


class ServerSource:
    """A `trunks.Source`."""

    def __init__(
        self,
        server: Connection,
        prompt: Sequence[int],
        sampling: Sampling,
        ending: Ending,
        in_flight: Map = map,
        given_up: threading.Event | None = None,
    ):
        self._server, self._prompt, self._ending = server, prompt, ending
        self._in_flight, self._given_up = in_flight, given_up
        self._reader = Reader(sampling, server.reporting, server.vocabulary)
        self.decoded: list[int] = []  # the tokens of each reply

    def has_ended(self, tokens: Tokens) -> bool:
        return self._ending.reached(tokens)

    def continuations(self, asks: Sequence[Ask]) -> list[list[Step]]:
        return list(self._in_flight(self._continuation, asks))

    def _continuation(self, ask: Ask) -> list[Step]:
        """It may take several requests, as a ban lasts for a reply and a server may stop early."""
        tokens, steps, seeds = ask.prefix, list[Step](), np.random.default_rng(ask.seed)
        stops = self._ending.stops
        while not self.has_ended(tokens):
            if ask.banned and not steps:
                drawn = [self._step_outside_ban(ask, seeds)]
            else:
                limit = self._ending.limit - len(tokens)
                positions = self._draw(tokens, limit, seeds, stops)
                # Any further request may be in a thought, where no stop string counts.
                stops = ()
                length = self._ending.finish([*tokens, *(each.token for each in positions)])
                drawn = self._steps(tokens, positions[: length and length - len(tokens)])
            tokens = (*tokens, *(step.token for step in drawn))
            steps += drawn
        return steps

    def _draw(
        self,
        tokens: Tokens,
        limit: int,
        seeds: np.random.Generator,
        stops: Sequence[str],
        banned: Tokens = (),
    ) -> list[Position]:
        query = self._query(tokens, limit, self._reader.sampling, int(seeds.integers(2**31 - 1)))
        query = query._replace(bias=dict.fromkeys(banned, BAN), stops=stops)
        return self._ask(query)[:limit]

    def _step_outside_ban(self, ask: Ask, seeds: np.random.Generator) -> Step:
        """A gateway may drop the ban. To draw until it is kept gives the same distribution."""
        for _ in range(math.ceil(_MOST_WAITS / ask.unbanned)):
            (position,) = self._draw(ask.prefix, 1, seeds, self._ending.stops, ask.banned)
            token, chance, listing = position
            if token in ask.banned:
                continue
            if listing and max(listing, key=listing.__getitem__) not in ask.banned:
                chance *= ask.unbanned  # these figures are from after the ban
                return Step(token, chance, chance)
            return self._steps(ask.prefix, [position])[0]
        raise ValueError("the server ignores logit_bias, and draws only the tokens that it lists")

    def _steps(self, prefix: Tokens, positions: Sequence[Position]) -> list[Step]:
        steps: list[Step] = []
        for token, chance, listing in positions:
            if not self._reader.sampling.temperature:
                step = Step(token)  # the figures are not those of a sample
            elif listing:
                step = self._reader.step(token, chance, listing)
            else:
                step = self._unlisted_step((*prefix, *(each.token for each in steps)), token)
            steps.append(step)
        return steps

    def _unlisted_step(self, prefix: Tokens, token: int) -> Step:
        """A token that came with no figures, which take more requests."""
        chance, listing = self.figures(prefix, token)
        reporting = self._reader.reporting._replace(truncated=False)
        return self._reader._replace(reporting=reporting).step(token, chance, listing)

    def figures(self, prefix: Tokens, token: int) -> tuple[float, Listing]:
        """A given token's probability after `prefix`, and the list there, with no truncation.

        SGLang lists it when asked to. Elsewhere a bias on the token brings it into the list, and
        one on the end token makes llama.cpp draw a token for which it lists anything. Both are
        then taken out of the figures again.
        """
        sampling, reporting = Sampling(self._reader.sampling.temperature), self._reader.reporting
        scale = sampling.temperature if reporting.tempered else 1.0
        tilts = dict.fromkeys([self._ending.eos_ids[0], token], 0.0)
        for seed in range(_MOST_TRIES):
            bias = {each: tilt * scale for each, tilt in tilts.items() if tilt}
            query = self._query(prefix, 1, sampling, seed)._replace(bias=bias, wanted=[token])
            if self._server.endpoint.dialect.has_gaps:  # so that tilted tokens push no others out
                query = query._replace(listed=LISTED + len(tilts))
            drawn, chance, listing = self._ask(query)[0]
            known = {**listing, drawn: chance} if listing else {}
            if known.get(token):
                untilted = _untilted(known, tilts) if reporting.biased else known
                return untilted[token], untilted
            tilts[token if known else self._ending.eos_ids[0]] += _TILT
        if not reporting.biased:
            raise ValueError(
                "the server, or a gateway before it, ignores logit_bias, which is needed for the "
                "probability of a token that it does not list"
            )
        return 0.0, known

    def _query(self, tokens: Tokens, limit: int, sampling: Sampling, seed: int) -> Query:
        prompt, name = [*self._prompt, *tokens], self._server.endpoint.served_as
        return Query(name, prompt, limit, sampling, seed, LISTED, stop_ids=self._ending.eos_ids)

    def _ask(self, query: Query) -> list[Position]:
        positions = self._server.ask(query, self._given_up)
        self.decoded.append(len(positions))
        return positions


def _untilted(listing: Listing, tilts: dict[int, float]) -> Listing:
    masses = {token: p * math.exp(-tilts.get(token, 0)) for token, p in listing.items()}
    total = sum(masses.values()) + max(1 - sum(listing.values()), 0)
    return {token: mass / total for token, mass in masses.items()}
