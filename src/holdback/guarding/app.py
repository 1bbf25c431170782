"""From the options of `guard` to an ASGI app: the middleware, around an app that hands each request to the owner's
server.
"""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from urllib.parse import quote, urlsplit

import httpx
from starlette.middleware.cors import CORSMiddleware

from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.dialects import credentials
from holdback.guarding import asgi
from holdback.guarding.accounts import Accounts
from holdback.guarding.addresses import names_loopback, server_root
from holdback.guarding.asgi import App, Receive, Refusal, Scope, Send, until_disconnect
from holdback.guarding.auth import AuthMiddleware
from holdback.guarding.bias_proof import BiasProof
from holdback.guarding.keyed import KeyedGuard
from holdback.guarding.keys import Keys
from holdback.guarding.marking import Marker
from holdback.guarding.middleware import HEALTH, LIVENESS, GuardMiddleware
from holdback.guarding.monitoring import MonitorMiddleware
from holdback.guarding.options import GuardOptions, GuardPolicy
from holdback.guarding.routes import ROUTES
from holdback.guarding.secret_files import stored_secret
from holdback.guarding.usage import Usage
from holdback.version import __version__

_PASSED_HEADERS = (b"authorization", b"x-api-key", b"content-type", b"anthropic-version", b"anthropic-beta")
_CORS_HEADERS = (b"origin", b"access-control-")
_CONNECT_SECONDS = 10


class Forwarder:
    """`api_key` is sent with every request; None means that callers bring the server's key themselves.

    Without `cors`, the server has no say in which pages may call it.
    """

    def __init__(self, upstream: str, api_key: str | None = None, *, cors: bool = True) -> None:
        self.root, self._cors = server_root(upstream), cors
        self._headers = [(b"user-agent", f"holdback-guard/{__version__}".encode()), (b"connection", b"close")]
        if api_key:
            self._headers.append((b"authorization", f"Bearer {api_key}".encode()))
        self._api_key = api_key
        self._tls = ssl.create_default_context()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for step in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{step}.complete"})
            return
        body = (await receive())["body"]
        # A caller who hangs up should stop costing the server anything.
        tasks = [asyncio.create_task(job) for job in (self._relay(scope, body, send), until_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()

    async def _relay(self, scope: Scope, body: bytes, send: Send) -> None:
        passed = _PASSED_HEADERS + _CORS_HEADERS if self._cors else _PASSED_HEADERS
        headers = self._headers + [(name, value) for name, value in scope["headers"] if name.startswith(passed)]
        options = {"timeout": {"connect": _CONNECT_SECONDS}}
        url = self.root + quote(scope["path"])
        # The middleware drops a caller's query, so this is only ever the guard's own.
        if query := scope.get("query_string"):
            url += "?" + query.decode()
        request = httpx.Request(scope["method"], url, content=body, headers=headers, extensions=options)
        try:
            # A connection for each request. An idle one holds one of llama.cpp's few HTTP threads, which stalls a
            # burst; and when a reused one is cut, nothing tells whether the request ran.
            async with httpx.AsyncHTTPTransport(verify=self._tls, trust_env=False) as transport:
                response = await transport.handle_async_request(request)
                if self._api_key is not None and response.status_code == 401:
                    message = "The server behind the guard refused the guard's key. Its owner must set that right."
                    raise Refusal(502, "upstream_key_refused", message)
                kept = [h for h in response.headers.raw if self._cors or not h[0].lower().startswith(_CORS_HEADERS)]
                await send({"type": "http.response.start", "status": response.status_code, "headers": kept})
                async for chunk in self._chunks(response):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx.HTTPError as error:
            message = f"The server behind the guard did not finish its reply ({type(error).__name__}). Try again."
            raise Refusal(502, "upstream_unreachable", message) from error
        await send({"type": "http.response.body"})

    async def _chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        if self._api_key and response.status_code >= 400:
            # Some servers quote the key in an error.
            text = (await response.aread()).decode(errors="replace")
            yield credentials.without_key(text, self._api_key).encode()
            return
        async for chunk in response.aiter_raw():
            yield chunk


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
            app = KeyedGuard(forwarder, policy, accounts, keys, marker)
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
    key = credentials.upstream_key(loopback=names_loopback(host))
    if key or credentials.UPSTREAM_KEY in os.environ:
        return key
    return stored_secret("upstream", keys)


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
