"""JSON over HTTP, tried again while the failure may pass. The key is in no message."""

import concurrent.futures
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx
from tqdm import tqdm

KEY_VARIABLE = "CPSBS_API_KEY"
# Seconds that a failure may last. A wrong address should not take minutes to show.
PATIENCE_AT_START, PATIENCE = 10.0, 300.0
# A reply comes only when it is whole, so a long output may keep a slow server silent for longer.
SECONDS_A_TOKEN = 1.0
QUIET_WAIT = 30.0  # after this we say that we are waiting
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.1, 10.0, 60
_GLANCE = 0.1  # between looks at the clock, while a request is in flight
_TIMEOUT = httpx.Timeout(None, connect=10.0)
_BUSY = (408, 429)
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_LONGEST_REASON = 400

Json = dict[str, Any]  # a reply's shape is the server's to choose


class Refused(ValueError):
    """The server will not do it, however often it is asked."""

    def __init__(self, message: str, status: int):
        super().__init__(message)
        self.status = status


class _MayPass(Exception):
    """A failure that is worth another try, after at least `wait` seconds."""

    def __init__(self, reason: str, is_outage: bool = True, wait: float = 0.0):
        super().__init__(reason)
        self.is_outage, self.wait = is_outage, wait


class Client:
    """One server's address. Many threads may call it at once."""

    def __init__(self, url: str):
        address = _checked(url)
        self.url = str(address).rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(f"{KEY_VARIABLE} has a character that no key has")
        is_remote = address.host not in _THIS_MACHINE  # no proxy can reach this machine
        self._proxies = _proxy_variables() if is_remote else ""
        try:
            self._http = httpx.Client(
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=_TIMEOUT,
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=256),
                trust_env=is_remote,
            )
        except (ImportError, ValueError, httpx.InvalidURL):  # its message may hold a password
            raise ValueError(
                f"the proxy in {self._proxies} cannot be used; unset it, or for socks5 install "
                "httpx[socks]"
            ) from None
        self.patience = PATIENCE_AT_START
        self.outages = 0  # failures so far, after any of which another model may be there
        self._last_reply, self._has_said_waiting = time.monotonic(), False
        self._lock = threading.Lock()

    def call(
        self,
        path: str,
        body: Json | None = None,
        given_up: threading.Event | None = None,
        tokens: int = 0,
        is_aborted: Callable[[Json], bool] = lambda reply: False,
    ) -> Json:
        """A retry sends the same body, seed and all, so failures favour no kind of output.

        Args:
            path: The endpoint.
            body: What to post. Without it, the request is a GET.
            given_up: Set when nobody needs the reply any more.
            tokens: The most that the server has to write for it.
            is_aborted: Whether a reply with a good status is a failure all the same.
        """
        given_up, wait, first_failure = given_up or threading.Event(), _FIRST_WAIT, None
        while not given_up.is_set():
            try:
                reply = self._json(self._awaited(path, body, given_up, tokens))
                if is_aborted(reply):
                    raise _MayPass("aborted the request")
                self._last_reply, self._has_said_waiting = time.monotonic(), False
                return reply
            except _MayPass as failure:
                with self._lock:
                    self.outages += failure.is_outage
                first_failure = first_failure or time.monotonic()
                if time.monotonic() - first_failure > self.patience:
                    raise ConnectionError(f"the server at {self.url} {failure}") from None
                self._say_if_waiting(first_failure)
                wait = max(wait, failure.wait)
            given_up.wait(wait * random.uniform(1, 1.5))
            wait = min(2 * wait, _LONGEST_WAIT)
        raise InterruptedError("another request has failed")

    def _awaited(
        self, path: str, body: Json | None, given_up: threading.Event, tokens: int
    ) -> httpx.Response:
        """A request may be in a long queue, so it fails only when no other is answered either."""
        response = concurrent.futures.Future[httpx.Response]()

        def send() -> None:
            method = "GET" if body is None else "POST"
            try:
                response.set_result(self._http.request(method, self.url + path, json=body))
            except Exception as error:  # the caller's thread raises it
                response.set_exception(error)

        threading.Thread(target=send, daemon=True).start()
        sent, allowed = time.monotonic(), max(PATIENCE, tokens * SECONDS_A_TOKEN)
        while not concurrent.futures.wait([response], _GLANCE).done:
            if given_up.is_set():
                raise InterruptedError("another request has failed")
            self._say_if_waiting(sent)
            if self._silence(sent) > allowed:
                raise ConnectionError(
                    f"the server at {self.url} has not answered for {allowed:.0f} seconds"
                )
        try:
            return response.result()
        except httpx.RequestError as error:
            through = f" (a proxy is set in {self._proxies})" if self._proxies else ""
            reason = self._shown(str(error) or repr(error))
            raise _MayPass(f"could not be reached{through}: {reason}") from None

    def _silence(self, since: float) -> float:
        return time.monotonic() - max(since, self._last_reply)

    def _say_if_waiting(self, since: float) -> None:
        with self._lock:
            if self._silence(since) > QUIET_WAIT and not self._has_said_waiting:
                self._has_said_waiting = True
                tqdm.write(f"Waiting for the server at {self.url}", file=sys.stderr)

    def _json(self, response: httpx.Response) -> Json:
        status, start = response.status_code, f"the server at {self.url}"
        if response.has_redirect_location and response.next_request:
            # It is not followed, as the prompts would go to an address that the user did not give.
            target = response.next_request.url.copy_with(userinfo=b"", query=None, fragment=None)
            raise Refused(f"{start} answered {status}: moved to {self._shown(str(target))}", status)
        if not response.is_success:
            reason = f"answered {status}: {self._shown(_reason(response))}"
            if response.is_server_error or status in _BUSY:
                asked = response.headers.get("retry-after", "")
                wait = min(int(asked), _LONGEST_ASKED_WAIT) if asked.isdecimal() else 0
                raise _MayPass(reason, response.is_server_error, wait)
            advice = f"; set {KEY_VARIABLE}" if status in (401, 403) else ""
            raise Refused(f"{start} {reason}{advice}", status)
        try:
            return response.json()
        except ValueError:
            raise _MayPass("gave a reply that is cut short, or is no JSON") from None

    def _shown(self, text: str) -> str:
        """Another's text, as part of one line."""
        text = text.replace(self._key, "[the key]") if self._key else text
        return " ".join(text.split())[:_LONGEST_REASON]


def _reason(response: httpx.Response) -> str:
    try:
        error = response.json()
        error = error.get("error", error)
        message = error.get("message") or error.get("detail") if isinstance(error, dict) else error
    except (ValueError, AttributeError):
        message = None
    return str(message or response.text or response.reason_phrase)


def _proxy_variables() -> str:
    """The names alone, as a proxy's address may hold a password."""
    known = ("all_proxy", "http_proxy", "https_proxy")
    return " or ".join(
        name for name, value in os.environ.items() if value and name.lower() in known
    )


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
