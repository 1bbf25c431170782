"""What a server does for one customer: whether it asks for a key, and whether it counts their tokens."""

import json
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from holdback.core.codec import decode
from holdback.core.option_groups import ServerOptions
from holdback.decide.release.result import Access, Limit
from holdback.dialects.replies import Stopped, Unanswered, read_json
from holdback.dialects.transport import Address, Transport

_ASKS_FOR_A_KEY = (401, 403)
_NO_ROUTE = (404, 405, 501)


@dataclass(frozen=True, kw_only=True)
class StatedUsage:
    """The reply of holdback's guard, or of `serve`, on `/v1/usage`."""

    name: str
    spent: int
    quota: int | None = None
    monthly_quota: int | None = None
    left: int | None = None


@dataclass(frozen=True, kw_only=True)
class Admission:
    access: Access
    usage: StatedUsage | None = None
    """None for a server that does not say what a key may spend."""
    problem: str = ""


def try_access(address: Address, customer: str, options: ServerOptions, *, states: bool) -> Admission:
    """`address` holds their key, or an empty one if none is known. `states` says that the server is a split's."""
    try:
        # A server may ask for a key and take any.
        for stranger in ("", secrets.token_hex(24)):
            if _answers(replace(address, key=stranger), options, states=states):
                return Admission(access="open")
        if not address.key:
            return Admission(access="no-key")
        with _transport(address, options) as transport:
            status, body = transport.exchange(f"{address.api}/usage", None)
        # A server with no such route may not have looked at the key.
        if status == 401 or (status != 200 and not _answers(address, options, states=states)):
            return Admission(access="refused")
    except (Stopped, Unanswered) as error:
        return Admission(access="unreachable", problem=getattr(error, "cause", str(error)))
    usage = _usage_in(body) if status == 200 else None
    if usage and usage.name != customer:
        return Admission(access="another-key")
    return Admission(access="keyed", usage=usage)


def usage_now(address: Address, options: ServerOptions) -> StatedUsage | None:
    try:
        with _transport(address, options) as transport:
            status, body = transport.exchange(f"{address.api}/usage", None)
    except (Stopped, Unanswered):
        return None
    return _usage_in(body) if status == 200 else None


def offered_adapters(address: Address, options: ServerOptions) -> list[str]:
    """Those in this key's list of models. vLLM and SGLang give an adapter a `parent`."""
    try:
        with _transport(address, options) as transport:
            status, body = transport.exchange(f"{address.api}/models", None)
        listing = read_json(body) if status == 200 else None
    except (Stopped, Unanswered):
        return []
    models = listing.get("data") if isinstance(listing, dict) else None
    if not isinstance(models, list):
        return []
    return [str(each.get("id")) for each in models if isinstance(each, dict) and each.get("parent")]


def limit_of(before: StatedUsage | None, spent: int | None, received: int, filed_quota: int | None) -> Limit:
    """A stated quota is a limit only if the `received` tokens were among those `spent` since.

    `filed_quota` is that of the keys file, on which the price of a copy was judged.
    """
    if before is None or (before.quota is None and before.monthly_quota is None):
        return "none"
    if filed_quota is not None and (before.quota is None or before.quota > filed_quota):
        return "above-file"
    if spent is None or not received:
        return "untested"
    # Text that is cut into tokens again can give more of them, as where one byte became a replacement character.
    return "counted" if spent >= received / 4 else "uncounted"


def _answers(address: Address, options: ServerOptions, *, states: bool) -> bool:
    """Whether a request gets past the key check."""
    shared = {"max_tokens": 1, **({"model": options.served_model} if options.served_model else {})}
    requests: dict[str, object] = {
        "completions": {**shared, "prompt": "Hello"},
        "chat/completions": {**shared, "messages": [{"role": "user", "content": "Hello"}]},
    }
    if states:
        requests = {"states": {}}
    with _transport(address, options) as transport:
        statuses = [
            transport.exchange(f"{address.api}/{route}", json.dumps(body).encode())[0]
            for route, body in requests.items()
        ]
    if any(status < 300 for status in statuses):
        return True
    if any(status in _ASKS_FOR_A_KEY for status in statuses):
        return False
    if all(status in _NO_ROUTE or status >= 500 for status in statuses):
        raise Unanswered(f"{address.origin}{address.api}/{next(iter(requests))} gives status {statuses[0]}")
    # It found fault with the request, and none with the key.
    return True


def _usage_in(body: bytes) -> StatedUsage | None:
    try:
        return decode(StatedUsage, read_json(body))
    except (ValueError, Unanswered):
        return None


@contextmanager
def _transport(address: Address, options: ServerOptions) -> Iterator[Transport]:
    with closing(Transport(address, options)) as transport:
        yield transport
