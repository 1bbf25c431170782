"""Reading request bodies within a deadline, and within a cap on all that are held at once."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from holdback.web.asgi import Receive, Refusal, Scope, header

BODY_SECONDS, SILENT_SECONDS = 60.0, 15.0
_HELD_BYTES = 64 * 2**20
_SMALL_BYTES = 2**16
"""A body up to this size is not counted, so that large ones never shut out an ordinary request."""


@dataclass(eq=False)
class _Upload:
    owner: str
    timer: asyncio.Timeout
    content: io.BytesIO = field(default_factory=io.BytesIO)
    counted: int = 0


class BodyReader:
    def __init__(self, max_bytes: int, max_held_bytes: int | None = None) -> None:
        self._max_bytes, self._max_held = max_bytes, max_held_bytes or max(_HELD_BYTES, 4 * max_bytes)
        self._counted: dict[_Upload, bool] = {}
        """Whether each is still arriving, with the longest silent first."""
        self.held_bytes = 0

    @contextlib.asynccontextmanager
    async def reading(self, scope: Scope, receive: Receive, owner: str = "") -> AsyncIterator[bytes]:
        """The body counts as held until the block ends. One named owner may hold half of the cap."""
        stated = header(scope["headers"], b"content-length")
        if stated.isdigit() and int(stated) > self._max_bytes:
            raise self._too_large()
        upload = _Upload(owner, asyncio.timeout(None))
        try:
            yield await self._read(upload, receive)
        finally:
            self._release(upload)

    async def _read(self, upload: _Upload, receive: Receive) -> bytes:
        now = asyncio.get_running_loop().time
        deadline = now() + BODY_SECONDS
        try:
            async with upload.timer:
                while True:
                    upload.timer.reschedule(min(deadline, now() + SILENT_SECONDS))
                    if not self._take(upload, await receive()):
                        return upload.content.getvalue()
        except TimeoutError:
            if upload.content.closed:
                raise _busy() from None
            message = f"The body took over {BODY_SECONDS:g} s, or stalled for {SILENT_SECONDS:g} s. Send it again."
            raise Refusal(408, "body_too_slow", message) from None

    def _take(self, upload: _Upload, message: Scope) -> bool:
        """Whether more is to come."""
        if upload.content.closed:
            raise _busy()
        if message["type"] == "http.disconnect":
            raise Refusal(400, "malformed_body", "The body was cut off. Send it again.")
        chunk, more = message.get("body", b""), bool(message.get("more_body"))
        if (size := upload.content.tell() + len(chunk)) > self._max_bytes:
            raise self._too_large()
        if size > _SMALL_BYTES:
            self._counted.pop(upload, None)
            self._make_room(upload, size - upload.counted)
            self.held_bytes += size - upload.counted
            upload.counted, self._counted[upload] = size, more
        upload.content.write(chunk)
        return more

    def _make_room(self, upload: _Upload, needed: int) -> None:
        """Stalled uploads give way to one that moves."""
        if upload.owner:
            own = sum(other.counted for other in self._counted if other.owner == upload.owner)
            if own + upload.counted + needed > self._max_held // 2:
                raise _busy()
        while self.held_bytes + needed > self._max_held:
            if not (stalled := next((other for other, arriving in self._counted.items() if arriving), None)):
                raise _busy()
            self._release(stalled)
            with contextlib.suppress(RuntimeError):  # Its own deadline has just passed.
                stalled.timer.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        self._counted.pop(upload, None)
        self.held_bytes -= upload.counted
        upload.counted = 0
        upload.content.close()

    def _too_large(self) -> Refusal:
        return Refusal(413, "body_too_large", f"The body is over {self._max_bytes:,} bytes. Send less at a time.")


def _busy() -> Refusal:
    return Refusal(503, "busy", "The server holds too many large requests. Try again shortly.", retry_after=1)
