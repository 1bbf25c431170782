"""Building the reply that the caller gets, field by field, from the server's."""

import json
from collections.abc import Callable
from typing import Any

from holdback.proxy.logprobs import LogprobFilter
from holdback.web.asgi import STREAM_END, Header, Json, Message, Refusal, Send, event, header, send_json

_LARGEST_BYTES = 256 * 2**20
_REPLY = ("id", "object", "created", "model", "system_fingerprint", "service_tier", "usage")
_CHOICE = ("index", "text", "finish_reason")
_MESSAGE = ("role", "content", "reasoning", "reasoning_content", "refusal", "tool_calls")
_MODEL = ("id", "object", "created", "owned_by")
_HEADERS = (b"retry-after", b"www-authenticate", b"cache-control", b"x-request-id", b"x-ratelimit-", b"access-control-")
_UNREADABLE = Refusal(502, "unreadable_reply", "The server behind the guard gave a reply that it cannot check.")
_SHAPE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)

Clean = Callable[[bytes], Json]


def clean_completion(body: bytes, logprobs: LogprobFilter) -> Json:
    reply = json.loads(body)
    if "error" in reply and "choices" not in reply:
        return _error(500, body)
    choices = [
        _only(choice, _CHOICE)
        | {part: _only(choice[part], _MESSAGE) for part in ("message", "delta") if part in choice}
        | ({"logprobs": logprobs.clean(choice["logprobs"])} if "logprobs" in choice else {})
        for choice in reply["choices"]
    ]
    return {**_only(reply, _REPLY), "choices": choices}


def clean_models(body: bytes) -> Json:
    return {"object": "list", "data": [_only(model, _MODEL) for model in json.loads(body)["data"]]}


def clean_health(_body: bytes) -> Json:
    return {"status": "ok"}


class ReplyFilter:
    """An ASGI `send` that passes on only what `clean` returns. What it cannot read, it does not pass."""

    def __init__(self, send: Send, clean: Clean, headers: list[Header]) -> None:
        self._send, self._clean, self._headers = send, clean, headers
        self._status, self._streams, self._ended = 0, False, False
        self._pending = bytearray()
        self._event_lines: list[bytes] = []

    async def __call__(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            await self._start(message["status"], list(message.get("headers", [])))
        elif message["type"] == "http.response.body":
            self._pending += message.get("body", b"")
            last = not message.get("more_body")
            if len(self._pending) > _LARGEST_BYTES:
                await self.fail(_UNREADABLE)
            elif self._streams:
                await self._pass_events(last)
            elif last:
                await self._pass_whole()

    async def fail(self, refusal: Refusal) -> None:
        if self._ended:
            return
        self._ended = True
        if self._streams:
            await self._send({"type": "http.response.body", "body": event(refusal.content)})
        else:
            await send_json(self._send, refusal.status, refusal.content, self._headers)

    async def _start(self, status: int, headers: list[Header]) -> None:
        self._status = status
        self._headers += [(name, value) for name, value in headers if name.lower().startswith(_HEADERS)]
        self._streams = status == 200 and header(headers, b"content-type").startswith(b"text/event-stream")
        if self._streams:
            kind = (b"content-type", b"text/event-stream")
            await self._send({"type": "http.response.start", "status": 200, "headers": [*self._headers, kind]})

    async def _pass_whole(self) -> None:
        body = bytes(self._pending)
        if self._status != 200 and self._status < 400:
            await self.fail(_UNREADABLE)
            return
        try:
            content = self._clean(body) if self._status == 200 else _error(self._status, body)
            await send_json(self._send, self._status, content, self._headers)
        except _SHAPE_ERRORS:
            await self.fail(_UNREADABLE)
        self._ended = True

    async def _pass_events(self, last: bool) -> None:
        *lines, self._pending = (self._pending + b"\n\n" if last else self._pending).split(b"\n")
        passed, readable = bytearray(), True
        try:
            for line in lines:
                passed += self._read_line(bytes(line).rstrip(b"\r"))
        except _SHAPE_ERRORS:
            readable = False
        self._ended = last and readable
        if passed or self._ended:
            await self._send({"type": "http.response.body", "body": bytes(passed), "more_body": not self._ended})
        if not readable:
            await self.fail(_UNREADABLE)

    def _read_line(self, line: bytes) -> bytes:
        if line.startswith(b":"):
            return b":\n\n"
        if line.startswith(b"data:"):
            self._event_lines.append(line.removeprefix(b"data:").strip())
        if line or not self._event_lines:
            return b""
        data, self._event_lines = b"\n".join(self._event_lines), []
        return STREAM_END if data == b"[DONE]" else event(self._clean(data))


def _error(status: int, body: bytes) -> Json:
    """A crash's own text is left out, as it may name tensor shapes."""
    plain = Refusal(status, "upstream_error", f"The server behind the guard answered with status {status}.").content
    try:
        reply = json.loads(body)
        error = reply.get("error", reply)
        error = {"message": error} if isinstance(error, str) else _only(error, ("message", "type", "param", "code"))
    except _SHAPE_ERRORS:
        return plain
    if status >= 500 and status != 503:
        return plain
    return {"error": plain["error"] | {name: value for name, value in error.items() if type(value) in (str, int)}}


def _only(content: Any, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in content.items() if name in names}
