"""Building the reply that the caller gets, field by field, from the server's. What cannot be read is not passed."""

import json
import re
from collections.abc import Callable
from typing import Any

from holdback.guarding import asgi, routes
from holdback.guarding.asgi import STREAM_END, Header, Json, Message, Refusal, Scope, Send
from holdback.guarding.counting import ReplyTally
from holdback.guarding.logprobs import LogprobFilter
from holdback.guarding.requests import Part
from holdback.guarding.routes import Api, GuardedRoute, Shape

_LARGEST_BYTES = 256 * 2**20
_HEADERS = (
    b"retry-after",
    b"www-authenticate",
    b"cache-control",
    b"x-request-id",
    b"x-ratelimit-",
    b"access-control-",
    b"vary",
)
_EVENTS, _LINES = b"text/event-stream", b"application/x-ndjson"
_SHAPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "message_stop")


class UpstreamError(Refusal):
    """The server's own error. A crash's text is left out, as it may name tensor shapes."""

    def __init__(self, status: int, reply: Any) -> None:
        error = reply.get("error", reply) if isinstance(reply, dict) else None
        error = {"message": error} if isinstance(error, str) else error
        self.is_from_api = isinstance(reply, dict) and "error" in reply
        """False of a web framework's answer to an unknown route."""
        self._fields = {}
        if isinstance(error, dict) and (status < 500 or status == 503):
            error = {"message": error.get("detail"), **error}
            # By the last two, llama.cpp tells a client how far to cut its prompt.
            names = ("message", "type", "param", "code", "n_prompt_tokens", "n_ctx")
            self._fields = {name: error[name] for name in names if type(error.get(name)) in (str, int)}
        plain = f"The server behind the guard answered with status {status}."
        super().__init__(status, "upstream_error", str(self._fields.get("message", plain)))

    @property
    def content(self) -> Json:
        return {"error": super().content["error"] | self._fields}

    @classmethod
    def in_stream(cls, item: Json) -> "UpstreamError":
        error = item["error"] if isinstance(item.get("error"), dict) else item
        stated = (error.get(name) for name in ("code", "status", "http_status_code"))
        kinds = " ".join(str(error.get(name) or "") for name in ("type", "code")).removeprefix("error").strip()
        crashed = not kinds or re.search("server|internal|api_error|exception|runtime", kinds.lower())
        return cls(
            next((code for code in stated if type(code) is int and 400 <= code < 600), 500 if crashed else 400), item
        )


def _may_quote_bias(error: Json) -> bool:
    """Servers quote a body that they refuse, whole or in part. A bias shows by its name or by its fractions."""
    return bool(re.search(r"bias|\d\.\d|\de-\d", json.dumps(error), re.IGNORECASE))


def unreadable() -> Refusal:
    return Refusal(502, "unreadable_reply", "The server behind the guard gave a reply that it cannot check.")


def cut_short() -> Refusal:
    return Refusal(502, "upstream_unreachable", "The server behind the guard did not finish its reply. Try again.")


def passed_headers(message: Message) -> list[Header]:
    return [(name.lower(), value) for name, value in message.get("headers", []) if name.lower().startswith(_HEADERS)]


def rebuilt(value: Any, shape: Shape, logprobs: LogprobFilter) -> Any:
    if value is None:
        return None
    if isinstance(shape, dict):
        return {name: rebuilt(item, shape[name], logprobs) for name, item in value.items() if name in shape}
    if isinstance(shape, list):
        if type(value) is str or (shape[0] is routes.scalar and type(value) is list and {*map(type, value)} == {float}):
            return value
        return [rebuilt(item, shape[0], logprobs) for item in value]
    assert callable(shape)
    return logprobs.clean(value) if shape is routes.logprobs else shape(value)


class GuardedReply:
    """What the caller is sent, from the server's replies to the one or more parts of a request.

    `finish` may change a whole reply, and `reword` an error. `pay` is called before more is sent, and may refuse.
    `settle` is called before a complete reply ends, so that a caller who then asks for its usage finds it right.
    """

    def __init__(self, scope: Scope, send: Send, api: Api) -> None:
        self._scope, self._send, self._api = scope, send, api
        self.finish: Callable[[Json], Json] = lambda reply: reply
        self.reword: Callable[[Refusal], Refusal] = lambda refusal: refusal
        self.pay: Callable[[], None] = lambda: None
        self.settle: Callable[[], None] = lambda: None
        self.headers: dict[bytes, bytes] = {}
        self.parts: list[ReplyReader] = []
        self.shows_usage = True
        self.hides_bias = False
        self.streams = self.ended = False
        self._usage_event: Json | None = None
        self._id: str | None = None

    async def start_stream(self) -> None:
        if not self.streams:
            self.streams = True
            # Otherwise an nginx in front holds the stream back.
            self.headers |= {b"content-type": _LINES if self._api == "ollama" else _EVENTS, b"x-accel-buffering": b"no"}
            await self._send({"type": "http.response.start", "status": 200, "headers": [*self.headers.items()]})

    def framed(self, item: Json) -> bytes:
        if self._api == "ollama":
            return asgi.encode(item) + b"\n"
        if self._api in ("responses", "messages"):
            if not re.fullmatch(r"[\w.]+", item["type"]):
                raise ValueError("not an event's name")
            return b"event: %s\n" % item["type"].encode() + asgi.event(item)
        if len(self.parts) > 1 and "id" in item:
            # Clients that put a stream together expect one id.
            self._id = self._id or item["id"]
            item = item | {"id": self._id}
        if item.get("usage") and (len(self.parts) > 1 or not self.shows_usage):
            self._usage_event = item | {"choices": []}
            return asgi.event(item | {"usage": None}) if item["choices"] else b""
        return asgi.event(item)

    def last_events(self) -> bytes:
        end = STREAM_END if self._api in ("chat", "completions") else b""
        if self._usage_event and self.shows_usage:
            return asgi.event(self._usage_event | self.summed_usage()) + end
        return end

    async def write(self, events: bytes) -> None:
        if events and not self.ended:
            self.pay()
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end_if_complete(self) -> None:
        if self.ended or not all(part.complete for part in self.parts):
            return
        if self.streams:
            self.settle()
            self.ended = True
            await self._send({"type": "http.response.body", "body": self.last_events()})
            return
        self.pay()
        self.settle()
        content = self.parts[0].whole
        if len(self.parts) > 1:
            choices = [choice for part in self.parts for choice in part.whole["choices"]]
            content = content | {"choices": choices} | self.summed_usage()
        await asgi.send_json(self._send, 200, self.finish(content), self.headers.items())
        self.ended = True

    async def fail(self, refusal: Refusal) -> None:
        if self.ended:
            return
        self.ended = True
        refusal = self.reword(refusal)
        if self.hides_bias and isinstance(refusal, UpstreamError) and _may_quote_bias(refusal.content):
            refusal = UpstreamError(refusal.status, None)
        if not self.streams:
            await asgi.refuse(self._scope, self._send, refusal, self.headers.items())
            return
        asgi.note_refusal(self._scope, refusal)
        content = refusal.content_for(asgi.route_of(self._scope))
        if self._api == "responses":
            content = content["error"] | content | {"type": "error"}
        await self._send({"type": "http.response.body", "body": self.framed(content)})

    def note_failure(self) -> None:
        """For a failure that the server reports in a reply, which passes."""
        asgi.note_refusal(self._scope, UpstreamError(500, None))

    def summed_usage(self) -> Json:
        read = sum(reader.tally.read or 0 for reader in self.parts if not reader.part.repeats_prompt)
        written = sum(reader.tally.counted or reader.tally.written() for reader in self.parts)
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}


class ReplyReader:
    """The ASGI `send` that the server gets for one part of a request. `limit` is the most tokens of a choice."""

    def __init__(
        self, reply: GuardedReply, route: GuardedRoute, logprobs: LogprobFilter, part: Part, limit: int | None = None
    ) -> None:
        self._reply, self._route, self._logprobs = reply, route, logprobs
        reply.parts.append(self)
        self.part = part
        self.tally = ReplyTally(route.api, limit)
        self.sent = False
        self.status, self.complete = 0, False
        self.whole: Json = {}
        self._framing, self._pending, self._data = b"", bytearray(), bytearray()
        self._finished = False
        self._choices_finished: dict[int, bool] = {}

    async def __call__(self, message: Message) -> None:
        if self._reply.ended or self.complete:
            return
        try:
            if message["type"] == "http.response.start":
                await self._start(message)
            elif message["type"] == "http.response.body":
                await self._receive(message.get("body", b""), last=not message.get("more_body"))
        except Refusal as refusal:
            await self._reply.fail(refusal)
        except _SHAPE_ERRORS:
            await self._reply.fail(unreadable())

    async def _start(self, message: Message) -> None:
        self.status = message["status"]
        self._reply.headers.update(passed_headers(message))
        kind = asgi.header(message.get("headers", []), b"content-type")
        if self.status == 200 and self._route.length_fields and kind.startswith((_EVENTS, _LINES)):
            self._framing = _EVENTS if kind.startswith(_EVENTS) else _LINES
            await self._reply.start_stream()

    async def _receive(self, chunk: bytes, *, last: bool) -> None:
        if len(self._pending) + len(self._data) + len(chunk) > _LARGEST_BYTES:
            raise unreadable()
        if self._framing:
            await self._read_stream(chunk + b"\n\n" if last else chunk)
            # `transformers serve` never sends [DONE].
            if last and not (self._finished or set(self._choices_finished.values()) == {True}):
                raise cut_short()
        else:
            self._pending += chunk
            if last:
                self._read_whole()
        if last:
            self.complete = True
            await self._reply.end_if_complete()

    def _read_whole(self) -> None:
        body, self._pending = self._pending, bytearray()
        if self.status >= 400:
            try:
                error = json.loads(body)
            except _SHAPE_ERRORS:
                error = None
            raise UpstreamError(self.status, error)
        if self.status != 200 or self._reply.streams:
            raise unreadable()
        self.whole = self._clean(body)

    async def _read_stream(self, chunk: bytes) -> None:
        # Only the new bytes are searched, so an event costs its length however it is cut up.
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0], self._pending = bytes(self._pending) + lines[0], bytearray()
        self._pending += rest
        passed = bytearray()
        try:
            for line in lines:
                passed += self._read_line(line.rstrip(b"\r"))
        finally:
            await self._reply.write(bytes(passed))

    def _read_line(self, line: bytes) -> bytes:
        if self._framing == _LINES:
            return self._event(line) if line else b""
        if line.startswith(b":"):
            return b":\n\n"
        if line.startswith(b"error:"):
            raise UpstreamError.in_stream({"error": json.loads(line.removeprefix(b"error:"))})
        if line.startswith(b"data:"):
            self._data += line.removeprefix(b"data:") + b"\n"
        if line or not self._data:
            return b""
        data, self._data = bytes(self._data).strip(), bytearray()
        self._finished |= data == b"[DONE]"
        return self._event(data) if data not in (b"[DONE]", b"") else b""

    def _event(self, data: bytes) -> bytes:
        item = self._clean(data)
        self._finished |= item.get("done") is True or item.get("type") in _LAST_EVENTS
        for choice in item.get("choices", ()):
            index = choice.get("index", 0)
            self._choices_finished[index] = self._choices_finished.get(index) or bool(choice.get("finish_reason"))
        return self._reply.framed(item)

    def _clean(self, data: bytes | bytearray) -> Json:
        item = json.loads(data)
        if "error" in (item.get("type"), item.get("object")) or (item.get("error") and "output" not in item):
            raise UpstreamError.in_stream(item)
        if self._route.required and self._route.required not in item:
            raise unreadable()
        clean: Json = rebuilt(item, self._route.reply, self._logprobs)
        if self.part.first_index:
            for choice in clean["choices"]:
                choice["index"] = choice.get("index", 0) + self.part.first_index
        if self._route.api == "responses":
            self._check_failure(clean.get("response") or clean)
        self.tally.add(clean)
        return clean

    def _check_failure(self, response: Json) -> None:
        """The Responses API reports an error inside its reply."""
        if response.get("status") == "failed":
            self._reply.note_failure()
        if self._reply.hides_bias and response.get("error") and _may_quote_bias(response["error"]):
            response["error"] = {"code": "server_error", "message": "The server failed."}
