"""From the options of `guard` to an ASGI app: the middleware, around the forwarder."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware

from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.dialects import credentials
from holdback.guarding import asgi
from holdback.guarding.accounts import Accounts
from holdback.guarding.addresses import names_loopback, server_root
from holdback.guarding.asgi import App, Scope
from holdback.guarding.auth import AuthMiddleware
from holdback.guarding.bias_proof import BiasProof
from holdback.guarding.forwarding import Forwarder
from holdback.guarding.keyed import KeyedGuard
from holdback.guarding.keys import Keys
from holdback.guarding.marking import Marker
from holdback.guarding.middleware import HEALTH, LIVENESS, GuardMiddleware
from holdback.guarding.monitoring import MonitorMiddleware
from holdback.guarding.options import GuardOptions, GuardPolicy
from holdback.guarding.routes import ROUTES
from holdback.guarding.secret_files import stored_secret
from holdback.guarding.usage import Usage

_EXPOSED_HEADERS = ("retry-after", "x-holdback-changed", "x-holdback-dropped", "x-request-id")
_UNCOUNTED_FIELDS = ("n_predict", "n_cmpl", "best_of", "max_new_tokens", "num_return_sequences")
"""Other names for the length and the number of answers."""


@contextlib.contextmanager
def guarding(options: GuardOptions, progress: Progress) -> Iterator[App]:
    policy = options.policy
    host = urlsplit(server_root(options.upstream)).hostname or ""
    servers_key = _servers_key(options.keys, host) if options.keys else None
    forwarder = Forwarder(options.upstream, servers_key, cors=not options.cors_origin)
    gauges: dict[str, tuple[str, Callable[[], float]]] = {}
    with contextlib.ExitStack() as stack:
        app: App = GuardMiddleware(forwarder, policy)
        if options.keys:
            _refuse_uncounted_fields(policy)
            keys = Keys(Path(options.keys).expanduser())
            marker = _proved_marker(options.mark, options, forwarder, progress) if options.mark is not None else None
            usage = Usage(Path(options.usage or f"{options.keys}.usage").expanduser())
            accounts = Accounts(stack.enter_context(contextlib.closing(usage)), options.slots)
            app = KeyedGuard(forwarder, policy, accounts, keys, usage, marker)
            body_bytes = policy.max_body_mib * 2**20
            rate, price = options.requests_per_minute, options.alerts.alert_tokens
            app = AuthMiddleware(app, keys, usage, body_bytes, rate=rate, is_public=_is_public, price=price)
            gauges["requests_waiting"] = ("Requests that wait for their key's turn.", lambda: accounts.waiting)
            progress.note(f"The keys share {options.slots} slots. Set --slots to what your server runs at once.")
        if options.cors_origin:
            app = CORSMiddleware(app, options.cors_origin, ("GET", "POST"), ("*",), expose_headers=_EXPOSED_HEADERS)
        if policy.allow_embeddings:
            progress.note("Embeddings are hidden states. They show the model's width, and help to copy it.")
        progress.note(f"Guarding {forwarder.root}. Keep that address out of your callers' reach.")
        yield MonitorMiddleware(app, [*ROUTES, *LIVENESS], gauges=gauges, log=progress.note)


def _servers_key(keys: str, host: str) -> str:
    """A caller's key, which may be set for an audit, comes after the file."""
    if credentials.UPSTREAM_KEY not in os.environ and (stored := stored_secret("upstream", keys)):
        return stored
    return credentials.upstream_key(loopback=names_loopback(host))


def _proved_marker(folder: str, options: GuardOptions, forwarder: Forwarder, progress: Progress) -> Marker:
    marker = Marker.read(folder, options.keys)
    marker.proof = BiasProof(forwarder, marker.mark, options.policy.timeout)
    asyncio.run(marker.proof.at_start(forwarder.root, options.policy.close_route, progress))
    return marker


def _refuse_uncounted_fields(policy: GuardPolicy) -> None:
    for name in policy.allow_field:
        if name.casefold() in _UNCOUNTED_FIELDS:
            fix = "Leave it out. Callers can send max_tokens and n."
            raise InputError(f"--allow-field {name} would get round the keys' quotas", fix)


def _is_public(scope: Scope) -> bool:
    """Browsers send no key with a preflight."""
    return scope["method"] == "OPTIONS" or asgi.route_of(scope) in (HEALTH, *LIVENESS)
