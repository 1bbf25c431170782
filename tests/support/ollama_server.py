"""A real Ollama on loopback, with one model made from a GGUF file."""

import hashlib
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.llama_server import free_port, started

needs_ollama = pytest.mark.needs("ollama")
OLLAMA_MODEL = "tiny:latest"


@contextmanager
def ollama_server(path, **model):
    """Yields the server's address, without /v1. `model` adds to the body of /api/create, such as a `template`."""
    url, content = f"http://127.0.0.1:{free_port()}", Path(path).read_bytes()
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "OLLAMA_HOST": url, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        with (
            started(["ollama", "serve"], f"{url}/api/version", env=os.environ | settings),
            httpx.Client(base_url=url, trust_env=False, verify=False, timeout=120) as http,
        ):
            http.post(f"/api/blobs/{digest}", content=content).raise_for_status()
            body = {"model": OLLAMA_MODEL, "files": {"tiny.gguf": digest}, "stream": False}
            body["parameters"] = {"num_thread": 1, "num_ctx": 256}
            http.post("/api/create", json=body | model).raise_for_status()
            yield url
