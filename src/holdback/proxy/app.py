"""From the flags of `guard` to an ASGI app."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from starlette.middleware.cors import CORSMiddleware

from holdback.errors import InputError
from holdback.proxy.accounts import Accounts
from holdback.proxy.forwarding import Forwarder
from holdback.proxy.middleware import HEALTH, LIVENESS, GuardMiddleware, KeyedGuard
from holdback.proxy.policy import GuardPolicy
from holdback.proxy.routes import ROUTES
from holdback.run.progress import Progress
from holdback.settings.guard import GuardSettings
from holdback.web import asgi
from holdback.web.asgi import App, Scope
from holdback.web.auth import AuthMiddleware
from holdback.web.keys import Keys
from holdback.web.monitoring import MonitorMiddleware
from holdback.web.usage import Usage

_EXPOSED_HEADERS = ("retry-after", "x-holdback-changed", "x-holdback-dropped", "x-request-id")


@contextlib.contextmanager
def guarding(settings: GuardSettings, policy: GuardPolicy, progress: Progress) -> Iterator[App]:
    forwarder = Forwarder(settings.upstream, _servers_key() if settings.keys else None, cors=not settings.cors_origin)
    gauges: dict[str, tuple[str, Callable[[], float]]] = {}
    with contextlib.ExitStack() as stack:
        app: App = GuardMiddleware(forwarder, policy)
        if settings.keys:
            keys = Keys(Path(settings.keys).expanduser())
            usage = Usage(Path(settings.usage or f"{settings.keys}.usage").expanduser())
            accounts = Accounts(stack.enter_context(contextlib.closing(usage)), settings.slots)
            app, body_bytes = KeyedGuard(forwarder, policy, accounts), policy.max_body_mib * 2**20
            app = AuthMiddleware(app, keys, usage, body_bytes, rate=settings.requests_per_minute, is_public=_is_public)
            gauges["requests_waiting"] = ("Requests that wait for their key's turn.", lambda: accounts.waiting)
            progress.note(f"The keys share {settings.slots} slots. Set --slots to what your server runs at once.")
            if any(customer.adapters for customer in keys.customers):
                progress.note("The keys' adapters apply to `serve` only. Here any key may name any of your models.")
        if settings.cors_origin:
            app = CORSMiddleware(app, settings.cors_origin, ("GET", "POST"), ("*",), expose_headers=_EXPOSED_HEADERS)
        if policy.allow_embeddings:
            progress.note("Embeddings are hidden states. They show the model's width, and help to copy it.")
        progress.note(f"Guarding {forwarder.root}. Keep that address out of your callers' reach.")
        yield MonitorMiddleware(app, [*ROUTES, *LIVENESS], gauges=gauges, log=progress.note)


def _is_public(scope: Scope) -> bool:
    """Browsers send no key with a preflight."""
    return scope["method"] == "OPTIONS" or asgi.route_of(scope) in (HEALTH, *LIVENESS)


def _servers_key() -> str:
    key = os.environ.get("HOLDBACK_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("HOLDBACK_API_KEY has characters that no header can hold", "Set it to your server's key.")
    return key
