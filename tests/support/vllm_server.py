"""A real vLLM on loopback. It has no CPU build on PyPI or conda-forge, so CI does not install it."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tests.support.llama_server import free_port, started

needs_vllm = pytest.mark.skipif(not shutil.which("vllm"), reason="needs vllm on PATH")


@contextmanager
def vllm_server(folder, *flags):
    """Yields the server's address, without /v1."""
    port = free_port()
    command = ["vllm", "serve", str(folder), "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    command += ["--enforce-eager", "--distributed-executor-backend", "uni", *flags]
    local = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with started(command, f"http://127.0.0.1:{port}/health", env=os.environ | local):
        yield f"http://127.0.0.1:{port}"
