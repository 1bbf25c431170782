"""A model hub on loopback, for the real client, with a cache of its own."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub.constants
import huggingface_hub.hf_api
import huggingface_hub.utils._http
import pytest


@dataclass
class Repository:
    folder: Path
    visibility: str
    """public, gated or private, all of which this user may download; or locked, which is gated and refuses them."""

    @property
    def files(self):
        return {path.name: path.read_bytes() for path in sorted(self.folder.iterdir())}

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()


@dataclass
class Hub:
    cache: Path
    patch: pytest.MonkeyPatch
    repositories: dict = field(default_factory=dict)
    failing: bool = False

    def add(self, name, folder, visibility="public"):
        self.repositories[name] = Repository(Path(folder), visibility)
        return name

    def fill_cache(self, name, leave_out=("README.md",)):
        """As `from_pretrained` leaves it, with no card and no listing."""
        repository, home = self.repositories[name], self.cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(
            repository.folder, home / "snapshots" / repository.commit, ignore=shutil.ignore_patterns(*leave_out)
        )
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text(repository.commit)

    def set_state(self, state):
        self.failing = state == "failing"
        self.patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", state == "offline")

    def answer(self, path):
        if self.failing:
            return 503, {}, b"{}"
        api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+|[^/]+)(.*)", path).groups()
        if (repository := self.repositories.get(name)) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        files, headers = repository.files, {"X-Repo-Commit": repository.commit}
        if api and rest.startswith("/tree/"):
            listing = [
                {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for file, data in files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if api:
            info = {
                "id": name,
                "sha": repository.commit,
                "private": repository.visibility == "private",
                "gated": "manual" if repository.visibility in ("gated", "locked") else False,
                "siblings": [{"rfilename": file} for file in files],
            }
            return 200, {}, json.dumps(info).encode()
        if repository.visibility == "locked":
            return 403, {"X-Error-Code": "GatedRepo"}, b"{}"
        if (data := files.get(rest.rpartition("/")[2])) is None:
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b"{}"
        return 200, {**headers, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data


@contextmanager
def local_hub(cache):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(urlsplit(self.path).path)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub, url = Hub(Path(cache), patch), f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        # The client waits between its tries.
        clock = vars(huggingface_hub.utils._http.time) | {"sleep": lambda _: None}
        patch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(**clock))
        hub.set_state("online")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
