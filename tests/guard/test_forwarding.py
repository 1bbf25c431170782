"""The guard's connection to the server: TLS, and replies that end in each way that HTTP allows or forbids."""

import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import FastAPI

from tests.guard.asking import CHAT
from tests.guard.servers import running
from tests.support.llama_server import guarded

REPLY = b'{"choices": []}'
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"


def status_through_guard(url):
    with guarded(url) as address:
        return httpx.post(address + CHAT, json={}, trust_env=False).status_code


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEAD + b"\r\n" + REPLY, 200),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + HEAD + b"content-length: 15\r\n\r\n" + REPLY, 200),
        (HEAD + b"transfer-encoding: chunked\r\n\r\nf\r\n" + REPLY + b"\r\n0\r\n\r\n", 200),
        (HEAD + b"transfer-encoding: chunked\r\n\r\nf\r\n" + REPLY + b"\r\n", 502),
        (HEAD + b"content-length: 16\r\n\r\n" + REPLY, 502),
        (b"not HTTP\r\n\r\n", 502),
        (b"", 502),
    ],
    ids=["to the close", "after a hint", "chunks", "no last chunk", "short", "another protocol", "nothing"],
)
def test_only_a_whole_reply_is_passed(sent, status):
    def answer():
        with listener.accept()[0] as connection:
            request = b""
            while not request.endswith(b"}"):
                request += connection.recv(4096)
            connection.sendall(sent)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        pool.submit(answer)
        assert status_through_guard(f"http://127.0.0.1:{listener.getsockname()[1]}") == status


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_server_under_tls_and_a_path_needs_a_trusted_certificate_for_its_name(tmp_path, monkeypatch):
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    naming = "-subj /CN=server -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{making} {naming}".split(), cwd=tmp_path, check=True, capture_output=True)
    app = FastAPI()
    app.post("/llm" + CHAT)(lambda: {"choices": []})
    with running(app, ssl_certfile=tmp_path / "cert.pem", ssl_keyfile=tmp_path / "key.pem") as url:
        assert status_through_guard(url + "/llm/v1") == 502
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert status_through_guard(url + "/llm/v1") == 200
        assert status_through_guard(url.replace("127.0.0.1", "localhost") + "/llm/v1") == 502
