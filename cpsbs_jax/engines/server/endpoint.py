"""One model in one server: a query goes in, and the positions of a continuation come out."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cpsbs_jax.engines.server.client import Client, Json
from cpsbs_jax.engines.server.dialects import Dialect, Position, Query, Unwanted
from cpsbs_jax.engines.server.listings import LISTED, Sampling
from cpsbs_jax.text.tokenizer import Tokenizer

# What a reply of another shape raises when it is read.
_MISSHAPEN = KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError


class Unreadable(ValueError):
    """The reply is not one of the dialect in which we asked."""


class Endpoint(NamedTuple):
    client: Client
    dialect: Dialect
    served_as: str
    tokenizer: Tokenizer
    token_bytes: Sequence[bytes]
    given_up: threading.Event | None = None  # set when nobody needs its replies any more

    def query(self, text: str, limit: int = 1) -> Query:
        """For a plain sample that goes on from `text`."""
        prompt = self.tokenizer.encode(text) or [0]
        return Query(self.served_as, prompt, limit, Sampling(), seed=0, listed=LISTED)

    def ask(self, query: Query) -> list[Position]:
        return self.read(self.reply(query))

    def reply(self, query: Query) -> Json:
        path, body = self.dialect.path, self.dialect.body(query)
        return self.client.call(path, body, self.given_up, query.limit, self._is_aborted)

    def _is_aborted(self, reply: Json) -> bool:
        try:
            return self.dialect.is_aborted(reply)
        except _MISSHAPEN:
            return False  # `read` refuses it

    def read(self, reply: Json) -> list[Position]:
        try:
            positions = self.dialect.positions(reply, self.token_bytes)
        except Unwanted:
            raise
        except _MISSHAPEN:
            positions = []
        if not positions:
            raise Unreadable(
                f"the server at {self.client.url} does not give token ids and their probabilities "
                f"as {self.dialect.name} does"
            )
        size = len(self.token_bytes)
        if max(max(each.token, *each.listing or [0]) for each in positions) >= size:
            raise ValueError(other_tokens(f"it has more than this one's {size:,}"))
        return positions


def other_tokens(evidence: str) -> str:
    return f"the server's tokens are not those of the model's tokenizer: {evidence}"
