"""Running an ASGI app under Uvicorn until it is told to stop."""

import asyncio
import contextlib
import importlib.util
import logging
import signal
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from holdback.core.errors import InputError, first_line, missing_extra
from holdback.core.option_groups import ListenOptions
from holdback.core.progress import Progress
from holdback.guarding.addresses import names_loopback
from holdback.guarding.asgi import App, Message, Receive, Refusal, Scope, Send, refuse

_SECONDS_TO_FINISH = 10
_UNREAD_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Listening(ListenOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tls_key and not self.tls_cert:
            raise InputError("--tls-key is given without its certificate", "Add --tls-cert.")
        if self.tls_cert:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, lambda: "")
            except OSError as error:
                raise InputError(
                    f"The TLS certificate or its key cannot be used ({first_line(error, 80)})",
                    "Give --tls-cert and --tls-key a matching pair of PEM files, without a passphrase.",
                ) from error

    @contextlib.contextmanager
    def bound(self) -> Iterator[socket.socket]:
        """Take the port first: loading a model can take minutes."""
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            # asyncio turns Nagle's delay off only on sockets that name their protocol.
            listener = socket.socket(family, kind, protocol)
        except (OSError, UnicodeError) as error:
            raise self._cannot_listen(error) from error
        with listener:
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if hasattr(socket, "TCP_USER_TIMEOUT"):
                    # Connections inherit it, and Linux then closes one whose peer takes no data.
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
                listener.bind(address)
            except OSError as error:
                raise self._cannot_listen(error) from error
            yield listener

    def run(self, app: App, listener: socket.socket, progress: Progress) -> None:
        """Returns after SIGINT or SIGTERM, once the requests in flight are answered."""
        import uvicorn

        config = uvicorn.Config(
            _refusing_when_stopped(app),
            interface="asgi3",
            ssl_certfile=self.tls_cert,
            ssl_keyfile=self.tls_key,
            log_level="error",
            access_log=False,
            server_header=False,
            # The other parser, which is taken wherever it is installed, sets no limit on the size of headers.
            http="h11",
            ws="none",
            timeout_keep_alive=60,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = uvicorn.Server(config)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        if not is_loopback(listener) and not self.tls_cert:
            progress.note("Without --tls-cert, keys and prompts cross the network unencrypted.")
        # Uvicorn reports each request that a shutdown cuts short as a crash.
        with (
            _stopping_on_signals(lambda *_: setattr(server, "should_exit", True)),
            _logging_only_if(lambda _: not server.should_exit),
        ):
            scheme = "https" if self.tls_cert else "http"
            progress.note(f"Listening on {scheme}://{f'[{host}]' if ':' in host else host}:{port}")
            server.run(sockets=[listener])

    def _cannot_listen(self, error: Exception) -> InputError:
        return InputError(
            f"Cannot listen on {self.host}, port {self.port} ({first_line(error)})", "Choose another --host or --port."
        )


def is_loopback(listener: socket.socket) -> bool:
    return names_loopback(listener.getsockname()[0])


def require_extra(command: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("prometheus_client", "starlette", "uvicorn")):
        raise missing_extra("serve", f"holdback {command}")


def _refusing_when_stopped(app: App) -> App:
    async def stoppable(scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await app(scope, receive, noting)
        except asyncio.CancelledError:
            if scope["type"] == "http" and not started:
                await refuse(scope, send, Refusal(503, "stopping", "The server is stopping. Try again.", retry_after=5))
            raise

    return stoppable


@contextlib.contextmanager
def _logging_only_if(wanted: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    logger = logging.getLogger("uvicorn.error")
    logger.addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)


@contextlib.contextmanager
def _stopping_on_signals(stop: Callable[..., None]) -> Iterator[None]:
    """Uvicorn raises a signal again after it has shut down, which would end the process with an error."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
