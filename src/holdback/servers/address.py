"""A server's address, and the rule that only loopback is asked without the user's word."""

import ipaddress
import re
from dataclasses import dataclass

import httpx

from holdback.credentials import CALLER_KEY, SUSPECT_KEY
from holdback.errors import InputError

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
