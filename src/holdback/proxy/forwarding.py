"""An ASGI app that hands each request to another server. It is meant to sit inside `GuardMiddleware`."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from urllib.parse import quote

import httpx

from holdback import credentials
from holdback.version import __version__
from holdback.web.addresses import server_root
from holdback.web.asgi import Receive, Refusal, Scope, Send, until_disconnect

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
