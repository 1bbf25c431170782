"""An ASGI app that hands each request to another server. It is meant to sit inside `GuardMiddleware`."""

import asyncio
import ssl

import httpx

from holdback.version import __version__
from holdback.web.addresses import server_root
from holdback.web.asgi import Receive, Refusal, Scope, Send, until_disconnect

_PASSED_HEADERS = (b"authorization", b"x-api-key", b"content-type")


class Forwarder:
    def __init__(self, upstream: str) -> None:
        self.root = server_root(upstream)
        self._client = httpx.AsyncClient(
            headers={"user-agent": f"holdback-guard/{__version__}", "accept-encoding": "identity"},
            timeout=httpx.Timeout(3600, connect=10),
            # Servers close idle connections after about 5 s, and a request must not meet that.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2),
            verify=ssl.create_default_context(),
            trust_env=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await self._client.aclose()
            await send({"type": "lifespan.shutdown.complete"})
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
        headers = [(name, value) for name, value in scope["headers"] if name in _PASSED_HEADERS]
        request = self._client.build_request(scope["method"], self.root + scope["path"], content=body, headers=headers)
        try:
            response = await self._open(request)
            try:
                start = {"status": response.status_code, "headers": response.headers.raw}
                await send({"type": "http.response.start", **start})
                async for chunk in response.aiter_raw():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            message = f"The server behind the guard did not finish its reply ({type(error).__name__}). Try again."
            raise Refusal(502, "upstream_unreachable", message) from error
        await send({"type": "http.response.body"})

    async def _open(self, request: httpx.Request) -> httpx.Response:
        try:
            return await self._client.send(request, stream=True)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            # llama.cpp closes a connection after a stream without saying so.
            return await self._client.send(request, stream=True)
