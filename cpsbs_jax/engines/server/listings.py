"""From the likeliest tokens that a server lists to what is known of the sampled distribution."""

import math
from collections.abc import Mapping
from typing import NamedTuple

LISTED = 20  # the most that vLLM lists by default
# A smaller rest is lost in the rounding of the listed probabilities.
_LEAST_REST = 1e-5

Listing = Mapping[int, float]  # probabilities by token, as the server gave them


class Sampling(NamedTuple):
    """The settings that a server samples under. The truncations apply in this order."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or (self.top_p or 1) < 1 or bool(self.min_p)


class Reporting(NamedTuple):
    """Which settings a server applies before it lists. Raw figures follow none."""

    tempered: bool
    truncated: bool
    biased: bool = False  # by `logit_bias`


class Split(NamedTuple):
    """How the weight of a prefix is shared among its next tokens.

    Under the *exact* rule, `rest` is the chance of all other tokens together. Under the *raw* rule
    that is not known, only that it is at most `doubt`, and the `shares` sum to 1.
    """

    shares: Mapping[int, float]
    rest: float = 0.0
    doubt: float = 0.0


class Step(NamedTuple):
    """One token of a sampled continuation."""

    token: int
    low: float = 0.0  # its probability lies between these two
    high: float = 1.0
    split: Split | None = None  # None where the list is of no use


class Reader(NamedTuple):
    sampling: Sampling
    reporting: Reporting
    vocabulary: int
    listed: int = LISTED

    def step(self, token: int, chance: float, listing: Listing) -> Step:
        """`chance` is the server's figure for the sampled token, which need not be listed."""
        ranked = sorted(listing.items(), key=lambda pair: (-pair[1], pair[0]))[: self.listed]
        masses, mass, rest, is_known = self._tempered({t: p for t, p in ranked if p > 0}, chance)
        total = sum(masses.values())
        low = high = mass / (total + rest)
        if not is_known:
            high = mass / (total if token in masses else total + mass)
        if self.sampling.truncates:
            return self._truncated(Step(token, low, high), masses, rest, is_known)
        if is_known and rest > _LEAST_REST:
            return Step(token, low, high, Split(masses, rest))
        doubt = 0.0 if is_known else rest / (total + rest)
        return Step(token, low, high, Split(_normalised(masses), doubt=doubt))

    def _tempered(self, listing: Listing, chance: float) -> tuple[Listing, float, float, bool]:
        """The listed masses, the token's, the most that the rest has, and whether exactly."""
        rest = max(1 - sum(listing.values()), 0.0)
        if self.reporting.tempered or self.sampling.temperature == 1:
            return listing, chance, rest, True
        power = 1 / self.sampling.temperature
        best, last = max(listing.values()), min(listing.values())
        others = max(self.vocabulary - len(listing), 0)
        rest = min(rest + _LEAST_REST, others * last)
        # Below a temperature of 1 the rest gains most if it is lumped, and above if it is spread.
        each = last if power > 1 else rest / max(others, 1)
        most = rest / best * (each / best) ** (power - 1) if rest else 0.0
        masses = {token: (p / best) ** power for token, p in listing.items()}
        masses = {token: mass for token, mass in masses.items() if mass}
        return masses, (chance / best) ** power, most, False

    def _truncated(self, step: Step, masses: Listing, rest: float, is_known: bool) -> Step:
        """A list is only of use if it holds every token that the truncation keeps.

        The other tokens could not be drawn by banning the listed ones, as a ban moves the cut.
        """
        if self.reporting.truncated:
            # Tokens that tie at the cut may all be kept, and then some are past the list's end.
            is_short = (self.sampling.top_k or math.inf) <= self.listed and rest <= _LEAST_REST
            fits = len(masses) < self.listed or is_short
            return step._replace(split=Split(_normalised(masses)) if fits else None)
        kept = self._kept(masses, rest if is_known else None)
        if kept is None:
            return step._replace(high=1.0)
        # Rounding may move the cut in the server. The raw rule allows for such a token.
        shares = _normalised(kept)
        if step.token not in shares:
            return step._replace(high=1.0, split=Split(shares))
        return step._replace(low=shares[step.token], high=shares[step.token], split=Split(shares))

    def _kept(self, masses: Listing, rest: float | None) -> Listing | None:
        """The tokens that the truncations keep; None if the list leaves that in doubt."""
        _, top_k, top_p, min_p = self.sampling
        kept, is_whole = list(masses.items()), len(masses) < self.listed
        if top_k is not None and top_k <= self.listed:
            kept, rest, is_whole = kept[:top_k], 0.0, True
        if top_p is not None and top_p < 1:
            if rest is None or (top_k is not None and not is_whole):
                return None
            wanted, count = top_p * (sum(mass for _, mass in kept) + rest), 0
            while count < len(kept) and wanted > 0:
                wanted, count = wanted - kept[count][1], count + 1
            kept = kept[:count]
        kept = [(token, mass) for token, mass in kept if mass >= (min_p or 0) * kept[0][1]]
        # Some servers keep all tokens that tie at the cut, and others any of them.
        if kept[-1][1] in list(masses.values())[len(kept) :]:
            return None
        return dict(kept) if is_whole or len(kept) < self.listed else None


def _normalised(masses: Listing) -> Listing:
    total = sum(masses.values())
    return {token: mass / total for token, mass in masses.items()}
