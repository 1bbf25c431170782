import contextlib
import inspect
import json
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from holdback import GuardMiddleware, GuardPolicy
from holdback.guarding.forwarding import Forwarder
from tests.guard.models import write_pair_writer
from tests.guard.servers import running
from tests.support.transformers_server import transformers_server_on_a_thread


@pytest.fixture(scope="package")
def _scripted():
    script, app = SimpleNamespace(), FastAPI()

    @app.api_route("/{path:path}", methods=["GET", "POST", "OPTIONS"])
    async def answer(request: Request):
        if request.url.path in script.pages:
            return JSONResponse(script.pages[request.url.path])
        body = await request.body()
        got = SimpleNamespace(url=request.url, headers=request.headers, body=body and json.loads(body))
        settings = got.body.get("options", got.body) if body else {}
        got.seed = settings.pop("seed", None)
        script.got.append(got)
        reply = await script.reply(got) if inspect.iscoroutinefunction(script.reply) else script.reply
        return JSONResponse(reply) if isinstance(reply, dict) else reply

    with running(app) as script.url:
        yield script


@pytest.fixture
def upstream(_scripted):
    """A server that notes what it got, with the seed apart, and answers with `reply` or what that returns.

    It serves `pages` by their path, and does not note those.
    """
    _scripted.got, _scripted.reply = [], {"choices": []}
    _scripted.pages = {"/v1/models": {"data": []}}
    return _scripted


@pytest.fixture(scope="package")
def _guards(_scripted):
    clients = {}
    with contextlib.ExitStack() as stack:

        def client(**options):
            if (policy := GuardPolicy(**options)) not in clients:
                url = stack.enter_context(running(GuardMiddleware(Forwarder(_scripted.url + "/v1"), policy)))
                clients[policy] = stack.enter_context(httpx.Client(base_url=url, trust_env=False))
            return clients[policy]

        yield client


@pytest.fixture
def guarded(upstream, _guards):
    """A client of the proxy in front of `upstream`, by the policy's fields."""
    return _guards


@pytest.fixture(scope="package")
def even_model(tmp_path_factory):
    return write_pair_writer(tmp_path_factory.mktemp("even"), even=True)


@pytest.fixture(scope="package")
def transformers_url(even_model):
    with transformers_server_on_a_thread(even_model.parent / "checkpoint") as url:
        yield url
