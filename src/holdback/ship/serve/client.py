"""A customer's connection to the private half's server."""

import collections
import contextlib
import ssl
import time
import weakref
from typing import Any
from urllib.parse import urlsplit

import httpx
import torch

from holdback.core.codec import decode
from holdback.core.errors import HoldbackError, InputError, RunError, first_line
from holdback.dialects.credentials import CALLER_KEY, checked_key, proxy_could_read, read_key, without_key
from holdback.guarding.addresses import names_loopback, server_root
from holdback.ship.halves.caches import CacheHandle, stretches
from holdback.ship.serve import wire
from holdback.version import __version__

DEFAULT_WAIT_SECONDS = 60.0
_REPLY_SECONDS = 300
_PASSING_STATUSES = (502, 503, 504)
_FIXES = {
    "wrong_key": f"The key comes from api_key, or else from {CALLER_KEY}.",
    "other_split": "Use the public bundle and the server of one split.",
}


class _PastLost(Exception):
    pass


class SplitClient:
    """A `Boundary` over HTTP. It may be used from several threads, and copies of a model share it."""

    def __init__(self, url: str, split_id: str, api_key: str | None = None, wait: float = DEFAULT_WAIT_SECONDS) -> None:
        self._root, self._wait = server_root(url), wait
        headers = {"user-agent": f"holdback/{__version__}", wire.SPLIT_HEADER: split_id}
        self._key = read_key(CALLER_KEY) if api_key is None else checked_key(api_key, "api_key")
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        direct = names_loopback(urlsplit(url).hostname or "") or (bool(self._key) and proxy_could_read(url))
        self._http = httpx.Client(
            headers=headers,
            timeout=httpx.Timeout(_REPLY_SECONDS, connect=10),
            verify=ssl.create_default_context(),
            trust_env=not direct,
        )
        weakref.finalize(self, self._http.close)
        self._open: weakref.WeakSet[CacheHandle] = weakref.WeakSet()
        self._ended: collections.deque[str] = collections.deque(maxlen=4096)

    def __deepcopy__(self, _memo: object) -> "SplitClient":
        return self

    def about(self) -> wire.About:
        """Fails at once if there is no server: a mistyped address should not be waited for."""
        response = self._exchange("GET", wire.ABOUT_ROUTE, b"", {}, wait=0)
        try:
            content = response.json()
            if content["format_version"] != wire.FORMAT_VERSION:
                raise InputError(f"{self._root} speaks a format that this holdback does not know", "Upgrade holdback.")
            return decode(wire.About, content)
        except (ValueError, KeyError, TypeError) as error:
            raise self._not_a_server(response) from error

    def __call__(self, transcript: torch.Tensor, new: int, conversation: CacheHandle | None) -> torch.Tensor:
        if conversation is not None and conversation not in self._open:
            self._open.add(conversation)
            # The next request carries the news, since a finaliser can run at any moment.
            weakref.finalize(conversation, self._ended.append, conversation.name)
        try:
            return self._states(wire.StatesRequest.continuing(transcript, transcript.shape[1] - new), conversation)
        except _PastLost:
            return self._from_the_start(transcript, conversation)[:, -new:]

    def _from_the_start(self, transcript: torch.Tensor, conversation: CacheHandle | None) -> torch.Tensor:
        """After a restart, an expiry or an eviction."""
        requests = (
            wire.StatesRequest.continuing(transcript[:, : run.stop], run.start) for run in stretches(transcript)
        )
        try:
            return torch.cat([self._states(request, conversation) for request in requests], dim=1)
        except _PastLost as error:
            raise RunError(f"{self._root} keeps losing this conversation", "Try again later.") from error

    def _states(self, request: wire.StatesRequest, conversation: CacheHandle | None) -> torch.Tensor:
        headers = {"content-type": wire.CONTENT_TYPE}
        if conversation is not None:
            headers[wire.CONVERSATION_HEADER] = conversation.name
        if ended := self._take_ended():
            headers[wire.ENDED_HEADER] = ",".join(ended)
        response = self._exchange("POST", wire.STATES_ROUTE, wire.encode_request(request), headers, self._wait)
        try:
            return wire.decode_states(response.content, request)
        except ValueError as error:
            raise RunError(f"The reply of {self._root} cannot be used: {error}", "Check the address.") from error

    def _take_ended(self) -> list[str]:
        names: list[str] = []
        with contextlib.suppress(IndexError):
            while len(names) < wire.MOST_ENDED:
                names.append(self._ended.popleft())
        return names

    def _exchange(self, method: str, route: str, body: bytes, headers: dict[str, str], wait: float) -> httpx.Response:
        """A request says which past it continues, so sending one twice does no harm."""
        deadline, pause = None, 0.05
        while True:
            try:
                response = self._http.request(method, self._root + route, content=body, headers=headers)
            except httpx.RequestError as error:
                trouble = first_line(error, 120)
            else:
                if response.status_code == 200:
                    return response
                if response.status_code not in _PASSING_STATUSES:
                    raise self._refused(response)
                trouble = f"status {response.status_code}"
            deadline = deadline or time.monotonic() + wait
            if time.monotonic() + pause > deadline:
                waited = f" for {wait:g} s" if wait else ""
                fix = "Check the address, and that the server is running."
                if "CERTIFICATE" in trouble:
                    fix = "To trust the owner's own certificate, name it in SSL_CERT_FILE."
                raise RunError(f"The server at {self._root} did not answer{waited} ({trouble})", fix)
            time.sleep(pause)
            pause = min(2 * pause, 1.0)

    def _refused(self, response: httpx.Response) -> Exception:
        try:
            error: Any = response.json()["error"]
            code = without_key(str(error["code"]), self._key)
            message = without_key(str(error["message"]), self._key)[:300]
        except (ValueError, KeyError, TypeError):
            return self._not_a_server(response)
        if code in wire.RESEND_CODES:
            return _PastLost()
        if response.status_code == 404:
            return self._not_a_server(response)
        cause, _, advice = message.partition(". ")
        kind = RunError if response.status_code == 429 or response.status_code >= 500 else InputError
        return kind(f"{self._root} refused ({code}): {cause}", f"{advice} {_FIXES.get(code, '')}")

    def _not_a_server(self, response: httpx.Response) -> HoldbackError:
        return InputError(
            f"{self._root} does not answer as a private half does (status {response.status_code})",
            "Give the address of a `holdback serve` that was started without --whole.",
        )
