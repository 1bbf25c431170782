"""Servers on loopback for the tests: an ASGI app on a thread, or a holdback command in a process."""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import httpx
import uvicorn
from starlette.responses import StreamingResponse

from holdback.guarding.app import guarding
from holdback.guarding.options import GuardOptions


@contextlib.contextmanager
def running(app, port=0, **options):
    """Yields the app's address."""
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(128)
        config = uvicorn.Config(app, interface="asgi3", log_level="critical", timeout_graceful_shutdown=2, **options)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while not server.started and thread.is_alive():
                time.sleep(0.005)
            yield f"http{'s' if options.get('ssl_certfile') else ''}://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def commanded(*words):
    """Yields the process, once it listens, with its address as `url` and what it has said as `said`."""
    line = [sys.executable, "-m", "holdback", *map(str, words)]
    # Nobody reads its log while a test runs, and it would block on a full pipe.
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, pipesize=2**20) as process:
        try:
            process.said = ""
            while not (found := re.search(r"Listening on (\S+)\n", process.said)):
                process.said += (said := process.stdout.readline())
                assert said, process.said
            process.url = found[1]
            yield process
        finally:
            process.kill()


def stream_of(*chunks, kind="text/event-stream"):
    async def produce():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk
            await asyncio.sleep(0)

    return StreamingResponse(produce(), media_type=kind)


def key_of(name):
    return {"authorization": f"Bearer {name}-0123456789abcdef"}


def write_keys(folder, entries):
    """`entries` maps each customer to the rest of its table, such as "quota = 100". `key_of` gives its header."""
    lines = (f'"{name}" = {{key = "{name}-0123456789abcdef", {rest}}}' for name, rest in entries.items())
    (keys := folder / "keys.toml").write_text("\n".join(lines))
    return keys


@contextlib.contextmanager
def keyed(url, folder, entries, **options):
    """Yields a client of the guard as the command sets it up, with its log as `notes`."""
    keys = write_keys(folder, entries)
    notes = []
    settings = GuardOptions.of({"upstream": url, "keys": str(keys), **options})
    with (
        guarding(settings, SimpleNamespace(note=notes.append)) as app,
        running(app) as address,
        httpx.Client(base_url=address, trust_env=False, timeout=120) as client,
    ):
        client.notes = notes
        yield client


def wait_until_idle(client):
    """A request may end after its caller has left."""
    deadline = time.monotonic() + 60
    while "holdback_requests_in_flight 0.0" not in client.get("/metrics").text and time.monotonic() < deadline:
        time.sleep(0.005)


def spent_by(client, name):
    wait_until_idle(client)
    return client.get("/v1/usage", headers=key_of(name)).json()["spent"]
