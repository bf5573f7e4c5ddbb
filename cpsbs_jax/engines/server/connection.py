"""A server as it was when we connected, the way to ask it, and the check that it still is that."""

import threading

from cpsbs_jax.engines.server import draws, probes
from cpsbs_jax.engines.server.dialects import Position, Query
from cpsbs_jax.engines.server.endpoint import Endpoint

_LOOKS = 3  # a busy moment may round badly, so only a change that lasts is refused


class Connection:
    """`context` is the most tokens of a prompt and its output, if the server says."""

    def __init__(
        self, endpoint: Endpoint, eos_ids: tuple[int, ...], context: int | None, concurrency: int
    ):
        self.endpoint, self.vocabulary = endpoint, len(endpoint.token_bytes)
        self.eos_ids, self.context, self.concurrency = eos_ids, context, concurrency
        self._outages_checked, self._lock = endpoint.client.outages, threading.Lock()
        self.reporting, self.probe = probes.reporting(endpoint), probes.probe(endpoint)
        draws.check(endpoint)

    def ask(self, query: Query, given_up: threading.Event | None = None) -> list[Position]:
        """One continuation. After an outage, the server must first prove to be the same."""
        endpoint = self.endpoint._replace(given_up=given_up)
        positions = endpoint.ask(query)
        outages = endpoint.client.outages
        with self._lock:  # one check serves all who wait
            if self._outages_checked < outages:
                outages = endpoint.client.outages
                self.check_unchanged(given_up)
                draws.check(endpoint)
                self._outages_checked = outages
        return positions

    def check_unchanged(self, given_up: threading.Event | None = None) -> None:
        """Refuses a server that has changed, as it can between requests with no failure."""
        endpoint = self.endpoint._replace(given_up=given_up)
        if not any(probes.agree(self.probe, probes.probe(endpoint)) for _ in range(_LOOKS)):
            change = "has another model than it had at the start"
        elif not any(self.reporting == probes.reporting(endpoint) for _ in range(_LOOKS)):
            change = "lists its probabilities in another way than it did at the start"
        else:
            return
        raise ValueError(
            f"the server at {endpoint.client.url} {change}; run the command again, or in Python "
            "load the model again"
        )
