"""A server that has been probed: what it was found to be, and the way to ask it."""

import threading
from typing import NamedTuple

from cpsbs_jax.engines.server import probes
from cpsbs_jax.engines.server.dialects import Position, Query
from cpsbs_jax.engines.server.endpoint import Endpoint
from cpsbs_jax.engines.server.listings import Reporting


class Connection(NamedTuple):
    endpoint: Endpoint
    watch: probes.Watch
    eos_ids: tuple[int, ...]
    context: int | None  # the most tokens of a prompt and its output, if the server says
    concurrency: int

    @property
    def vocabulary(self) -> int:
        return len(self.endpoint.token_bytes)

    @property
    def reporting(self) -> Reporting:
        return self.watch.reporting

    def ask(self, query: Query, given_up: threading.Event | None = None) -> list[Position]:
        """One continuation. After an outage, the server must first prove to be the same."""
        endpoint = self.endpoint._replace(given_up=given_up)
        positions = endpoint.ask(query)
        self.watch.check_after_outage(endpoint)
        return positions

    def check_unchanged(self) -> None:
        """Refuses a server that has changed, as it can between requests with no failure."""
        self.watch.check(self.endpoint)
