"""One prompt's continuations from a server, each to its end as we define it."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cpsbs_jax.engines.server.dialects import BAN, Position, Query
from cpsbs_jax.engines.server.figures import LISTED, Listing, Reader, Reporting, Sampling, Step
from cpsbs_jax.engines.server.model import ServerModel
from cpsbs_jax.engines.server.trunks import Ask, Tokens

Map = Callable[[Callable[[Ask], list[Step]], Iterable[Ask]], Iterable[list[Step]]]
# Each try multiplies a token's odds by e to this power. More would round the other figures away.
_TILT, _MOST_TRIES = 4.0, 50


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
        model: ServerModel,
        prompt: Sequence[int],
        sampling: Sampling,
        ending: Ending,
        in_flight: Map = map,
        given_up: threading.Event | None = None,
        fills_gaps: bool = False,
    ):
        """With `fills_gaps`, every token gets its probability, at the cost of more requests."""
        assert model.reporting is not None
        self._model, self._prompt, self._ending = model, prompt, ending
        self._in_flight, self._given_up, self._fills_gaps = in_flight, given_up, fills_gaps
        self._reader = Reader(sampling, model.reporting, model.vocabulary)
        self.decoded: list[int] = []  # the tokens of each reply

    def has_ended(self, tokens: Tokens) -> bool:
        return self._ending.reached(tokens)

    def continuations(self, asks: Sequence[Ask]) -> list[list[Step]]:
        return list(self._in_flight(self._continuation, asks))

    def _continuation(self, ask: Ask) -> list[Step]:
        """It may take several requests, as a ban lasts for a reply and a server may stop early."""
        tokens, steps, seeds = ask.prefix, list[Step](), np.random.default_rng(ask.seed)
        while not self.has_ended(tokens):
            banned = () if steps else ask.banned
            limit = 1 if banned else self._ending.limit - len(tokens)
            query = self._query(
                tokens, limit, self._reader.sampling, int(seeds.integers(2**31 - 1))
            )
            query = query._replace(bias=dict.fromkeys(banned, BAN), stops=self._ending.stops)
            positions = self._ask(query)[:limit]
            length = self._ending.finish([*tokens, *(each.token for each in positions)])
            for position in positions[: length and length - len(tokens)]:
                step = self._step(position)
                if banned and step.is_listed and self._reader.reporting.tempered:
                    chance = position.own * ask.unbanned
                    step = Step(step.token, chance, chance, is_listed=True)
                if self._fills_gaps and not step.is_listed:
                    step = self.listed(tokens, step)
                tokens = (*tokens, step.token)
                steps.append(step)
        return steps

    def listed(self, prefix: Tokens, step: Step) -> Step:
        own, listing = self.figures(prefix, step.token)
        reporting = Reporting(self._reader.reporting.tempered, truncated=False)
        return self._reader._replace(reporting=reporting).step(step.token, own, listing)

    def figures(self, prefix: Tokens, token: int) -> tuple[float, Listing]:
        """A given token's probability after `prefix`, and the list there, with no truncation.

        A bias on the token brings it into the list. One on the end token makes llama.cpp draw a
        token for which it lists anything. Both are then taken out of the figures again.
        """
        sampling, is_raw = (
            Sampling(self._reader.sampling.temperature),
            not self._reader.reporting.tempered,
        )
        tilts = dict.fromkeys([self._ending.eos_ids[0], token], 0.0)
        for seed in range(_MOST_TRIES):
            bias = {each: tilt * sampling.temperature for each, tilt in tilts.items() if tilt}
            query = self._query(prefix, 1, sampling, seed)._replace(bias=bias)
            if self._model.dialect.has_gaps:  # so that the tilted tokens push no others out
                query = query._replace(listed=LISTED + len(tilts))
            drawn, own, listing = self._ask(query)[0]
            found = {**listing, drawn: own} if listing else {}
            if found.get(token):
                untilted = found if is_raw else _untilted(found, tilts)
                return untilted[token], untilted
            tilts[token if found else self._ending.eos_ids[0]] += _TILT
        return 0.0, found

    def _step(self, position: Position) -> Step:
        if not position.listing:
            return Step(position.token)
        if not self._reader.sampling.temperature:
            return Step(position.token, is_listed=True)  # the figures are not those of a sample
        return self._reader.step(position.token, position.own, position.listing)

    def _query(self, tokens: Tokens, limit: int, sampling: Sampling, seed: int) -> Query:
        prompt, name = [*self._prompt, *tokens], self._model.served_as
        return Query(name, prompt, limit, sampling, seed, LISTED, stop_ids=self._ending.eos_ids)

    def _ask(self, query: Query) -> list[Position]:
        positions = self._model.ask(query, self._given_up)
        self.decoded.append(len(positions))
        return positions


def _untilted(listing: Listing, tilts: dict[int, float]) -> Listing:
    masses = {token: p * math.exp(-tilts.get(token, 0)) for token, p in listing.items()}
    total = sum(masses.values()) + max(1 - sum(listing.values()), 0)
    return {token: mass / total for token, mass in masses.items()}
