"""The addresses that users give."""

import ipaddress
from urllib.parse import urlsplit

from holdback.core.errors import InputError


def server_root(url: str) -> str:
    """An address without its closing /v1, if it has one."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        usable = False
    # The address is not quoted: it may hold a password.
    if not usable or parts.username is not None or parts.query or parts.fragment or " " in url:
        raise InputError(
            "The server's address cannot be used",
            "Give one such as http://127.0.0.1:8080, with no user name, password or query.",
        )
    return url.rstrip("/").removesuffix("/v1")


def names_loopback(host: str) -> bool:
    """Without asking a name server."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
