"""A real llama-server on loopback."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from holdback import GuardMiddleware, GuardPolicy
from holdback.guarding.forwarding import Forwarder
from tests.guard.servers import running

needs_llama_cpp = pytest.mark.needs("llama.cpp")


def free_port():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        return spare.getsockname()[1]


@contextmanager
def started(command, ready_url, **options):
    """Runs a server until the block ends. It has its own process group, so that its workers end with it."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, process_group=0, **options) as process,
    ):
        try:
            deadline = time.monotonic() + 180
            while not _is_ready(ready_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.05)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def llama_server(path, *flags, port=None):
    """Yields the server's address, without /v1."""
    port = port or free_port()
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--cache-ram", "0", *flags]
    with started(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


def _is_ready(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def guarded(url, **policy):
    """Yields the address of `holdback guard`'s app in front of `url`."""
    with running(GuardMiddleware(Forwarder(url), GuardPolicy(**policy))) as address:
        yield address
