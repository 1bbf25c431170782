"""From the flags of `guard` to an ASGI app."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware

from holdback import credentials
from holdback.errors import InputError
from holdback.proxy.accounts import Accounts
from holdback.proxy.forwarding import Forwarder
from holdback.proxy.keyed import KeyedGuard
from holdback.proxy.middleware import HEALTH, LIVENESS, GuardMiddleware
from holdback.proxy.policy import GuardPolicy
from holdback.proxy.routes import ROUTES
from holdback.run.progress import Progress
from holdback.settings.guard import GuardSettings
from holdback.web import asgi
from holdback.web.addresses import names_loopback, server_root
from holdback.web.asgi import App, Scope
from holdback.web.auth import AuthMiddleware
from holdback.web.keys import Keys
from holdback.web.monitoring import MonitorMiddleware
from holdback.web.usage import Usage

_EXPOSED_HEADERS = ("retry-after", "x-holdback-changed", "x-holdback-dropped", "x-request-id")
_UNCOUNTED_FIELDS = ("n_predict", "n_cmpl", "best_of", "max_new_tokens", "num_return_sequences")
"""Other names for the length and the number of answers."""


@contextlib.contextmanager
def guarding(settings: GuardSettings, policy: GuardPolicy, progress: Progress) -> Iterator[App]:
    host = urlsplit(server_root(settings.upstream)).hostname or ""
    servers_key = credentials.upstream_key(loopback=names_loopback(host)) if settings.keys else None
    forwarder = Forwarder(settings.upstream, servers_key, cors=not settings.cors_origin)
    gauges: dict[str, tuple[str, Callable[[], float]]] = {}
    with contextlib.ExitStack() as stack:
        app: App = GuardMiddleware(forwarder, policy)
        if settings.keys:
            _refuse_uncounted_fields(policy)
            keys = Keys(Path(settings.keys).expanduser())
            usage = Usage(Path(settings.usage or f"{settings.keys}.usage").expanduser())
            accounts = Accounts(stack.enter_context(contextlib.closing(usage)), settings.slots)
            app = KeyedGuard(forwarder, policy, accounts, keys)
            body_bytes = policy.max_body_mib * 2**20
            app = AuthMiddleware(app, keys, usage, body_bytes, rate=settings.requests_per_minute, is_public=_is_public)
            gauges["requests_waiting"] = ("Requests that wait for their key's turn.", lambda: accounts.waiting)
            progress.note(f"The keys share {settings.slots} slots. Set --slots to what your server runs at once.")
        if settings.cors_origin:
            app = CORSMiddleware(app, settings.cors_origin, ("GET", "POST"), ("*",), expose_headers=_EXPOSED_HEADERS)
        if policy.allow_embeddings:
            progress.note("Embeddings are hidden states. They show the model's width, and help to copy it.")
        progress.note(f"Guarding {forwarder.root}. Keep that address out of your callers' reach.")
        yield MonitorMiddleware(app, [*ROUTES, *LIVENESS], gauges=gauges, log=progress.note)


def _refuse_uncounted_fields(policy: GuardPolicy) -> None:
    for name in policy.allow_field:
        if name.casefold() in _UNCOUNTED_FIELDS:
            fix = "Leave it out. Callers can send max_tokens and n."
            raise InputError(f"--allow-field {name} would get round the keys' quotas", fix)


def _is_public(scope: Scope) -> bool:
    """Browsers send no key with a preflight."""
    return scope["method"] == "OPTIONS" or asgi.route_of(scope) in (HEALTH, *LIVENESS)
