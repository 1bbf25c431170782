"""A real `transformers serve` on loopback."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import uvicorn

from tests.guard.servers import running
from tests.support.llama_server import free_port, started


@contextmanager
def transformers_server(folder):
    """Yields the server's address, without /v1. It answers to the folder's path as the model's name."""
    port = free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with started(command, f"http://127.0.0.1:{port}/health", env=os.environ | {"HF_HUB_OFFLINE": "1"}):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def transformers_server_on_a_thread(folder):
    """The same command's app in this process, which saves importing torch and transformers again."""
    from transformers.cli.serve import Serve

    with mock.patch.object(uvicorn.Server, "run", autospec=True) as run:
        Serve(str(folder), device="cpu", log_level="error")
    with running(run.call_args.args[0].config.app) as url:
        yield url
