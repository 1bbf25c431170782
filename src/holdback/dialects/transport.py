"""A server's address, and HTTP that is gentle with it: one request at a time, at a set rate, with bounded retries.
Only loopback is asked without the user's word.
"""

import email.utils
import ipaddress
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

from holdback.core.errors import InputError, first_line
from holdback.core.option_groups import ServerOptions
from holdback.dialects.credentials import CALLER_KEY, SUSPECT_KEY, proxy_could_read, read_key, without_key
from holdback.dialects.replies import BudgetSpent, Cut, Stopped, Unanswered
from holdback.version import __version__

_EXAMPLE = "Give one such as http://127.0.0.1:8080/v1."
_ROUTE = re.compile(r"/(chat/completions|completions?|models)$")
_VERSION = re.compile(r"/v\d\w*(?=/|$)")


@dataclass(frozen=True)
class Address:
    origin: str
    root: str
    """The path under which a server's own routes lie."""
    api: str
    """The path under which the OpenAI-style routes lie."""
    loopback: bool
    key: str | None = field(default=None, repr=False)
    """The key to call it with, or empty for none. None takes the key from the environment."""


def parse_address(url: str, *, authorized: bool) -> Address:
    """Looks up no name, so that a refused address is never contacted."""
    if any(mark in url for mark in "@?#"):
        # The address is written to the result, so it is not quoted even here.
        fix = f"Put a key in {CALLER_KEY}, or for `match` in {SUSPECT_KEY}."
        raise InputError("The address holds a user name, a password or a query", fix)
    try:
        parts = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise InputError(f"{url!r} is not an address", _EXAMPLE) from error
    if parts.scheme not in ("http", "https") or not parts.host or not 0 < (parts.port or 80) < 2**16:
        raise InputError(f"{url!r} is not an http or https address", _EXAMPLE)
    loopback = _is_loopback(parts.host)
    if not loopback and authorized is not True:
        raise InputError(
            f"{parts.host} is not a loopback address",
            "If you own this server or have permission to test it, say so with --authorized.",
        )
    origin = f"{parts.scheme}://{parts.netloc.decode()}"
    path = _ROUTE.sub("", parts.raw_path.decode().rstrip("/"))
    if versions := list(_VERSION.finditer(path)):
        return Address(origin, path[: versions[-1].start()], path, loopback)
    return Address(origin, path, f"{path}/v1", loopback)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


LARGEST_REPLY_BYTES = 64 * 2**20
_BUSY = (408, 429, 503)
_RETRIES_WHEN_BUSY, _RETRIES_WHEN_CUT, _RETRIES_AFTER_ERROR = 6, 3, 1
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 120
_MOST_REDIRECTS = 3
_RESUME = "then run the same command again; it goes on where it stopped."
_OWNERS_HEADERS = {
    "User-Agent": f"holdback/{__version__} (an owner's audit of their own server)",
    "Accept-Encoding": "identity",
}

Job = Callable[[], object]


@dataclass(frozen=True)
class _Response:
    status: int
    headers: httpx.Headers
    body: bytes


class Transport:
    """A suspect's server gets only a key that was given for it, and no header that names holdback."""

    def __init__(self, address: Address, options: ServerOptions, *, suspect: bool = False) -> None:
        self._address, self._options = address, options
        self.key_variable = SUSPECT_KEY if suspect else CALLER_KEY
        self._key = read_key(self.key_variable) if address.key is None else address.key
        headers = {} if suspect else dict(_OWNERS_HEADERS)
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        # A proxy named in the environment would take a loopback request off this machine.
        direct = address.loopback
        if self._key and not direct and proxy_could_read(address.origin):
            if suspect:
                # The proxy may be there to hide who is asking, so it is not passed by.
                raise InputError(
                    f"The proxy that the environment names could read {SUSPECT_KEY}",
                    "Give an https address, or name the host in NO_PROXY.",
                )
            direct = True
        transport = httpx.HTTPTransport(verify=address.origin.startswith("https")) if direct else None
        self._http = httpx.Client(headers=headers, timeout=options.timeout, transport=transport)
        self._next_start = 0.0
        self.spent = 0
        """What counts against the budget: what was sent, and what an earlier run sent."""

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    @property
    def remaining(self) -> int:
        return self._options.budget - self.spent

    def close(self) -> None:
        self._http.close()

    def spend(self) -> None:
        if self.remaining < 1:
            raise BudgetSpent(self._options.budget)
        self.spent += 1

    def exchange(
        self, path: str, body: bytes | None, *, risky: bool = False, meanwhile: Job = lambda: None
    ) -> tuple[int, bytes]:
        """A risky request may itself be why the server fails, so it is retried only if the server is busy.

        `meanwhile` is called each time that the request has gone out, while the server works on it.
        """
        attempt = 0
        while True:
            wait = _FIRST_WAIT_SECONDS * 2**attempt
            try:
                response = self._follow(path, body, meanwhile)
            except httpx.RequestError as error:
                if risky or attempt >= _RETRIES_WHEN_CUT:
                    cause = f"{self._address.origin} does not answer ({self.without_key(first_line(error))})"
                    raise Cut(cause, f"Check the server and the address, {_RESUME}") from None
            else:
                if response.status in _BUSY:
                    wait = _retry_after(response.headers, wait)
                    if attempt >= _RETRIES_WHEN_BUSY or wait > _LONGEST_WAIT_SECONDS:
                        raise Stopped(
                            f"The server stays busy (status {response.status})", f"Wait or lower --rate, {_RESUME}"
                        )
                elif response.status < 500 or response.status == 501 or risky or attempt >= _RETRIES_AFTER_ERROR:
                    return response.status, self._body_without_key(response)
            time.sleep(wait)
            attempt += 1

    def without_key(self, text: str) -> str:
        return without_key(text, self._key)

    def _body_without_key(self, response: _Response) -> bytes:
        # A key as short as "x" is in every good reply by chance.
        if len(self._key) >= (8 if response.status < 300 else 1):
            return without_key(response.body.decode("latin-1"), self._key).encode("latin-1")
        return response.body

    def _follow(self, path: str, body: bytes | None, meanwhile: Job) -> _Response:
        url = httpx.URL(self._address.origin + path)
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._send(url, body, meanwhile)
            if not 300 <= response.status < 400:
                return response
            try:
                target = url.join(response.headers.get("Location", ""))
            except httpx.InvalidURL:
                raise Unanswered("it redirects to something that is not an address") from None
            if (target.scheme, target.netloc, target.userinfo) != (url.scheme, url.netloc, b""):
                elsewhere = self.without_key(f"{target.scheme}://{target.netloc.decode()}")
                raise Unanswered(f"it redirects to {elsewhere}, and no redirect to another server is followed")
            url = target
        raise Unanswered("it redirects in a circle")

    def _send(self, url: httpx.URL, body: bytes | None, meanwhile: Job) -> _Response:
        def trace(event: str, _details: object) -> None:
            if event.endswith("receive_response_headers.started"):
                meanwhile()

        self.spend()
        if (early := self._next_start - time.monotonic()) > 0:
            time.sleep(early)
        start = time.monotonic()
        self._next_start = start + 1 / self._options.rate
        content = bytearray()
        method = "GET" if body is None else "POST"
        headers = {} if body is None else {"Content-Type": "application/json"}
        with self._http.stream(method, url, content=body, headers=headers, extensions={"trace": trace}) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > LARGEST_REPLY_BYTES:
                    raise Unanswered(f"the reply is over {LARGEST_REPLY_BYTES // 2**20} MiB")
                if time.monotonic() - start > self._options.timeout:
                    raise httpx.ReadTimeout("timed out")
        return _Response(response.status_code, response.headers, bytes(content))


def _retry_after(headers: httpx.Headers, otherwise: float) -> float:
    """Seconds, from `Retry-After` as a number or a date, or from OpenAI's `retry-after-ms`."""
    text, unit = (headers["retry-after-ms"], 1e-3) if "retry-after-ms" in headers else (headers.get("retry-after"), 1)
    try:
        seconds = float(text or "") * unit
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(text or "").timestamp() - time.time()
        except (ValueError, OverflowError):
            return otherwise
    return otherwise if math.isnan(seconds) else max(seconds, 0)
