"""A real llama-server on loopback."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

import httpx
import pytest

from holdback import GuardMiddleware, GuardPolicy
from holdback.proxy.forwarding import Forwarder
from tests.guard.servers import running

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") and shutil.which("llama-quantize")),
    reason="needs llama-server and llama-quantize on PATH",
)


@contextmanager
def llama_server(path, *flags):
    """Yields the server's address, without /v1."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--cache-ram", "0", *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            deadline = time.monotonic() + 120
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def guarded(url, **policy):
    """Yields the address of `holdback guard`'s app in front of `url`."""
    with running(GuardMiddleware(Forwarder(url), GuardPolicy(**policy))) as address:
        yield address
