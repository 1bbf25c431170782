"""The API keys that holdback sends, and the one kind of server that each is for."""

import json
import os
import urllib.request
from urllib.parse import quote, urlsplit

from holdback.core.errors import InputError

CALLER_KEY = "HOLDBACK_API_KEY"
"""A caller's key for the address that is given to `load`, `tune`, `audit` or `check`."""
UPSTREAM_KEY = "HOLDBACK_UPSTREAM_KEY"
"""The key of the owner's unguarded server. Only `guard` reads it."""
SUSPECT_KEY = "HOLDBACK_SUSPECT_KEY"
"""A key that a suspect's service has issued. It is the only one that `match` reads."""


def read_key(variable: str) -> str:
    """Empty if the variable is not set."""
    return checked_key(os.environ.get(variable, ""), variable)


def checked_key(key: str, origin: str) -> str:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{origin} holds characters that cannot be in a key", "Set it to the key alone.")
    return key


def upstream_key(*, loopback: bool) -> str:
    """The key for the server behind the guard. A caller's key stands in only for a server on this machine."""
    if UPSTREAM_KEY in os.environ:
        return read_key(UPSTREAM_KEY)
    key = read_key(CALLER_KEY)
    if key and not loopback:
        raise InputError(
            f"{CALLER_KEY} is a caller's key, and is not sent to the server behind the guard",
            f"Put that server's key in {UPSTREAM_KEY}, or set it to nothing if the server has none.",
        )
    return key


def proxy_could_read(url: str) -> bool:
    """Whether the environment names a proxy for this address that would see the headers. TLS hides them."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    if parts.scheme != "http" or not ("http" in proxies or "all" in proxies):
        return False
    return not urllib.request.proxy_bypass(parts.netloc)


def without_key(text: str, key: str) -> str:
    """For words of a server, which may quote the key as it is, in JSON or in an address."""
    if not key:
        return text
    in_json = json.dumps(key)[1:-1]
    for spelling in dict.fromkeys((in_json.replace("/", "\\/"), in_json, quote(key, safe=""), key)):
        text = text.replace(spelling, "[key]")
    return text
