"""JSON over HTTP, tried again while the failure may pass. The key is in no message."""

import os
import random
import threading
import time
from typing import Any

import httpx

KEY_VARIABLE = "CPSBS_API_KEY"
# How long a failure may last. A wrong address should not take minutes to show.
PATIENCE_AT_START, PATIENCE = 10.0, 300.0
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0
# A long output behind a queue takes its time.
TIMEOUT = httpx.Timeout(900.0, connect=10.0)
_MAY_PASS = (408, 429)
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")

Json = dict[str, Any]


class Refused(ValueError):
    """The server will not do it, however often it is asked."""

    def __init__(self, message: str, status: int):
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str):
        address = _checked(url)
        self.url = str(address).rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"{KEY_VARIABLE} has a character that no key has")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=256),
            trust_env=address.host not in _THIS_MACHINE,  # no proxy can reach this machine's own
        )
        self.patience = PATIENCE_AT_START

    def call(
        self, path: str, body: Json | None = None, given_up: threading.Event | None = None
    ) -> Json:
        """A retry sends the same body, seed and all, so failures favour no kind of output."""
        given_up, wait, deadline = given_up or threading.Event(), _FIRST_WAIT, None
        while not given_up.is_set():
            try:
                reply = self._http.request(
                    "GET" if body is None else "POST", self.url + path, json=body
                )
                if reply.is_success:
                    return reply.json()
                reason = f"answered {reply.status_code}: {self._reason(reply)}"
                if reply.status_code < 500 and reply.status_code not in _MAY_PASS:
                    advice = f"; set {KEY_VARIABLE}" if reply.status_code in (401, 403) else ""
                    raise Refused(f"the server at {self.url} {reason}{advice}", reply.status_code)
                asked = reply.headers.get("retry-after", "")
                wait = max(wait, min(int(asked), 60)) if asked.isdecimal() else wait
            except Refused:
                raise
            except httpx.RequestError as error:
                reason = f"could not be reached: {self._without_key(str(error) or repr(error))}"
            except ValueError:
                reason = "gave a reply that is cut short, or is no JSON"
            deadline = deadline or time.monotonic() + self.patience
            if time.monotonic() > deadline:
                raise ConnectionError(f"the server at {self.url} {reason}")
            given_up.wait(wait * random.uniform(1, 1.5))
            wait = min(2 * wait, _LONGEST_WAIT)
        raise InterruptedError("another request has failed")

    def _reason(self, reply: httpx.Response) -> str:
        try:
            found = reply.json()
            found = found.get("error", found)
            found = (
                found.get("message") or found.get("detail") if isinstance(found, dict) else found
            )
        except (ValueError, AttributeError):
            found = None
        return " ".join(self._without_key(str(found or reply.text or reply.reason_phrase)).split())[
            :400
        ]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]") if self._key else text


def _checked(url: str) -> httpx.URL:
    """A message does not repeat the address, as it may hold a password."""
    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise ValueError("server must be an address such as http://localhost:8000")
    if address.userinfo or address.query or address.fragment:
        raise ValueError(f"the server's address is stored, so put a key in {KEY_VARIABLE} instead")
    return address
