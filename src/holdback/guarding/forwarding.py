"""An ASGI app that hands each request to the owner's server.

It uses h11 on asyncio's streams. httpx took a third of the guard's time for each streamed token.
"""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from urllib.parse import quote, urlsplit

import h11

from holdback.dialects import credentials
from holdback.guarding.addresses import server_root
from holdback.guarding.asgi import Receive, Refusal, Scope, Send, until_disconnect
from holdback.version import __version__

_PASSED_HEADERS = (b"authorization", b"x-api-key", b"content-type", b"anthropic-version", b"anthropic-beta")
_CORS_HEADERS = (b"origin", b"access-control-")
_CONNECT_SECONDS = 10
_READ_BYTES = 2**16


class Forwarder:
    """`api_key` is sent with every request; None means that callers bring the server's key themselves.

    Without `cors`, the server has no say in which pages may call it.
    """

    def __init__(self, upstream: str, api_key: str | None = None, *, cors: bool = True) -> None:
        self.root, self._cors, self._api_key = server_root(upstream), cors, api_key
        self._address = urlsplit(self.root)
        self._tls = ssl.create_default_context() if self._address.scheme == "https" else None
        self._headers = [
            (b"host", self._address.netloc.encode()),
            (b"user-agent", f"holdback-guard/{__version__}".encode()),
            (b"connection", b"close"),
        ]
        if api_key:
            self._headers.append((b"authorization", f"Bearer {api_key}".encode()))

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
        try:
            async with self._connection() as connection:
                head = await connection.ask(self._request(scope, body), body)
                if self._api_key is not None and head.status_code == 401:
                    message = "The server behind the guard refused the guard's key. Its owner must set that right."
                    raise Refusal(502, "upstream_key_refused", message)
                kept = [header for header in head.headers if self._cors or not header[0].startswith(_CORS_HEADERS)]
                await send({"type": "http.response.start", "status": head.status_code, "headers": kept})
                chunks = connection.chunks()
                if self._api_key and head.status_code >= 400:
                    chunks = _without_key(chunks, self._api_key)
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except (OSError, UnicodeError, h11.ProtocolError) as error:
            message = f"The server behind the guard did not finish its reply ({type(error).__name__}). Try again."
            raise Refusal(502, "upstream_unreachable", message) from error
        await send({"type": "http.response.body"})

    def _request(self, scope: Scope, body: bytes) -> h11.Request:
        passed = _PASSED_HEADERS + _CORS_HEADERS if self._cors else _PASSED_HEADERS
        headers = self._headers + [(name, value) for name, value in scope["headers"] if name.startswith(passed)]
        if body or scope["method"] == "POST":
            headers.append((b"content-length", b"%d" % len(body)))
        target = quote(self._address.path, safe="/%") + quote(scope["path"])
        # The middleware drops a caller's query, so this is only ever the guard's own.
        if query := scope.get("query_string"):
            target += "?" + query.decode()
        return h11.Request(method=scope["method"], target=target, headers=headers)

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator["_Connection"]:
        """One for each request. An idle one holds one of llama.cpp's few HTTP threads, which stalls a burst; and when
        a reused one is cut, nothing tells whether the request ran.
        """
        port = self._address.port or (443 if self._tls else 80)
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(self._address.hostname, port, ssl=self._tls)
        try:
            yield _Connection(reader, writer)
        finally:
            writer.transport.abort()


class _Connection:
    """h11 raises an error if the server hangs up before its reply has ended."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._http = reader, writer, h11.Connection(h11.CLIENT, _READ_BYTES)

    async def ask(self, request: h11.Request, body: bytes) -> h11.Response:
        for part in (request, h11.Data(body), h11.EndOfMessage()):
            self._writer.write(self._http.send(part))
        while not isinstance(event := self._http.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                await self._read()
        return event

    async def chunks(self) -> AsyncIterator[bytes]:
        """All that has arrived goes on together, so a guard that falls behind does less for each token."""
        while True:
            arrived = bytearray()
            while isinstance(event := self._http.next_event(), h11.Data):
                arrived += event.data
            if arrived:
                yield bytes(arrived)
            if event is not h11.NEED_DATA:
                return
            await self._read()

    async def _read(self) -> None:
        self._http.receive_data(await self._reader.read(_READ_BYTES))


async def _without_key(chunks: AsyncIterator[bytes], key: str) -> AsyncIterator[bytes]:
    """Some servers quote the key in an error."""
    text = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
    yield credentials.without_key(text, key).encode()
