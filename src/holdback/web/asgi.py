"""What the guard and the servers share of HTTP: refusals, bounded bodies and JSON replies."""

import json
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Header = tuple[bytes, bytes]
Json = dict[str, Any]

JSON_TYPE: Header = (b"content-type", b"application/json")
STREAM_END = b"data: [DONE]\n\n"


class Refusal(Exception):
    """A reply in OpenAI's error shape. `code` is for programs, and the message gives the cause and the fix."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def content(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_field(name: str, wanted: str) -> Refusal:
    return Refusal(400, "invalid_value", f"{name} must be {wanted}.", name)


def header(headers: Iterable[Header], name: bytes) -> bytes:
    return next((value for key, value in headers if key.lower() == name), b"")


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    too_large = Refusal(413, "body_too_large", f"The body is over {limit:,} bytes. Send less at a time.")
    stated = header(scope["headers"], b"content-length")
    if stated.isdigit() and int(stated) > limit:
        raise too_large
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal(400, "malformed_body", "The body was cut off. Send it again.")
        body += message.get("body", b"")
        if len(body) > limit:
            raise too_large
        if not message.get("more_body"):
            return bytes(body)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Lets an inner app receive a body that has been read."""
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def parse_object(body: bytes) -> Json:
    """Parsers disagree on which of two equal keys counts, so none may repeat."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(content := dict(pairs)) != len(pairs):
            raise ValueError("a key repeats")
        return content

    try:
        content = json.loads(body, object_pairs_hook=unique)
        # NaN, Infinity and 1e999 all parse, and none can be passed on.
        encode(content)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise Refusal(400, "malformed_body", "The body must be one JSON object, with finite numbers and no key twice.")
    return content


def encode(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def event(content: Json) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


async def send_json(send: Send, status: int, content: Json, headers: Iterable[Header] = ()) -> None:
    body = encode(content)
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, JSON_TYPE, length]})
    await send({"type": "http.response.body", "body": body})
